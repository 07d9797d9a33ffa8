//! Reading a mapped file past its end raises SIGBUS, which would end the process without a word. Within a [`Guard`]'s
//! map it reads zeros instead, and the guard tells of it.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::Mmap;

/// A node of a list that only grows, so that a signal handler can walk it without a lock. Nodes are used again.
#[derive(Debug, Default)]
struct Region {
    is_taken: AtomicBool,
    start: AtomicUsize,
    /// Zero unless `start` is valid.
    length: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Region>>,
}

static REGIONS: OnceLock<Box<Region>> = OnceLock::new();
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// It must be dropped before its map.
#[derive(Debug)]
pub struct Guard(&'static Region);

impl Guard {
    pub fn new(map: &Mmap) -> Self {
        EARLIER_ACTION.get_or_init(install);
        let mut region: &'static Region = REGIONS.get_or_init(Box::default);
        while region.is_taken.swap(true, SeqCst) {
            region = region.next.get_or_init(Box::default);
        }
        region.has_faulted.store(false, SeqCst);
        region.start.store(map.as_ptr().addr(), SeqCst);
        region.length.store(map.len(), SeqCst);
        Self(region)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.length.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

/// Returns the action that it replaces.
fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, both outlive the call, and the handler has the form that its flag asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let mut earlier = action;
        action.sa_sigaction = handle as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

/// When it returns, the access is tried again.
extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: with `SA_SIGINFO` the system passes a valid description of the fault.
    let address = unsafe { (*info).si_addr() }.addr();
    for region in std::iter::successors(REGIONS.get(), |region| region.next.get()) {
        let length = region.length.load(SeqCst);
        let start = region.start.load(SeqCst);
        if !(start..start + length).contains(&address) {
            continue;
        }
        region.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        // SAFETY: it replaces exactly a guard's map, which is only ever read and lives while this thread reads it.
        if unsafe { libc::mmap(start as *mut c_void, length, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
            return;
        }
    }
    // The fault is not ours.
    if let Some(earlier) = EARLIER_ACTION.get() {
        // SAFETY: the system itself gave this action.
        unsafe { libc::sigaction(signal, earlier, std::ptr::null_mut()) };
    }
}
