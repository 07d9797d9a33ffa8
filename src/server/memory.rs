//! The memory that all requests together may take. docs/limits.md gives the figures.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

use crate::backend::cpu::host;
use crate::error::{Error, ErrorKind, Result};

const MIB: usize = 1 << 20;
/// Of [`RequestMemory::work`], which on a small machine is a third of what the model leaves free.
const MOST_WORK_BYTES: usize = 832 * MIB;
const LEAST_WORK_BYTES: usize = 104 * MIB;
/// One part in so many of a pool is for small reservations alone, so that large ones hold nobody up.
const PARTS: usize = 13;
/// The longest that a request waits for memory.
const PATIENCE: Duration = Duration::from_secs(60);
/// Once a request has freed this much, the allocator is made to return it to the system.
const TRIM_BYTES: usize = 16 * MIB;

pub struct RequestMemory {
    /// For bodies as they arrive.
    pub bodies: Arc<Pool>,
    /// For all that is made from them, until their replies are sent.
    pub work: Arc<Pool>,
    /// For images at their full size, while they are decoded.
    pub decoding: Arc<Pool>,
}

impl RequestMemory {
    /// To be made once the model has loaded.
    pub fn new() -> Self {
        let share = host::free_memory().map_or(usize::MAX, |free| (free / 3).try_into().unwrap_or(usize::MAX));
        let work = share.clamp(LEAST_WORK_BYTES, MOST_WORK_BYTES);
        let other = work / PARTS * 4;
        Self { bodies: Pool::new(other), work: Pool::new(work), decoding: Pool::new(other) }
    }
}

pub struct Pool {
    capacity: usize,
    used: Mutex<usize>,
    freed: Notify,
}

impl Pool {
    fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, used: Mutex::new(0), freed: Notify::new() })
    }

    /// The most that one reservation can have.
    pub fn largest(&self) -> usize {
        self.capacity - self.capacity / PARTS
    }

    /// An empty one.
    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { pool: self.clone(), bytes: AtomicUsize::new(0) }
    }
}

/// A part of a pool. It is to be dropped after the memory that it stands for.
pub struct Reservation {
    pool: Arc<Pool>,
    /// It changes only while the pool is locked.
    bytes: AtomicUsize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Refuses at once if there is no room.
    pub fn try_grow_to(&self, bytes: usize) -> Result<()> {
        let Pool { capacity, used, .. } = &*self.pool;
        let mut used = used.lock().unwrap_or_else(PoisonError::into_inner);
        let more = bytes.saturating_sub(self.bytes());
        let is_small = bytes <= capacity / PARTS / 2;
        if more > 0 && used.saturating_add(more) > if is_small { *capacity } else { self.pool.largest() } {
            return Err(no_room());
        }
        *used += more;
        self.bytes.fetch_add(more, Relaxed);
        Ok(())
    }

    /// Waits for room, but not for long.
    pub async fn grow_to(&self, bytes: usize) -> Result<()> {
        tokio::time::timeout(PATIENCE, self.await_room(bytes)).await.map_err(|_| no_room())
    }

    /// Waits for as long as it takes. More than the pool has takes all of it.
    pub async fn await_room(&self, bytes: usize) {
        loop {
            let freed = self.pool.freed.notified();
            if self.try_grow_to(bytes.min(self.pool.largest())).is_ok() {
                return;
            }
            freed.await;
        }
    }

    pub fn shrink_to(&self, bytes: usize) {
        if self.bytes().saturating_sub(bytes) >= TRIM_BYTES {
            allocator::trim();
        }
        let mut used = self.pool.used.lock().unwrap_or_else(PoisonError::into_inner);
        *used -= self.bytes.fetch_min(bytes, Relaxed).saturating_sub(bytes);
        self.pool.freed.notify_waiters();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

fn no_room() -> Error {
    Error::new(ErrorKind::Unavailable, "the open requests take all the memory that is meant for them: try again later")
}

/// Left to itself, glibc keeps what each thread has freed, and up to 64 MiB of it for good.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod allocator {
    /// A block of this size is mapped by itself, and so is returned when it is freed.
    const MAPPED_BYTES: libc::c_int = 8 << 20;
    /// Each of the allocator's heaps may keep this much at its end, so that a step's buffers are not returned each time.
    const KEPT_BYTES: libc::c_int = 2 << 20;

    pub fn configure() {
        // SAFETY: these calls take no pointers, and lock what they change.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_BYTES);
            libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
            // `trim` would merge the fast bins' blocks into the end of a thread's heap, which it does not return.
            libc::mallopt(libc::M_MXFAST, 0);
        }
    }

    pub fn trim() {
        // SAFETY: it takes no pointer, and releases only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub mod allocator {
    pub fn configure() {}

    pub fn trim() {}
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn large_reservation_waits_and_small_ones_pass_it() {
        let pool = Pool::new(1300);
        let [first, second, small] = [(); 3].map(|()| pool.reserve());
        first.try_grow_to(1200).unwrap();
        assert_eq!(second.try_grow_to(60).unwrap_err().kind(), ErrorKind::Unavailable);
        let mut waiting = std::pin::pin!(second.await_room(1000));
        let mut has_room = || waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        assert!(!has_room());
        small.try_grow_to(50).unwrap();
        first.shrink_to(200);
        assert!(!has_room());
        drop(small);
        assert!(has_room());
    }
}
