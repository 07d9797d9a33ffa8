//! The C entry points. As with the real driver, every pointer must be valid for what its call does with it.
#![allow(non_snake_case)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::context::{Context, Handle, LaunchConfig, Work, new_handle};
use super::{Code, Result};
use crate::settings::SETTINGS;

static INITIALIZED: AtomicBool = AtomicBool::new(false);
static CONTEXTS: Mutex<BTreeMap<Handle, Arc<Mutex<Context>>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CURRENT: RefCell<Weak<Mutex<Context>>> = const { RefCell::new(Weak::new()) };
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn current<T>(call: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let context = CURRENT.with_borrow(Weak::upgrade);
    let context = context.ok_or_else(|| Code::InvalidContext.because("this thread has no current context"))?;
    let mut context = lock(&context);
    context.healthy()?;
    call(&mut context)
}

fn device_count() -> Result<usize> {
    Code::NotInitialized.unless(INITIALIZED.load(Ordering::Relaxed), "cuInit has not been called")?;
    Ok(SETTINGS.devices)
}

fn device(ordinal: i32) -> Result<usize> {
    Code::InvalidDevice.unless((ordinal as usize) < device_count()?, "no such device")?;
    Ok(ordinal as usize)
}

fn modelled(holds: bool) -> Result<()> {
    Code::NotSupported.unless(holds, "this flag, attribute or option is not modelled")
}

