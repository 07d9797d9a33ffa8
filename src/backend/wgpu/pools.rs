//! The cache on the device. A layer or state that is too large for one binding is divided by heads.

use std::ops::Range;

use super::gpu::Gpu;
use crate::backend::Limits;
use crate::error::{Result, ensure};
use crate::program::{OpKind, PageId, Program};
use crate::quant::DType;

/// Some heads of one layer or state, for every page.
pub struct Shard {
    pub buffer: wgpu::Buffer,
    pub heads: Range<usize>,
    group: usize,
    page_bytes: usize,
    /// What a page is made of, in order, and where each part lies in a portable page.
    parts: Vec<(Form, Range<usize>)>,
}

/// How a part of a page differs from its portable form.
#[derive(Clone, Copy)]
enum Form {
    Same,
    /// Cells of so many quantised blocks: the codes first, then a word for each scale.
    Blocks {
        blocks: usize,
        code_bytes: usize,
    },
    /// Heads of `[line][state_dim]` floats, as `[state_dim / 4][line][4]`.
    Lines {
        lines: usize,
        state_dim: usize,
    },
}

impl Form {
    fn bytes(self, portable: usize) -> usize {
        if let Self::Blocks { code_bytes, .. } = self {
            portable / (code_bytes + 2) * (code_bytes + 4)
        } else {
            portable
        }
    }

    /// Calls `each(portable offset, device offset, length)` for the runs of bytes that stay together.
    fn runs(self, portable: usize, mut each: impl FnMut(usize, usize, usize)) {
        match self {
            Self::Same => each(0, 0, portable),
            Self::Blocks { blocks, code_bytes } => {
                for (block, start) in (0..portable).step_by(code_bytes + 2).enumerate() {
                    let cell = block / blocks * blocks * (code_bytes + 4);
                    let index = block % blocks;
                    each(start, cell + blocks * code_bytes + index * 4, 2);
                    each(start + 2, cell + index * code_bytes, code_bytes);
                }
            }
            Self::Lines { lines, state_dim } => (0..portable / 16).for_each(|quad| {
                let quads = state_dim / 4;
                let head = quad / quads / lines;
                let line = quad / quads % lines;
                let index = quad % quads;
                each(quad * 16, ((head * quads + index) * lines + line) * 16, 16);
            }),
        }
    }
}

impl Shard {
    /// As [`Form::runs`], over a whole page.
    fn runs(&self, mut each: impl FnMut(Range<usize>, Range<usize>)) {
        let mut start = 0;
        for (form, bytes) in &self.parts {
            let run = |from: usize, length: usize| from..from + length;
            form.runs(bytes.len(), |portable, device, length| {
                each(run(bytes.start + portable, length), run(start + device, length))
            });
            start += form.bytes(bytes.len());
        }
    }

    fn offset(&self, page: PageId) -> u64 {
        (page.index() * self.page_bytes) as u64
    }
}

pub struct Pools {
    /// The layers' shards, then the states'.
    shards: Vec<Vec<Shard>>,
    layers: usize,
    /// wgpu cannot copy within a buffer, so a page goes by way of this one.
    bounce: wgpu::Buffer,
    staging: wgpu::Buffer,
}

