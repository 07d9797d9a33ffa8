//! The threads of a step. The caller runs the program and hands out each op's tasks; the others spin for work.
//!
//! Each thread is dealt one run of consecutive tasks, so that it reads weights as one stream, and then steals from
//! the ends of the others' runs. An op ends when its tasks are done, not when every thread has arrived, so a thread
//! that has lost its core to another process delays the step only if it holds a task. Between steps the threads
//! sleep in rayon's pool.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::memory::Scratch;
use crate::error::{Error, Result};

/// Spins before a waiting thread starts to offer its core to others: some tens of microseconds.
const SPINS: u32 = 1000;
/// How long a program that gives way keeps its turn at least.
const LEAST_SHARE: Duration = Duration::from_millis(20);

type Task<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// What belongs to one thread, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// The start and, in the high half, the end of the unclaimed part of the thread's run.
    run: AtomicU64,
    scratch: Mutex<Scratch>,
}

impl Seat {
    fn deal(&self, tasks: Range<usize>) {
        self.run.store(tasks.start as u64 | (tasks.end as u64) << 32, Release);
    }

    fn unclaimed(run: u64) -> Range<usize> {
        run as u32 as usize..(run >> 32) as usize
    }

    /// The owner claims a few tasks from the start; a thief claims more, from the end.
    fn claim(&self, own: bool) -> Option<Range<usize>> {
        let share = |run: u64| Self::unclaimed(run).len().div_ceil(if own { 8 } else { 3 });
        let shorten = |run: u64| if own { run + share(run) as u64 } else { run - ((share(run) as u64) << 32) };
        let run = self.run.fetch_update(Acquire, Relaxed, |run| (share(run) > 0).then(|| shorten(run))).ok()?;
        let Range { start, end } = Self::unclaimed(run);
        Some(if own { start..start + share(run) } else { end - share(run)..end })
    }

    fn scratch(&self) -> MutexGuard<'_, Scratch> {
        self.scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Threads {
    /// All but the caller.
    pool: Option<rayon::ThreadPool>,
    /// The caller's comes first.
    seats: Vec<Seat>,
    /// Two programs of one device take turns.
    turn: Mutex<()>,
    /// Held by whoever waits for the turn, so that the one who has it cannot take the next too.
    door: Mutex<()>,
}

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|i| format!("segno-cpu-{i}"));
        let pool = (count > 1).then(|| builder.build()).transpose();
        let pool = pool.map_err(|cause| Error::system(format!("cannot start {count} threads: {cause}: lower -t")))?;
        Ok(Self {
            pool,
            seats: (0..count).map(|_| Seat::default()).collect(),
            turn: Mutex::new(()),
            door: Mutex::new(()),
        })
    }

    /// Runs `lead` on this thread, with the others standing by for its tasks.
    pub fn enter<R>(&self, lead: impl FnOnce(&Team) -> R) -> R {
        let asked = Instant::now();
        let door = self.door.lock();
        let _turn = self.turn.lock();
        drop(door);
        let share_ends = Instant::now() + asked.elapsed().max(LEAST_SHARE);
        let board = Board::default();
        let dismissed = AtomicBool::new(false);
        let Self { seats, door, .. } = self;
        let lead =
            || lead(&Team { board: &board, seats, dismissed: &dismissed, door, share_ends, unshared: PhantomData });
        let Some(pool) = &self.pool else { return lead() };
        pool.in_place_scope(|scope| {
            scope.spawn_broadcast(|_, thread| {
                let seat = &self.seats[thread.index() + 1];
                let scratch = &mut seat.scratch();
                while !dismissed.load(Relaxed) {
                    board.work(&self.seats, thread.index() + 1, scratch);
                    wait_until(|| !Seat::unclaimed(seat.run.load(Relaxed)).is_empty() || dismissed.load(Relaxed));
                }
            });
            lead()
        })
    }
}

/// The current op.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    task: UnsafeCell<Option<*const Task<'static>>>,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: `task` is written only while no task is unfinished, and read only by a thread that holds one.
unsafe impl Sync for Board {}

impl Board {
    /// Runs the tasks of one seat, then what is left of the others'.
    fn work(&self, seats: &[Seat], own: usize, scratch: &mut Scratch) {
        for seat in (own..seats.len()).chain(0..own) {
            let mut done = 0;
            while let Some(tasks) = seats[seat].claim(seat == own) {
                // SAFETY: the claim keeps `Team::run` from returning, so the closure is set and alive.
                let task = unsafe { &*(*self.task.get()).unwrap_unchecked() };
                done += tasks.len();
                if catch_unwind(AssertUnwindSafe(|| tasks.for_each(|index| task(index, scratch)))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            if done > 0 && self.unfinished.fetch_sub(done, AcqRel) == done {
                return;
            }
        }
    }
}

fn wait_until(done: impl Fn() -> bool) {
    let mut spins = 0;
    while !done() {
        if spins < SPINS {
            spins += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}

/// The leading thread's handle on the others.
pub struct Team<'a> {
    board: &'a Board,
    seats: &'a [Seat],
    dismissed: &'a AtomicBool,
    door: &'a Mutex<()>,
    share_ends: Instant,
    /// One op runs at a time, so the handle stays on its thread.
    unshared: PhantomData<*const ()>,
}

impl Team<'_> {
    /// Whether another program waits, and this one has now run for as long as it waited itself.
    pub fn has_had_its_share(&self) -> bool {
        Instant::now() >= self.share_ends && self.door.try_lock().is_err()
    }

    /// Calls `task` once with each index below `tasks`, and returns when all calls have.
    pub fn run(&self, tasks: usize, task: &Task) {
        let board = self.board;
        let threads = self.seats.len().min(tasks);
        if threads <= 1 {
            return self.run_alone(tasks, task);
        }
        assert!(u32::try_from(tasks).is_ok());
        let scratch = &mut self.seats[0].scratch();
        // SAFETY: no task is unfinished, so nobody reads the board; and this call outlasts every use of the closure.
        unsafe { *board.task.get() = Some(std::mem::transmute::<&Task, &Task<'static>>(task)) };
        board.unfinished.store(tasks, Relaxed);
        let start = |seat: usize| (tasks * seat).div_ceil(threads);
        for seat in 0..threads {
            self.seats[seat].deal(start(seat)..start(seat + 1));
        }
        board.work(self.seats, 0, scratch);
        wait_until(|| board.unfinished.load(Acquire) == 0);
        assert!(!board.panicked.load(Relaxed), "a CPU kernel panicked");
    }

    /// Like `run`, for work that takes less time than handing it out.
    pub fn run_alone(&self, tasks: usize, task: &Task) {
        let scratch = &mut self.seats[0].scratch();
        for index in 0..tasks {
            task(index, scratch);
        }
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.dismissed.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_before_run_returns() {
        for threads in [1, 2, 7] {
            Threads::new(threads).unwrap().enter(|team| {
                for tasks in (0..300).map(|round| round % 41) {
                    let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                    team.run(tasks, &|index, _| _ = runs[index].fetch_add(1, Relaxed));
                    assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
                }
            });
        }
    }

    #[test]
    fn a_panicking_task_fails_the_step_instead_of_hanging_it() {
        let threads = Threads::new(3).unwrap();
        let step = |bad| threads.enter(|team| team.run(64, &|index, _| assert_ne!(index, bad)));
        assert!(catch_unwind(AssertUnwindSafe(|| step(40))).is_err());
        step(64);
    }
}