/// `CUlaunchConfig`.
#[repr(C)]
struct ExtendedConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`, as far as the first word of its value.
#[repr(C)]
#[derive(PartialEq)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: i32,
}

/// Parameters must come as one buffer in `extra`, the only form whose size can be checked.
///
/// # Safety
/// `extra` must be null or as `cuLaunchKernel` documents it.
unsafe fn launch(function: Handle, config: LaunchConfig, parameters: *const c_void, extra: *const usize) -> Result<()> {
    // SAFETY: each word is read only once those before it say that it is there, and they name a buffer and its size.
    let buffer = unsafe {
        modelled(parameters.is_null() && !extra.is_null() && *extra == 1 && *extra.add(2) == 2 && *extra.add(4) == 0)?;
        std::slice::from_raw_parts(*extra.add(1) as *const u8, *(*extra.add(3) as *const usize))
    };
    current(|context| context.launch(function, config, buffer))
}

macro_rules! entry_points {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            #[allow(unused_unsafe)]
            // SAFETY: the bodies use their pointers only as the CUDA driver documents, which the caller allows.
            let call = || -> Result<()> { unsafe { $body }; Ok(()) };
            let Err(refusal) = call() else { return 0 };
            LAST_MESSAGE.set(CString::new(format!("ptxsim: {}", refusal.message)).unwrap_or_default());
            refusal.code as u32
        }
    )*};
}

entry_points! {
    fn cuInit(flags: u32) {
        modelled(flags == 0)?;
        Code::NoDevice.unless(SETTINGS.devices > 0, "no CUDA-capable device is detected")?;
        INITIALIZED.store(true, Ordering::Relaxed);
    }
    fn cuDriverGetVersion(version: *mut i32) { *version = SETTINGS.driver_version }
    fn cuGetErrorString(_code: u32, text: *mut *const c_char) { *text = LAST_MESSAGE.with_borrow(|text| text.as_ptr()) }

    fn cuDeviceGetCount(count: *mut i32) { *count = device_count()? as i32 }
    fn cuDeviceGet(handle: *mut i32, ordinal: i32) { *handle = device(ordinal)? as i32 }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, ordinal: i32) { *bytes = device(ordinal).map(|_| SETTINGS.memory)? }
    fn cuDeviceGetName(name: *mut u8, capacity: i32, ordinal: i32) {
        device(ordinal)?;
        let text = format!("ptxsim as {} (a simulator, not a GPU)\0", SETTINGS.card.name);
        Code::InvalidValue.unless(capacity >= text.len() as i32, "the name does not fit")?;
        name.copy_from(text.as_ptr(), text.len());
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, ordinal: i32) {
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        const COMPUTE_CAPABILITY_MINOR: u32 = 76;
        const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
        device(ordinal)?;
        *value = match attribute {
            MULTIPROCESSOR_COUNT => SETTINGS.multiprocessors,
            COMPUTE_CAPABILITY_MAJOR => SETTINGS.card.capability[0],
            COMPUTE_CAPABILITY_MINOR => SETTINGS.card.capability[1],
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => SETTINGS.card.max_shared as i32,
            _ => return modelled(false),
        };
    }

    fn cuCtxCreate_v2(handle: *mut Handle, flags: u32, ordinal: i32) {
        modelled(flags == 0)?;
        let context = Arc::new(Mutex::new(Context::new(device(ordinal)?)));
        CURRENT.set(Arc::downgrade(&context));
        *handle = new_handle();
        lock(&CONTEXTS).insert(*handle, context);
    }
    fn cuCtxSetCurrent(handle: Handle) {
        let context = lock(&CONTEXTS).get(&handle).map(Arc::downgrade);
        CURRENT.set(context.ok_or_else(|| Code::InvalidContext.because("no such context"))?);
    }
    fn cuCtxDestroy_v2(handle: Handle) {
        Code::InvalidContext.unless(lock(&CONTEXTS).remove(&handle).is_some(), "no such context")?;
    }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        (*free, *total) = (current(|context| Ok(context.free_bytes()))?, SETTINGS.memory);
    }
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) { *address = current(|context| context.allocate(bytes))? }
    fn cuMemFree_v2(address: u64) { current(|context| context.free(address))? }
    fn cuMemAllocHost_v2(address: *mut usize, bytes: usize) { *address = current(|context| context.pin(bytes))? }
    fn cuMemFreeHost(address: usize) { current(|context| context.unpin(address))? }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) {
        current(|context| {
            let work = match context.is_pinned(from as usize, bytes) {
                true => Work::Upload { to, from: from as usize, bytes },
                false => Work::Pageable { to, from: from as usize, data: std::slice::from_raw_parts(from, bytes).to_vec() },
            };
            context.enqueue(stream, work)
        })?;
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, bytes: usize, stream: Handle) {
        current(|context| context.enqueue(stream, Work::Download { to, from, bytes }))?;
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        current(|context| context.enqueue(stream, Work::Copy { to, from, bytes }))?;
    }
    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) {
        current(|context| context.enqueue(stream, Work::Fill { to, value, bytes }))?;
    }

    fn cuModuleLoadData(module: *mut Handle, text: *const c_char) {
        *module = current(|context| context.load_module(&CStr::from_ptr(text).to_string_lossy()))?;
    }
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) {
        *function = current(|context| context.function(module, &CStr::from_ptr(name).to_string_lossy()))?;
    }
    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        modelled(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        current(|context| context.allow_shared(function, value as usize))?;
    }
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, parameters: *const c_void, extra: *const usize
    ) {
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let config = LaunchConfig { stream, grid, block, dynamic_shared: shared as usize, is_dependent: false };
        launch(function, config, parameters, extra)?;
    }
    /// Only a dependent launch is modelled.
    fn cuLaunchKernelEx(config: *const ExtendedConfig, function: Handle, parameters: *const c_void, extra: *const usize) {
        const PROGRAMMATIC_STREAM_SERIALIZATION: LaunchAttribute = LaunchAttribute { id: 6, padding: 0, value: 1 };
        let ExtendedConfig { grid, block, shared, stream, attributes, attribute_count } = *config;
        modelled(attribute_count == 1 && *attributes == PROGRAMMATIC_STREAM_SERIALIZATION)?;
        let config = LaunchConfig { stream, grid, block, dynamic_shared: shared as usize, is_dependent: true };
        launch(function, config, parameters, extra)?;
    }

    /// Only non-blocking streams are modelled, and the default stream is not.
    fn cuStreamCreate(stream: *mut Handle, flags: u32) {
        modelled(flags == 1)?;
        *stream = current(|context| Ok(context.create_stream()))?;
    }
    fn cuStreamDestroy_v2(stream: Handle) { current(|context| context.destroy_stream(stream))? }
    fn cuStreamSynchronize(stream: Handle) { current(|context| context.synchronize(stream))? }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        modelled(flags == 0)?;
        current(|context| context.follow(stream, event))?;
    }
    fn cuEventCreate(event: *mut Handle, flags: u32) {
        modelled(flags == 0)?;
        *event = current(|context| Ok(context.create_event()))?;
    }
    fn cuEventDestroy_v2(event: Handle) { current(|context| context.destroy_event(event))? }
    fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        modelled(flags <= 1)?;
        current(|context| context.record(event, stream, flags == 1))?;
    }
    fn cuEventSynchronize(event: Handle) { current(|context| context.wait_for_event(event))? }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) {
        *milliseconds = current(|context| context.milliseconds_between(start, end))?;
    }

    /// Only the thread-local mode is modelled.
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        modelled(mode == 1)?;
        current(|context| context.begin_capture(stream))?;
    }
    fn cuStreamEndCapture(stream: Handle, graph: *mut Handle) { *graph = current(|context| context.end_capture(stream))? }
    fn cuGraphInstantiateWithFlags(instance: *mut Handle, graph: Handle, flags: u64) {
        modelled(flags == 0)?;
        *instance = current(|context| context.instantiate(graph))?;
    }
    fn cuGraphLaunch(instance: Handle, stream: Handle) { current(|context| context.launch_graph(instance, stream))? }
    fn cuGraphDestroy(graph: Handle) { current(|context| context.destroy_graph(graph, false))? }
    fn cuGraphExecDestroy(instance: Handle) { current(|context| context.destroy_graph(instance, true))? }

    /// Not CUDA's: starts counting in the current context.
    fn ptxsimStartCounting() { current(|context| Ok(context.log.replace(String::new())))?; }
    /// Not CUDA's: stops counting and gives the lines of JSON, which are valid until this thread's next call.
    fn ptxsimStopCounting(text: *mut *const c_char) {
        LAST_MESSAGE.set(CString::new(current(|context| Ok(context.log.take()))?.unwrap_or_default()).unwrap_or_default());
        *text = LAST_MESSAGE.with_borrow(|text| text.as_ptr());
    }
}
