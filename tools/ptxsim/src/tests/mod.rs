//! Small kernels in PTX. Each strictness test runs a sound kernel and the same kernel with one fault planted.

mod driver;
mod hopper;
mod instructions;
mod strictness;

use crate::driver::{Context, LaunchConfig, Work};

/// A kernel `k` whose one parameter is the address of a buffer. It starts with that address in `%rd0`, the thread's
/// index in `%r0`, the address of the thread's word of the buffer in `%rd1`, and that of `tile` in `%r1`.
fn module(body: &str) -> String {
    format!(
        ".version 8.4\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 buffer) .maxntid 128, 1, 1 {{
            .reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<40>; .reg .b64 %rd<9>;
            .shared .align 16 .b8 tile[2048];
            ld.param.u64 %rd0, [buffer]; mov.u32 %r0, %tid.x; mov.u32 %r1, tile;
            mul.wide.u32 %rd1, %r0, 4; add.s64 %rd1, %rd0, %rd1;
            mad.lo.s32 %r2, %r0, 4, %r1;
            {body}
            ret;
        }}"
    )
}

struct Rig {
    context: Context,
    stream: usize,
    kernel: usize,
    buffer: u64,
    words: usize,
}

impl Rig {
    fn new(body: &str, words: usize) -> Result<Self, String> {
        Self::of_module(&module(body), words)
    }

    fn of_module(text: &str, words: usize) -> Result<Self, String> {
        let mut context = Context::new(0);
        let module = context.load_module(text).map_err(|refusal| refusal.message)?;
        let kernel = context.function(module, "k").unwrap();
        let stream = context.create_stream();
        let buffer = context.allocate(words * 4).unwrap();
        Ok(Self { context, stream, kernel, buffer, words })
    }

    fn write(&mut self, words: &[u32]) {
        let data = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.context
            .enqueue(self.stream, Work::Pageable { to: self.buffer, from: words.as_ptr() as usize, data })
            .unwrap();
        self.context.synchronize(self.stream).unwrap();
    }

    fn launch(&mut self, blocks: u32, threads: u32) -> Result<(), String> {
        self.launch_as(self.config(blocks, threads))
    }

    fn config(&self, blocks: u32, threads: u32) -> LaunchConfig {
        LaunchConfig {
            stream: self.stream,
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            dynamic_shared: 0,
            is_dependent: false,
        }
    }

    fn launch_as(&mut self, config: LaunchConfig) -> Result<(), String> {
        self.context.launch(self.kernel, config, &self.buffer.to_le_bytes()).map_err(|refusal| refusal.message)
    }

    fn read(&mut self) -> Result<Vec<u32>, String> {
        let mut words = vec![0_u32; self.words];
        let download = Work::Download { to: words.as_mut_ptr() as usize, from: self.buffer, bytes: self.words * 4 };
        self.context.enqueue(self.stream, download).map_err(|refusal| refusal.message)?;
        Ok(words)
    }
}

/// Runs one block on a buffer that starts as `data`, and returns the buffer.
fn run(body: &str, threads: u32, data: &[u32]) -> Result<Vec<u32>, String> {
    let mut rig = Rig::new(body, data.len())?;
    rig.write(data);
    rig.launch(1, threads)?;
    rig.read()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, reason: &str) {
    let message = result.expect_err(reason);
    assert!(message.contains(reason), "{message}");
}
