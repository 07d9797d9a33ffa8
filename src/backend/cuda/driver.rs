//! The few driver calls that the backend needs, as owned objects with errors for people.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use flate2::bufread::GzDecoder;

use crate::error::{Context as _, Error, Result, ensure};

/// CUDA 12.4, which introduced the PTX version that the kernels have.
const OLDEST_DRIVER: i32 = 12_040;
/// Dynamic shared memory that every supported card can give a block, beside a kernel's static part.
pub const MAX_SHARED: usize = 94 << 10;
/// What a kernel can have without asking, beside its static part.
const DEFAULT_SHARED: usize = 40 << 10;

/// Calls the driver. The arguments must be what its manual asks for, which each use shows in place.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: `cards` has found a driver that has this entry point. Handles are owned by the caller, and pointers
        // are to live values of the declared types.
        check(unsafe { sys::$name($($argument),*) }, stringify!($name))
    };
}

fn check(result: CUresult, call: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver leaves either null or a C string that outlives this function.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
    };
    let remedy = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "use a smaller model, -c or -ub, or stop what else uses the GPU",
        CUresult::CUDA_ERROR_NO_DEVICE => "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use another --device",
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "the driver was changed while it was loaded: reboot",
        // The context is unusable after any of these.
        _ if matches!(result as u32, 214 | 700 | 702 | 709 | 714..=719 | 999) => {
            "the GPU is lost or a kernel has faulted: look at nvidia-smi, and run segno check --device cuda"
        }
        _ => "check nvidia-smi, or use another --device",
    };
    Err(Error::system(format_args!("CUDA error {} in {call} ({text}): {remedy}", result as u32)))
}

pub struct Card {
    device: sys::CUdevice,
    pub name: String,
    pub memory: usize,
    capability: (usize, usize),
    pub multiprocessors: usize,
    /// The most that one block can have, which is nearly all of a multiprocessor's.
    pub shared_memory: usize,
}

pub fn cards() -> Result<Vec<Card>> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers are sound.
    let present = unsafe { sys::is_culib_present() };
    ensure!(present, "no NVIDIA driver was found (libcuda): install release 550 or later, or use another --device");
    let (mut version, mut count) = (0, 0);
    call!(cuDriverGetVersion(&mut version))?;
    ensure!(
        version >= OLDEST_DRIVER,
        "the NVIDIA driver is for CUDA {}.{}, and the kernels need 12.4: install release 550 or later",
        version / 1000,
        version % 1000 / 10
    );
    call!(cuInit(0))?;
    call!(cuDeviceGetCount(&mut count))?;
    (0..count).map(card).collect()
}

fn card(index: i32) -> Result<Card> {
    let (mut device, mut memory, mut name) = (0, 0, [0_u8; 256]);
    call!(cuDeviceGet(&mut device, index))?;
    call!(cuDeviceTotalMem_v2(&mut memory, device))?;
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
    let attribute = |attribute| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as usize)
    };
    Ok(Card {
        device,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        memory,
        capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1),
        shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
    })
}

/// One of the driver's objects.
struct Handle<T>(*mut T);

// SAFETY: the driver's objects may be used from any thread that has their context current.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks what needs it.
unsafe impl<T> Sync for Handle<T> {}

/// A file in kernels/ptx.
#[derive(Clone, Copy)]
pub struct Module {
    pub name: &'static str,
    /// Compressed with gzip, which keeps the repository and the binary about 5 MB smaller.
    pub ptx: &'static [u8],
}

macro_rules! module {
    ($($name:expr),+) => {
        $crate::backend::cuda::driver::Module {
            name: concat!($($name),+),
            ptx: include_bytes!(concat!("../../../kernels/ptx/", $($name),+, ".ptx.gz")),
        }
    };
}
pub(super) use module;

pub struct Launch {
    function: Handle<sys::CUfunc_st>,
    grid: [usize; 3],
    threads: usize,
    shared: usize,
    pub arguments: Vec<u8>,
}

