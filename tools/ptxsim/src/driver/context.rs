//! One context: its memory, modules, streams, events and graphs.
//!
//! Work runs as late as the driver's rules allow, which is when the host waits for it. A host that reads a result or
//! reuses a pinned buffer too early therefore gets wrong data every time, not once in a while.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::{Code, Refusal, Result};
use crate::Fault;
use crate::counts::Counts;
use crate::dependency::Allocations;
use crate::global::{Global, reserved};
use crate::grid::Launch;
use crate::ptx::{self, Kernel};
use crate::settings::SETTINGS;

/// Never reused, and unique over all contexts and kinds of object.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

static DEVICE_BYTES_IN_USE: LazyLock<Vec<AtomicUsize>> =
    LazyLock::new(|| (0..SETTINGS.devices).map(|_| AtomicUsize::new(0)).collect());

#[derive(Clone)]
pub enum Work {
    Launch(Launch),
    /// From pinned memory, which is read when the copy runs.
    Upload {
        to: u64,
        from: usize,
        bytes: usize,
    },
    /// From pageable memory. The driver may read it during the call or when the copy runs, so `from` must still hold
    /// `data` then.
    Pageable {
        to: u64,
        from: usize,
        data: Vec<u8>,
    },
    Download {
        to: usize,
        from: u64,
        bytes: usize,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        value: u8,
        bytes: usize,
    },
    Record(Handle),
    /// A record in a graph's first launch, which also sends the graph to the card.
    ColdRecord(Handle),
    /// Waits until another stream has run so many items since it was made.
    Follow {
        stream: Handle,
        items: usize,
    },
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    /// The items that have left the queue.
    done: usize,
    /// What has been captured, and by which thread.
    capture: Option<(Vec<Work>, ThreadId)>,
    /// A call that is illegal during capture has spoilt it.
    invalidated: bool,
    /// If the last work to run was a kernel: what it writes to, and what those do that it may have overlapped.
    unsettled: Option<Allocations>,
}

pub struct LaunchConfig {
    pub stream: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub is_dependent: bool,
}

#[derive(Clone, Copy)]
enum Event {
    Pending,
    Cold,
    At(Instant),
}

struct Function {
    module: Handle,
    kernel: Arc<Kernel>,
    dynamic_shared: Option<usize>,
}

pub struct Context {
    device: usize,
    global: Global,
    pinned: Vec<Box<[u128]>>,
    functions: HashMap<Handle, Function>,
    streams: HashMap<Handle, Stream>,
    events: HashMap<Handle, Event>,
    /// Each graph, and whether it is an instance that can be launched.
    graphs: HashMap<Handle, (Vec<Work>, bool)>,
    launched_graphs: HashSet<Handle>,
    launches: u64,
    /// A kernel's fault ends the context, as it does on a GPU.
    failure: Option<Refusal>,
    /// Lines of JSON, while counting.
    pub log: Option<String>,
}

fn find<T>(objects: &mut HashMap<Handle, T>, handle: Handle) -> Result<&mut T> {
    objects.get_mut(&handle).ok_or_else(|| Code::InvalidHandle.because("a null, destroyed or foreign handle"))
}

fn insert<T>(objects: &mut HashMap<Handle, T>, object: T) -> Handle {
    let handle = new_handle();
    objects.insert(handle, object);
    handle
}

/// Whether the host's memory at `address` holds `data`. It may have been freed, so it is read through the kernel. A
/// system that offers no such way gets the benefit of the doubt.
fn still_holds(address: usize, data: &[u8]) -> bool {
    let Ok(mut memory) = std::fs::File::open("/proc/self/mem") else { return true };
    let mut piece = [0; 1 << 16];
    let found = memory.seek(SeekFrom::Start(address as u64)).is_ok();
    let is_next = |expected: &[u8]| {
        let piece = &mut piece[..expected.len()];
        memory.read_exact(piece).is_ok() && piece == expected
    };
    found && data.chunks(1 << 16).all(is_next)
}