impl Pools {
    pub fn new(gpu: &Gpu, program: &Program, limits: &Limits) -> Result<Self> {
        let spec = &program.cache;
        let types = limits.cache_type;
        let divide = |group: usize, heads: usize, parts: &[(Form, Range<usize>)]| -> Result<Vec<Shard>> {
            let head_bytes: usize = parts.iter().map(|(form, bytes)| form.bytes(bytes.len() / heads)).sum();
            let each = gpu.binding_bytes as usize / (head_bytes * limits.pages[group]);
            ensure!(
                each > 0,
                "one head's cache exceeds the adapter's {} MiB in a binding: lower -c or -np",
                gpu.binding_bytes >> 20
            );
            let shard = |first: usize| {
                let own = first..heads.min(first + each);
                let of = |bytes: &Range<usize>, head: usize| bytes.start + bytes.len() / heads * head;
                let parts =
                    parts.iter().map(|(form, bytes)| (*form, of(bytes, own.start)..of(bytes, own.end))).collect();
                let page_bytes = head_bytes * own.len();
                Shard { buffer: gpu.buffer(page_bytes * limits.pages[group]), heads: own, group, page_bytes, parts }
            };
            Ok((0..heads).step_by(each).map(shard).collect())
        };
        let mut shards = Vec::new();
        for (index, layer) in spec.layers.iter().enumerate() {
            let form = |dtype: DType| match dtype.block_len() {
                1 => Form::Same,
                length => Form::Blocks { blocks: layer.head_dim / length, code_bytes: dtype.block_bytes() - 2 },
            };
            let parts: Vec<_> = spec.stored(index, types).map(|(bytes, dtype)| (form(dtype), bytes)).collect();
            shards.push(divide(layer.group, layer.kv_heads, &parts)?);
        }
        for (state, group) in (0..spec.states.len()).zip(spec.recurrent_group().into_iter().cycle()) {
            let scan = program.ops.iter().find_map(|op| match &op.kind {
                OpKind::Scan(op) if op.state == state => {
                    Some((op.heads, Form::Lines { lines: op.head_dim, state_dim: op.state_dim }))
                }
                _ => None,
            });
            let (heads, form) = scan.unwrap_or((1, Form::Same));
            let floats = spec.state_floats(state);
            shards.push(divide(group, heads, &[(form, 4 * floats.start..4 * floats.end)])?);
        }
        let all = || shards.iter().flatten();
        let page_bytes =
            |group| all().filter(|shard| shard.group == group).map(|shard| shard.page_bytes).sum::<usize>();
        let bounce = gpu.buffer(all().map(|shard| shard.page_bytes).max().unwrap_or(0));
        let staging = gpu.staging((0..spec.groups.len()).map(page_bytes).max().unwrap_or(0));
        Ok(Self { shards, layers: spec.layers.len(), bounce, staging })
    }

    pub fn layer(&self, index: usize) -> &[Shard] {
        &self.shards[index]
    }

    pub fn state(&self, index: usize) -> &[Shard] {
        &self.shards[self.layers + index]
    }

    fn group(&self, group: usize) -> impl Iterator<Item = &Shard> {
        self.shards.iter().flatten().filter(move |shard| shard.group == group)
    }

    pub fn copy(&self, gpu: &Gpu, group: usize, from: PageId, to: PageId) -> Result<()> {
        let mut encoder = gpu.encoder();
        for shard in self.group(group) {
            encoder.copy_buffer_to_buffer(&shard.buffer, shard.offset(from), &self.bounce, 0, shard.page_bytes as u64);
            encoder.copy_buffer_to_buffer(&self.bounce, 0, &shard.buffer, shard.offset(to), shard.page_bytes as u64);
        }
        gpu.submit(Some(encoder.finish()));
        gpu.check()
    }

    pub fn read(&self, gpu: &Gpu, group: usize, page: PageId, out: &mut [u8]) -> Result<()> {
        let mut encoder = gpu.encoder();
        let mut length = 0;
        for shard in self.group(group) {
            encoder.copy_buffer_to_buffer(
                &shard.buffer,
                shard.offset(page),
                &self.staging,
                length as u64,
                shard.page_bytes as u64,
            );
            length += shard.page_bytes;
        }
        gpu.submit(Some(encoder.finish()));
        gpu.read(&self.staging, length, |mut bytes| {
            for shard in self.group(group) {
                shard.runs(|portable, device| out[portable].copy_from_slice(&bytes[device]));
                bytes = &bytes[shard.page_bytes..];
            }
        })
    }

    pub fn write(&self, gpu: &Gpu, group: usize, page: PageId, data: &[u8]) {
        for shard in self.group(group) {
            let mut bytes = vec![0; shard.page_bytes];
            shard.runs(|portable, device| bytes[device].copy_from_slice(&data[portable]));
            gpu.queue.write_buffer(&shard.buffer, shard.offset(page), &bytes);
        }
    }
}
