//! The few driver calls that the backend needs, as owned objects with errors for people.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::ptr::{self, null_mut};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use flate2::bufread::GzDecoder;

use super::variant::Variant;
use crate::backend::changed::ChangedKernels;
use crate::error::{Context as _, Error, Result, ensure};

/// CUDA 12.4, which introduced the PTX version that the kernels have.
const OLDEST_DRIVER: i32 = 12_040;
/// Dynamic shared memory that every supported card can give a block, beside a kernel's static part.
pub const MAX_SHARED: usize = 94 << 10;
/// What a kernel can have without asking, beside its static part.
const DEFAULT_SHARED: usize = 40 << 10;

/// Calls the driver, inside an `unsafe` block that says why the arguments are what its manual asks for. The entry point
/// exists, since `cards` comes first and refuses an older driver.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => { check(sys::$name($($argument),*), stringify!($name)) };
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
        CUresult::CUDA_ERROR_INVALID_PTX | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "if the kernel is your own, assemble it with ptxas to see why; otherwise update the driver"
        }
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
    /// The version of CUDA, and of the driver itself where the system tells.
    pub driver: String,
    pub memory: usize,
    pub capability: (usize, usize),
    pub multiprocessors: usize,
    /// The most that one block can have, which is nearly all of a multiprocessor's.
    pub shared_memory: usize,
}

pub fn cards() -> Result<Vec<Card>> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers are sound.
    let present = unsafe { sys::is_culib_present() };
    ensure!(present, "no NVIDIA driver was found (libcuda): install release 550 or later, or use another --device");
    let mut version = 0;
    // SAFETY: every driver has this call, which writes one int.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    let cuda = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    ensure!(
        version >= OLDEST_DRIVER,
        "the NVIDIA driver is for {cuda}, and the kernels need 12.4: install release 550 or later"
    );
    // SAFETY: the flags must be 0, and the call may be repeated.
    unsafe { call!(cuInit(0)) }?;
    let mut count = 0;
    // SAFETY: it writes one int.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    let release =
        std::fs::read_to_string("/sys/module/nvidia/version").map(|text| format!(", release {}", text.trim()));
    let driver = cuda + &release.unwrap_or_default();
    (0..count).map(|index| card(index, &driver)).collect()
}