impl Context {
    pub fn new(device: usize) -> Self {
        Self {
            device,
            global: Global::new(new_handle() as u64),
            pinned: Vec::new(),
            functions: HashMap::new(),
            streams: HashMap::new(),
            events: HashMap::new(),
            graphs: HashMap::new(),
            launched_graphs: HashSet::new(),
            launches: 0,
            failure: None,
            log: None,
        }
    }

    pub fn healthy(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn note(&mut self, call: &str, details: std::fmt::Arguments) {
        if self.log.is_none() && SETTINGS.count_file.is_none() {
            return;
        }
        let line = format!("{{\"call\":\"{call}\"{details}}}\n");
        if let Some(log) = &mut self.log {
            log.push_str(&line);
        }
        if let Some(path) = &SETTINGS.count_file {
            let file = std::fs::File::options().create(true).append(true).open(path);
            if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
                eprintln!("ptxsim: cannot write {}: {error}", path.display());
            }
        }
    }

    /// For calls that synchronise or allocate.
    fn outside_capture(&mut self, what: &str) -> Result<()> {
        let mut result = Ok(());
        let captures_here = |stream: &Stream| stream.capture.as_ref().is_some_and(|by| by.1 == thread::current().id());
        for stream in self.streams.values_mut().filter(|stream| captures_here(stream)) {
            stream.invalidated = true;
            result = Err(Code::CaptureUnsupported.because(format_args!("{what} during stream capture")));
        }
        result
    }