/// What the driver has compiled so far.
#[derive(Default)]
struct Compiled {
    modules: HashMap<&'static str, Handle<sys::CUmod_st>>,
    /// By module and name, with the dynamic shared memory that each may have.
    functions: HashMap<(&'static str, &'static str), (Handle<sys::CUfunc_st>, usize)>,
}

pub struct Context {
    handle: Handle<sys::CUctx_st>,
    pub card: Card,
    compiled: Mutex<Compiled>,
}

impl Context {
    pub fn new(index: usize) -> Result<Self> {
        let mut cards = cards()?;
        ensure!(index < cards.len(), "there is no cuda:{index}: --list-devices shows the {} there are", cards.len());
        let card = cards.swap_remove(index);
        let (major, minor) = card.capability;
        ensure!(
            major >= 8,
            "{} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere): use --device wgpu",
            card.name
        );
        let mut handle = null_mut();
        call!(cuCtxCreate_v2(&mut handle, 0, card.device))?;
        Ok(Self { handle: Handle(handle), card, compiled: Mutex::default() })
    }

    /// Makes this the calling thread's context, which every call on its objects needs.
    pub fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.handle.0))
    }

    pub fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free as u64)
    }

    /// Has the driver compile a module when one of its kernels is first wanted.
    pub fn prepare(
        &self,
        (module, name): (Module, &'static str),
        grid: [usize; 3],
        threads: usize,
        shared: usize,
        arguments: Vec<u8>,
    ) -> Result<Launch> {
        let Compiled { modules, functions } = &mut *self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let failed = || format!("kernel module {}", module.name);
        let c_string = |text: &str| CString::new(text).context(failed);
        if !modules.contains_key(module.name) {
            let text = std::io::read_to_string(GzDecoder::new(module.ptx)).context(failed)?;
            let (mut loaded, ptx) = (null_mut(), c_string(&text)?);
            call!(cuModuleLoadData(&mut loaded, ptx.as_ptr().cast())).map_err(|error| error.during(module.name))?;
            modules.insert(module.name, Handle(loaded));
        }
        let key = (module.name, name);
        let (mut function, mut allowed) = functions.get(&key).map_or((null_mut(), DEFAULT_SHARED), |f| (f.0.0, f.1));
        if function.is_null() {
            let name = c_string(name)?;
            call!(cuModuleGetFunction(&mut function, modules[module.name].0, name.as_ptr()))?;
        }
        if shared > allowed {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, limit, shared as i32))?;
            allowed = shared;
        }
        functions.insert(key, (Handle(function), allowed));
        Ok(Launch { function: Handle(function), grid, threads, shared, arguments })
    }

    /// Releases one of this context's objects. After a failure there is nothing left to release or to report.
    fn release(&self, destroy: impl FnOnce() -> Result<()>) {
        let _ = self.bind().and_then(|()| destroy());
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.release(|| call!(cuCtxDestroy_v2(self.handle.0)));
    }
}

/// Device memory.
pub struct Memory {
    context: Arc<Context>,
    pub address: u64,
    pub bytes: usize,
}

impl Memory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes.max(1)))
            .map_err(|error| error.during(format_args!("allocating {} MiB on the GPU", bytes.div_ceil(1 << 20))))?;
        Ok(Self { context: context.clone(), address, bytes })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.context.release(|| call!(cuMemFree_v2(self.address)));
    }
}

/// Host memory that the device copies to and from by itself. Its owner leaves it alone until such a copy is waited for.
pub struct Pinned {
    context: Arc<Context>,
    start: Handle<c_void>,
    words: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, words: usize) -> Result<Self> {
        let mut start = null_mut();
        call!(cuMemAllocHost_v2(&mut start, 4 * words.max(1)))?;
        Ok(Self { context: context.clone(), start: Handle(start), words })
    }

    pub fn words(&mut self) -> &mut [u32] {
        // SAFETY: the driver maps that many aligned bytes until `drop`, and any bits are a valid u32.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.words) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.context.release(|| call!(cuMemFreeHost(self.start.0)));
    }
}