fn card(index: i32, driver: &str) -> Result<Card> {
    let mut device = 0;
    let mut memory = 0;
    let mut name = [0_u8; 256];
    // SAFETY: it writes one handle, and checks the index.
    unsafe { call!(cuDeviceGet(&mut device, index)) }?;
    // SAFETY: it writes one size.
    unsafe { call!(cuDeviceTotalMem_v2(&mut memory, device)) }?;
    // SAFETY: it writes at most the length that it is given, which is that of `name`.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one int.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
    };
    Ok(Card {
        device,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        driver: driver.into(),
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
    /// Whether it may start before the kernel ahead of it has ended.
    is_dependent: bool,
}

/// A module's name, and whether it is wanted for dependent launch.
type ModuleKey = (&'static str, bool);

/// What the driver has compiled so far.
#[derive(Default)]
struct Compiled {
    /// With [`Variant::waiting`].
    modules: HashMap<ModuleKey, (Handle<sys::CUmod_st>, Vec<String>)>,
    /// By module and name, with the dynamic shared memory that each may have.
    functions: HashMap<(ModuleKey, &'static str), (Handle<sys::CUfunc_st>, usize)>,
}

pub struct Context {
    handle: Handle<sys::CUctx_st>,
    pub card: Card,
    pub changed: Arc<ChangedKernels>,
    compiled: Mutex<Compiled>,
}

impl Context {
    pub fn new(index: usize, changed: Arc<ChangedKernels>) -> Result<Self> {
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
        // SAFETY: it writes one handle, which `drop` destroys.
        unsafe { call!(cuCtxCreate_v2(&mut handle, 0, card.device)) }?;
        Ok(Self { handle: Handle(handle), card, changed, compiled: Mutex::default() })
    }

    /// Makes this the calling thread's context, which every call on its objects needs.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(cuCtxSetCurrent(self.handle.0)) }
    }

    pub fn free_memory(&self) -> Result<u64> {
        let mut free = 0;
        let mut total = 0;
        self.bind()?;
        // SAFETY: it writes two sizes.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// Has the driver compile a module when one of its kernels is first wanted.
    pub fn prepare(
        &self,
        (module, name): (Module, &'static str),
        is_dependent: bool,
        grid: [usize; 3],
        threads: usize,
        shared: usize,
        arguments: Vec<u8>,
    ) -> Result<Launch> {
        let Compiled { modules, functions } = &mut *self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let failed = || format!("kernel module {}", module.name);
        let c_string = |text: &str| CString::new(text).context(failed);
        let module_key = (module.name, is_dependent);
        if let Entry::Vacant(place) = modules.entry(module_key) {
            let text = match self.changed.get(&format!("{}.ptx", module.name)) {
                Some(text) => text.into(),
                None => std::io::read_to_string(GzDecoder::new(module.ptx)).context(failed)?,
            };
            let variant = Variant::new(text, is_dependent);
            let ptx = c_string(&variant.ptx)?;
            let mut loaded = null_mut();
            // SAFETY: `ptx` is a C string, which the driver has read when it returns. The module goes with the context.
            unsafe { call!(cuModuleLoadData(&mut loaded, ptx.as_ptr().cast())) }
                .map_err(|error| error.during(module.name))?;
            place.insert((Handle(loaded), variant.waiting));
        }
        let (loaded, waiting) = &modules[&module_key];
        let key = (module_key, name);
        let (mut function, mut allowed) = functions.get(&key).map_or((null_mut(), DEFAULT_SHARED), |f| (f.0.0, f.1));
        if function.is_null() {
            let name = c_string(name)?;
            // SAFETY: `name` is a C string, and no module is unloaded before its context.
            unsafe { call!(cuModuleGetFunction(&mut function, loaded.0, name.as_ptr())) }?;
        }
        if shared > allowed {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is of a loaded module, and the driver checks the size against the card's.
            unsafe { call!(cuFuncSetAttribute(function, limit, shared as i32)) }?;
            allowed = shared;
        }
        functions.insert(key, (Handle(function), allowed));
        let is_dependent = waiting.iter().any(|kernel| kernel == name);
        Ok(Launch { function: Handle(function), grid, threads, shared, arguments, is_dependent })
    }

    /// The name of each loaded module, by its handle.
    #[cfg(test)]
    pub fn modules(&self) -> HashMap<usize, &'static str> {
        self.compiled
            .lock()
            .unwrap()
            .modules
            .iter()
            .map(|((name, _), (handle, _))| (handle.0 as usize, *name))
            .collect()
    }

    /// Releases one of this context's objects. After a failure there is nothing left to release or to report.
    fn release(&self, destroy: impl FnOnce() -> Result<()>) {
        let _ = self.bind().and_then(|()| destroy());
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object of the context holds an `Arc` of it or borrows it, so none is left.
        self.release(|| unsafe { call!(cuCtxDestroy_v2(self.handle.0)) });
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
        // SAFETY: it writes one address, which `drop` frees.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) }
            .map_err(|error| error.during(format_args!("allocating {} MiB on the GPU", bytes.div_ceil(1 << 20))))?;
        Ok(Self { context: context.clone(), address, bytes })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation. A program waits for its stream before it drops what its kernels use.
        self.context.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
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
        // SAFETY: it writes one pointer, which `drop` frees.
        unsafe { call!(cuMemAllocHost_v2(&mut start, 4 * words.max(1))) }?;
        Ok(Self { context: context.clone(), start: Handle(start), words })
    }

    pub fn words(&mut self) -> &mut [u32] {
        // SAFETY: the driver maps that many aligned bytes until `drop`, and any bits are a valid u32.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.words) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation, and whoever started a copy of it has waited for that.
        self.context.release(|| unsafe { call!(cuMemFreeHost(self.start.0)) });
    }
}

pub struct Graph {
    context: Arc<Context>,
    handle: Handle<sys::CUgraphExec_st>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `self` owns the graph. If it is still running, the driver frees it when it ends.
        self.context.release(|| unsafe { call!(cuGraphExecDestroy(self.handle.0)) });
    }
}

/// A point in a stream.
pub struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle, which `drop` destroys.
        unsafe { call!(cuEventCreate(&mut handle, 0)) }?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    /// Waits for what came before it, and not for what came after.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        unsafe { call!(cuEventSynchronize(self.handle.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and a graph that records it is dropped first.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.handle.0)) });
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
        // SAFETY: it writes one handle, which `drop` destroys.
        unsafe { call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }

    /// Waits for the copy, since the driver does not promise that it has read ordinary memory when it returns.
    pub fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: `from` has that many bytes, and stays borrowed until the wait. The driver checks the device's range.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle.0)) }?;
        self.wait()
    }

    /// # Safety
    /// `from` must outlive the copy, and be left alone until the stream is waited for.
    pub unsafe fn upload_later(&self, to: u64, from: &Pinned, words: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.upload_part_later(to, from, 0..words) }
    }

    /// # Safety
    /// As for [`Self::upload_later`].
    pub unsafe fn upload_part_later(&self, to: u64, from: &Pinned, words: Range<usize>) -> Result<()> {
        assert!(words.end <= from.words);
        let first = from.start.0.wrapping_byte_add(4 * words.start);
        // SAFETY: `from` has those words, and the caller keeps them. The driver checks the device's range.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, first, 4 * words.len(), self.handle.0)) }
    }

    /// Makes what is put on it from now on wait for a point in another stream.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive, and the event may be destroyed before it is reached.
        unsafe { call!(cuStreamWaitEvent(self.handle.0, event.handle.0, 0)) }
    }

    /// Waits for the copy, since the driver does not promise that it has filled ordinary memory when it returns.
    pub fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        if !to.is_empty() {
            // SAFETY: `to` has that many bytes, and stays borrowed until the wait. The driver checks the device's range.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle.0)) }?;
        }
        self.wait()
    }

    /// # Safety
    /// `to` must outlive the copy and every graph that records it, and be left alone until the stream is waited for.
    pub unsafe fn download_later(&self, to: &Pinned, words: Range<usize>, from: u64) -> Result<()> {
        assert!(words.end <= to.words);
        let first = to.start.0.wrapping_byte_add(4 * words.start);
        // SAFETY: `to` has those words, and the caller keeps them. The driver checks the device's range.
        unsafe { call!(cuMemcpyDtoHAsync_v2(first, from, 4 * words.len(), self.handle.0)) }
    }

    /// Marks the end of what is on the stream now.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(&self.context)?;
        // SAFETY: both are alive, and the driver keeps an event that is destroyed while it is pending.
        unsafe { call!(cuEventRecordWithFlags(event.handle.0, self.handle.0, 0)) }?;
        Ok(event)
    }

    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: both addresses are on the device, so no memory of the host is touched.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle.0)) }
    }

    pub fn fill(&self, address: u64, bytes: usize, byte: u8) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the address is on the device, so no memory of the host is touched.
        unsafe { call!(cuMemsetD8Async(address, byte, bytes, self.handle.0)) }
    }

    /// The first starts when all before it has ended, which need not be a kernel.
    pub fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        for (index, launch) in launches.iter().enumerate() {
            self.launch(launch, launch.is_dependent && index > 0)?;
        }
        Ok(())
    }

    fn launch(&self, launch: &Launch, is_dependent: bool) -> Result<()> {
        const BUFFER: usize = 1;
        const BUFFER_SIZE: usize = 2;
        let size = launch.arguments.len();
        let mut extra = [BUFFER, launch.arguments.as_ptr() as usize, BUFFER_SIZE, &raw const size as usize, 0];
        let [x, y, z] = launch.grid.map(|side| side as u32);
        let threads = launch.threads as u32;
        let function = launch.function.0;
        let shared = launch.shared as u32;
        let extra = extra.as_mut_ptr().cast();
        let stream = self.handle.0;
        if !is_dependent {
            // SAFETY: `extra` ends in 0, and names a buffer and its size, which the driver copies before it returns.
            // A kernel is given only addresses on the device, so one that strays ends the context and no more.
            return unsafe {
                call!(cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, stream, null_mut(), extra))
            };
        }
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared,
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: 1,
        };
        // SAFETY: as above, and `config` names its one attribute, which outlives the call.
        unsafe { call!(cuLaunchKernelEx(&config, function, null_mut(), extra)) }
    }

    /// Records what `work` puts on this stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = null_mut();
        let mut handle = null_mut();
        // SAFETY: the stream lives as long as `self`, and the capture is ended below whatever `work` returns.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.handle.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        }?;
        let recorded = work();
        // SAFETY: it writes one handle, or null.
        let ended = unsafe { call!(cuStreamEndCapture(self.handle.0, &mut graph)) };
        let made = recorded.and(ended).and_then(|()| {
            // SAFETY: the capture has succeeded, so `graph` is one. It writes one handle, which `Graph` destroys.
            unsafe { call!(cuGraphInstantiateWithFlags(&mut handle, graph, 0)) }
        });
        if !graph.is_null() {
            // SAFETY: the graph is ours, and an instance does not depend on it.
            unsafe { call!(cuGraphDestroy(graph)) }?;
        }
        made.map(|()| Graph { context: self.context.clone(), handle: Handle(handle) })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are alive. The only host memory in a graph is that of `download_later`, whose caller keeps it.
        unsafe { call!(cuGraphLaunch(graph.handle.0, self.handle.0)) }
    }

    /// Runs launches twice, and gives the time between each two of `cuts`, which ascend and count launches. The events are
    /// nodes of one graph, so the host's speed plays no part.
    pub fn time(&self, launches: &[Launch], cuts: &[usize]) -> Result<Vec<Duration>> {
        let events = cuts.iter().map(|_| Event::new(&self.context)).collect::<Result<Vec<_>>>()?;
        let graph = self.capture(|| {
            let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
            let mut done = 0;
            for (&cut, event) in cuts.iter().zip(&events) {
                self.launch_all(&launches[std::mem::replace(&mut done, cut)..cut])?;
                // SAFETY: the events outlive the graph that records them.
                unsafe { call!(cuEventRecordWithFlags(event.handle.0, self.handle.0, external)) }?;
            }
            self.launch_all(&launches[done..])
        })?;
        // A graph's first launch also sends it to the card. The second sets the events again.
        self.replay(&graph)?;
        self.replay(&graph)?;
        self.wait()?;
        let between = |pair: &[Event]| {
            let mut milliseconds = 0.0;
            // SAFETY: it writes one float, and both events are alive.
            unsafe { call!(cuEventElapsedTime(&mut milliseconds, pair[0].handle.0, pair[1].handle.0)) }?;
            Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
        };
        events.windows(2).map(between).collect()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream, and nothing is left on it.
        self.context.release(|| self.wait().and(unsafe { call!(cuStreamDestroy_v2(self.handle.0)) }));
    }
}