    pub fn free_bytes(&self) -> usize {
        SETTINGS.memory - DEVICE_BYTES_IN_USE[self.device].load(Ordering::Relaxed)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        self.outside_capture("an allocation")?;
        Code::InvalidValue.unless(bytes > 0, "an allocation of no bytes")?;
        let reserved = reserved(bytes);
        let in_use = &DEVICE_BYTES_IN_USE[self.device];
        let fits = |used: usize| used.checked_add(reserved).filter(|&total| total <= SETTINGS.memory);
        Code::OutOfMemory
            .unless(in_use.try_update(Ordering::Relaxed, Ordering::Relaxed, fits).is_ok(), "out of memory")?;
        let Some(address) = self.global.allocate(bytes) else {
            in_use.fetch_sub(reserved, Ordering::Relaxed);
            return Err(Code::OutOfMemory.because("the host is out of memory"));
        };
        self.note("allocate", format_args!(r#","allocation":{address},"bytes":{bytes},"reserved":{reserved}"#));
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        self.drain_all("a free")?;
        let bytes = self.global.free(address).ok_or_else(|| Code::InvalidValue.because("not a live allocation"))?;
        DEVICE_BYTES_IN_USE[self.device].fetch_sub(reserved(bytes), Ordering::Relaxed);
        Ok(())
    }

    pub fn pin(&mut self, bytes: usize) -> Result<usize> {
        self.outside_capture("an allocation")?;
        Code::InvalidValue.unless(bytes > 0, "an allocation of no bytes")?;
        self.note("pin", format_args!(r#","bytes":{bytes}"#));
        Ok(self.pinned.push_mut(vec![u128::MAX; bytes.div_ceil(16)].into()).as_mut_ptr() as usize)
    }

    pub fn unpin(&mut self, address: usize) -> Result<()> {
        self.drain_all("a free")?;
        let found = self.pinned.iter().position(|buffer| buffer.as_ptr() as usize == address);
        self.pinned.swap_remove(found.ok_or_else(|| Code::InvalidValue.because("not a pinned allocation"))?);
        Ok(())
    }

    pub fn is_pinned(&self, address: usize, bytes: usize) -> bool {
        let holds = |range: std::ops::Range<*const u128>| {
            range.start as usize <= address && address + bytes <= range.end as usize
        };
        self.pinned.iter().any(|buffer| holds(buffer.as_ptr_range()))
    }

    pub fn load_module(&mut self, text: &str) -> Result<Handle> {
        self.outside_capture("loading a module")?;
        let parsed = ptx::parse(text).map_err(|fault| Code::InvalidPtx.because(fault))?;
        // CUDA 12.4 brought PTX 8.4.
        let newest = (SETTINGS.driver_version / 1000 - 4) * 10 + SETTINGS.driver_version % 1000 / 10;
        Code::UnsupportedPtxVersion.unless(parsed.version <= newest, "the PTX is newer than the driver")?;
        Code::InvalidPtx.unless(parsed.target.runs_on(SETTINGS.card.capability), "the PTX is for another card")?;
        let module = new_handle();
        for kernel in parsed.kernels {
            insert(&mut self.functions, Function { module, kernel: Arc::new(kernel), dynamic_shared: None });
        }
        Ok(module)
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle> {
        let found =
            self.functions.iter().find(|(_, function)| function.module == module && function.kernel.name == name);
        found.map(|(&handle, _)| handle).ok_or_else(|| Code::NotFound.because(format_args!("no kernel {name}")))
    }

    pub fn allow_shared(&mut self, function: Handle, bytes: usize) -> Result<()> {
        let function = find(&mut self.functions, function)?;
        let fits = bytes.saturating_add(function.kernel.static_shared) <= SETTINGS.card.max_shared;
        Code::InvalidValue.unless(fits, "more shared memory than the card has")?;
        function.dynamic_shared = Some(bytes);
        Ok(())
    }

    pub fn launch(&mut self, function: Handle, config: LaunchConfig, parameters: &[u8]) -> Result<()> {
        let LaunchConfig { stream, grid, block, dynamic_shared, is_dependent } = config;
        Code::NotSupported
            .unless(!is_dependent || SETTINGS.card.capability >= [9, 0], "the card has no dependent launch")?;
        let function = find(&mut self.functions, function)?;
        let kernel = function.kernel.clone();
        let parameters = parameters.to_vec();
        let launch = Launch { kernel, module: function.module, grid, block, dynamic_shared, parameters, is_dependent };
        let refuse = |fault| Code::InvalidValue.because(format_args!("{}: {fault}", launch.kernel.name));
        launch.validate(function.dynamic_shared).map_err(refuse)?;
        self.enqueue(stream, Work::Launch(launch))
    }

    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result<()> {
        let check =
            |address, bytes| self.global.span(address, bytes).map_err(|fault| Code::InvalidValue.because(fault));
        match work {
            Work::Upload { to: at, bytes, .. }
            | Work::Download { from: at, bytes, .. }
            | Work::Fill { to: at, bytes, .. } => {
                check(at, bytes)?;
            }
            Work::Pageable { to, ref data, .. } => drop(check(to, data.len())?),
            Work::Copy { to, from, bytes } => {
                check(to, bytes).and(check(from, bytes))?;
                Code::InvalidValue.unless(to.abs_diff(from) >= bytes as u64, "a copy between ranges that overlap")?;
            }
            Work::Record(event) | Work::ColdRecord(event) => *find(&mut self.events, event)? = Event::Pending,
            Work::Launch(_) | Work::Follow { .. } => {}
        }
        let to_pageable = matches!(work, Work::Download { to, bytes, .. } if !self.is_pinned(to, bytes));
        if to_pageable || matches!(work, Work::Pageable { .. }) {
            self.outside_capture("a copy of pageable memory")?;
        }
        let target = find(&mut self.streams, stream)?;
        Code::CaptureInvalidated.unless(!target.invalidated, "the capture was invalidated")?;
        if let Some((captured, _)) = &mut target.capture {
            captured.push(work);
            return Ok(());
        }
        target.queue.push_back(work);
        self.note(if to_pageable { "wait" } else { "submit" }, format_args!(""));
        if to_pageable { self.drain(stream, usize::MAX) } else { Ok(()) }
    }

    /// Runs the first `count` items of a stream's queue.
    fn drain(&mut self, stream: Handle, count: usize) -> Result<()> {
        for _ in 0..count {
            let own = find(&mut self.streams, stream)?;
            let Some(work) = own.queue.pop_front() else { break };
            own.done += 1;
            let earlier = own.unsettled.take();
            let outcome = match work {
                Work::Launch(launch) => self.run(&launch, earlier).map(Some),
                other => self.execute(other).map(|()| None),
            };
            match outcome {
                Ok(unsettled) => find(&mut self.streams, stream)?.unsettled = unsettled,
                Err(fault) => {
                    self.failure = Some(Code::LaunchFailed.because(fault));
                    break;
                }
            }
        }
        self.healthy()
    }

    fn drain_all(&mut self, what: &str) -> Result<()> {
        self.outside_capture(what)?;
        let streams: Vec<Handle> = self.streams.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.drain(stream, usize::MAX))
    }

    /// `earlier` and the result are the stream's `unsettled` before and after.
    fn run(&mut self, launch: &Launch, earlier: Option<Allocations>) -> std::result::Result<Allocations, Fault> {
        if self.launches >= SETTINGS.lose_after {
            return Err("the device is lost, as PTXSIM_LOSE_AFTER asks".into());
        }
        let Launch { kernel, module, is_dependent, .. } = launch;
        let mut unsettled = match earlier {
            _ if !is_dependent => Allocations::new(),
            Some(earlier) => earlier,
            None => return Err(format!("{}: a dependent launch follows no kernel", kernel.name).into()),
        };
        self.launches += 1;
        let mut counts = (self.log.is_some() || SETTINGS.count_file.is_some()).then(Counts::default);
        let written =
            launch.run(&self.global, &unsettled, SETTINGS.seed.wrapping_add(self.launches), counts.as_mut())?;
        unsettled.extend(written);
        if let Some(counts) = counts {
            let what = format!(r#""name":"{}","module":{module},"dependent":{is_dependent}"#, kernel.name);
            let size = format!(r#""blocks":{},"threads":{}"#, launch.blocks(), launch.threads());
            self.note("kernel", format_args!(",{what},{size},{counts}"));
        }
        Ok(unsettled)
    }

    fn execute(&mut self, work: Work) -> std::result::Result<(), Fault> {
        match work {
            Work::Launch(_) => unreachable!("`run` takes it"),
            Work::Upload { to, from, bytes } => {
                // SAFETY: the range is pinned, and stays so for the reasons given for a download.
                self.global.write(to, unsafe { std::slice::from_raw_parts(from as _, bytes) })?;
                self.note("upload", format_args!(r#","bytes":{bytes}"#));
            }
            Work::Follow { stream, items } => {
                let behind = self.streams.get(&stream).map(|other| items.saturating_sub(other.done));
                behind.map_or(Ok(()), |count| self.drain(stream, count)).map_err(|refusal| refusal.message)?;
            }
            Work::Pageable { to, from, data } => {
                if !still_holds(from, &data) {
                    return Err(
                        "the pageable source of a copy was freed or changed before the stream was waited for".into()
                    );
                }
                self.global.write(to, &data)?
            }
            Work::Download { to, from, bytes } => {
                // SAFETY: pageable memory is written before its call returns. Freeing pinned memory first drains every
                // stream, and `launch_graph` checks that a graph's is still there.
                self.global.read(from, unsafe { std::slice::from_raw_parts_mut(to as _, bytes) })?;
                self.note("download", format_args!(r#","bytes":{bytes}"#));
            }
            Work::Copy { to, from, bytes } => {
                let mut data = vec![0; bytes];
                self.global.read(from, &mut data)?;
                self.global.write(to, &data)?;
            }
            Work::Fill { to, value, bytes } => self.global.fill(to, bytes, value)?,
            Work::Record(event) => _ = self.events.entry(event).and_modify(|event| *event = Event::At(Instant::now())),
            Work::ColdRecord(event) => _ = self.events.entry(event).and_modify(|event| *event = Event::Cold),
        }
        Ok(())
    }

    pub fn create_stream(&mut self) -> Handle {
        insert(&mut self.streams, Stream::default())
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        self.synchronize(stream)?;
        self.streams.remove(&stream);
        Ok(())
    }

    pub fn synchronize(&mut self, stream: Handle) -> Result<()> {
        self.outside_capture("a wait")?;
        self.note("wait", format_args!(""));
        self.drain(stream, usize::MAX)
    }

    pub fn create_event(&mut self) -> Handle {
        insert(&mut self.events, Event::Pending)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result<()> {
        find(&mut self.events, event)?;
        self.events.remove(&event);
        Ok(())
    }

    /// An `external` record is a node of the graph that is being captured. Any other has no time in a capture.
    pub fn record(&mut self, event: Handle, stream: Handle, external: bool) -> Result<()> {
        let capturing = find(&mut self.streams, stream)?.capture.is_some();
        Code::IllegalState
            .unless(capturing == external, "an event is recorded as external in a capture, and only there")?;
        self.enqueue(stream, Work::Record(event))
    }

    pub fn wait_for_event(&mut self, event: Handle) -> Result<()> {
        self.outside_capture("a wait")?;
        find(&mut self.events, event)?;
        self.note("wait", format_args!(""));
        self.pending_record(event).map_or(Ok(()), |(stream, at)| self.drain(stream, at + 1))
    }

    /// The stream that has yet to record an event, and the record's place in its queue.
    fn pending_record(&self, event: Handle) -> Option<(Handle, usize)> {
        let is_record =
            |work: &Work| matches!(work, Work::Record(recorded) | Work::ColdRecord(recorded) if *recorded == event);
        self.streams.iter().find_map(|(&handle, stream)| Some((handle, stream.queue.iter().rposition(is_record)?)))
    }

    pub fn follow(&mut self, stream: Handle, event: Handle) -> Result<()> {
        self.outside_capture("a wait for another stream")?;
        find(&mut self.events, event)?;
        let Some((other, at)) = self.pending_record(event) else { return Ok(()) };
        let items = self.streams[&other].done + at + 1;
        self.enqueue(stream, Work::Follow { stream: other, items })
    }

    /// The time that the simulation took, which says nothing about a GPU.
    pub fn milliseconds_between(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut time = |event| match *find(&mut self.events, event)? {
            Event::Pending => Err(Code::NotReady.because("the event was not waited for")),
            Event::Cold => {
                Err(Code::IllegalState.because("a graph's first launch is timed, which includes its upload"))
            }
            Event::At(time) => Ok(time),
        };
        Ok(time(end)?.saturating_duration_since(time(start)?).as_secs_f32() * 1e3)
    }

    pub fn begin_capture(&mut self, stream: Handle) -> Result<()> {
        let stream = find(&mut self.streams, stream)?;
        Code::IllegalState.unless(stream.capture.is_none(), "the stream is already capturing")?;
        stream.capture = Some((Vec::new(), thread::current().id()));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let stream = find(&mut self.streams, stream)?;
        let (work, _) =
            stream.capture.take().ok_or_else(|| Code::IllegalState.because("the stream is not capturing"))?;
        Code::CaptureInvalidated.unless(!std::mem::take(&mut stream.invalidated), "the capture was invalidated")?;
        Ok(insert(&mut self.graphs, (work, false)))
    }

    fn graph(&mut self, graph: Handle, instance: bool) -> Result<Vec<Work>> {
        let (work, is_instance) = find(&mut self.graphs, graph)?;
        Code::InvalidHandle.unless(*is_instance == instance, "a graph and an instance of one are mixed up")?;
        Ok(work.clone())
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        self.outside_capture("instantiating a graph")?;
        let work = self.graph(graph, false)?;
        self.note("instantiate", format_args!(""));
        Ok(insert(&mut self.graphs, (work, true)))
    }

    pub fn launch_graph(&mut self, instance: Handle, stream: Handle) -> Result<()> {
        self.outside_capture("a graph launch")?;
        let mut work = self.graph(instance, true)?;
        if self.launched_graphs.insert(instance) {
            for node in &mut work {
                if let Work::Record(event) = *node {
                    *node = Work::ColdRecord(event);
                }
            }
        }
        let dangles = |work: &Work| match *work {
            Work::Upload { from: at, bytes, .. } | Work::Download { to: at, bytes, .. } => !self.is_pinned(at, bytes),
            _ => false,
        };
        Code::InvalidValue.unless(!work.iter().any(dangles), "the graph uses pinned memory that has been freed")?;
        find(&mut self.streams, stream)?.queue.extend(work);
        self.note("graph", format_args!(""));
        Ok(())
    }

    pub fn destroy_graph(&mut self, graph: Handle, instance: bool) -> Result<()> {
        self.graph(graph, instance)?;
        self.graphs.remove(&graph);
        self.launched_graphs.remove(&graph);
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        DEVICE_BYTES_IN_USE[self.device].fetch_sub(self.global.bytes_in_use(), Ordering::Relaxed);
    }
}
