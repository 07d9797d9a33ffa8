//! The threads of a step. The caller runs the program and hands out each op's tasks; the others spin for work.
//!
//! An op ends when its tasks are done, not when every thread has arrived, so a thread that has lost its core to
//! another process delays the step only if it holds a task. Between steps the threads sleep in rayon's pool.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::memory::Scratch;
use crate::error::{Error, Result};

/// Spins before a waiting thread starts to offer its core to others: some tens of microseconds.
const SPINS: u32 = 1000;

type Task<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

pub struct Threads {
    /// All but the caller.
    pool: Option<rayon::ThreadPool>,
    scratch: Vec<Mutex<Scratch>>,
    turn: Mutex<()>,
}

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|i| format!("segno-cpu-{i}"));
        let pool = (count > 1).then(|| builder.build()).transpose();
        let pool = pool.map_err(|cause| Error::system(format!("cannot start {count} threads: {cause}: lower -t")))?;
        Ok(Self { pool, scratch: (0..count).map(|_| Mutex::default()).collect(), turn: Mutex::new(()) })
    }

    /// Runs `lead` on this thread, with the others standing by for its tasks.
    pub fn enter<R>(&self, lead: impl FnOnce(&Team) -> R) -> R {
        // Two programs of one device take turns.
        let _turn = self.turn.lock();
        let board = Board { threads: self.scratch.len(), ..Board::default() };
        let lead = || lead(&Team { board: &board, scratch: &self.scratch[0], unshared: PhantomData });
        let Some(pool) = &self.pool else { return lead() };
        pool.in_place_scope(|scope| {
            scope.spawn_broadcast(|_, thread| {
                let scratch = &mut lock(&self.scratch[thread.index() + 1]);
                while !board.dismissed.load(Relaxed) {
                    board.work(scratch);
                    wait_until(|| board.unclaimed.load(Relaxed) > 0 || board.dismissed.load(Relaxed));
                }
            });
            lead()
        })
    }
}

/// What the threads share. It fits one cache line, so that one transfer tells a thread all about a new op.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The current op's body and number of tasks.
    job: UnsafeCell<Option<(*const Task<'static>, usize)>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    threads: usize,
    panicked: AtomicBool,
    dismissed: AtomicBool,
}

// SAFETY: `job` is written only while no task is unfinished, and read only by a thread that holds a task.
unsafe impl Sync for Board {}

impl Board {
    /// Claims runs of tasks, shorter as fewer remain, until none does.
    fn work(&self, scratch: &mut Scratch) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |n| (n > 0).then(|| n - share(n))) {
            // SAFETY: the claim keeps `Team::run` from returning, so the job is set and its closure is alive.
            let (task, total) = unsafe { (*self.job.get()).map(|(task, total)| (&*task, total)).unwrap_unchecked() };
            let mine = total - left..total - left + share(left);
            if catch_unwind(AssertUnwindSafe(|| mine.for_each(|index| task(index, scratch)))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(share(left), AcqRel);
        }
    }
}

fn lock(scratch: &Mutex<Scratch>) -> MutexGuard<'_, Scratch> {
    scratch.lock().unwrap_or_else(PoisonError::into_inner)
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
    scratch: &'a Mutex<Scratch>,
    /// One op runs at a time, so the handle stays on its thread.
    unshared: PhantomData<*const ()>,
}

impl Team<'_> {
    /// Calls `task` once with each index below `tasks`, and returns when all calls have.
    pub fn run(&self, tasks: usize, task: &Task) {
        if tasks <= 1 || self.board.threads == 1 {
            return self.run_alone(tasks, task);
        }
        let (board, scratch) = (self.board, &mut *lock(self.scratch));
        // SAFETY: no task is unfinished, so nobody reads `job`; and this call outlasts every use of the closure.
        unsafe { *board.job.get() = Some((std::mem::transmute::<&Task, &Task<'static>>(task), tasks)) };
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, Release);
        board.work(scratch);
        wait_until(|| board.unfinished.load(Acquire) == 0);
        assert!(!board.panicked.load(Relaxed), "a CPU kernel panicked");
    }

    /// Like `run`, for work that takes less time than handing it out.
    pub fn run_alone(&self, tasks: usize, task: &Task) {
        let scratch = &mut *lock(self.scratch);
        (0..tasks).for_each(|index| task(index, scratch));
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.board.dismissed.store(true, Relaxed);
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