pub struct Graph {
    context: Arc<Context>,
    handle: Handle<sys::CUgraphExec_st>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.context.release(|| call!(cuGraphExecDestroy(self.handle.0)));
    }
}

struct Event<'a>(&'a Context, sys::CUevent);

impl Drop for Event<'_> {
    fn drop(&mut self) {
        self.0.release(|| call!(cuEventDestroy_v2(self.1)));
    }
}

/// Work that runs in order.
pub struct Stream {
    pub context: Arc<Context>,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    pub fn wait(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.handle.0))
    }

    /// The driver has taken its own copy of ordinary memory by the time it returns.
    pub fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            Ok(())
        } else {
            call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle.0))
        }
    }

    /// Waits for the copy, since the driver does not promise that it has filled ordinary memory when it returns.
    pub fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        if !to.is_empty() {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle.0))?;
        }
        self.wait()
    }

    /// # Safety
    /// `to` must outlive the copy and every graph that records it, and be left alone until the stream is waited for.
    pub unsafe fn download_later(&self, to: &Pinned, words: usize, from: u64) -> Result<()> {
        assert!(words <= to.words);
        if words == 0 { Ok(()) } else { call!(cuMemcpyDtoHAsync_v2(to.start.0, from, 4 * words, self.handle.0)) }
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle.0))
    }

    pub fn fill(&self, address: u64, bytes: usize, byte: u8) -> Result<()> {
        if bytes == 0 { Ok(()) } else { call!(cuMemsetD8Async(address, byte, bytes, self.handle.0)) }
    }

    pub fn launch(&self, launch: &Launch) -> Result<()> {
        const BUFFER: usize = 1;
        const BUFFER_SIZE: usize = 2;
        let size = launch.arguments.len();
        let mut extra = [BUFFER, launch.arguments.as_ptr() as usize, BUFFER_SIZE, &raw const size as usize, 0];
        let ([x, y, z], threads) = (launch.grid.map(|side| side as u32), launch.threads as u32);
        let (function, shared, extra) = (launch.function.0, launch.shared as u32, extra.as_mut_ptr().cast());
        call!(cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, self.handle.0, null_mut(), extra))
    }

    /// Records what `work` puts on this stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut handle) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.handle.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let recorded = work();
        let ended = call!(cuStreamEndCapture(self.handle.0, &mut graph));
        let made = recorded.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut handle, graph, 0)));
        if !graph.is_null() {
            call!(cuGraphDestroy(graph))?;
        }
        made.map(|()| Graph { context: self.context.clone(), handle: Handle(handle) })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.handle.0, self.handle.0))
    }

    /// Runs launches, and gives the time between each two of `cuts`, which ascend and count launches. The events are
    /// nodes of one graph, so the host's speed plays no part.
    pub fn time(&self, launches: &[Launch], cuts: &[usize]) -> Result<Vec<Duration>> {
        let event = |_| {
            let mut event = null_mut();
            call!(cuEventCreate(&mut event, 0)).map(|()| Event(&self.context, event))
        };
        let events = cuts.iter().map(event).collect::<Result<Vec<_>>>()?;
        let graph = self.capture(|| {
            let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
            let mut done = 0;
            for (&cut, event) in cuts.iter().zip(&events) {
                launches[std::mem::replace(&mut done, cut)..cut].iter().try_for_each(|launch| self.launch(launch))?;
                call!(cuEventRecordWithFlags(event.1, self.handle.0, external))?;
            }
            launches[done..].iter().try_for_each(|launch| self.launch(launch))
        })?;
        self.replay(&graph)?;
        self.wait()?;
        let between = |pair: &[Event]| {
            let mut milliseconds = 0.0;
            call!(cuEventElapsedTime(&mut milliseconds, pair[0].1, pair[1].1))?;
            Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
        };
        events.windows(2).map(between).collect()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.context.release(|| self.wait().and(call!(cuStreamDestroy_v2(self.handle.0))));
    }
}
