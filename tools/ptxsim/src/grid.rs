//! Runs a launch: blocks over the CPU's threads, and in each block one warp at a time from barrier to barrier.
//! Both orders change from launch to launch, so a kernel that depends on either gives changing results.

use std::mem::swap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use crate::counts::Counts;
use crate::dependency::{Allocations, Dependency};
use crate::global::Global;
use crate::products::Products;
use crate::ptx::{Kernel, Preset};
use crate::settings::DEFAULT_SHARED;
use crate::shared::{PendingCopies, Shared};
use crate::warp::{self, Machine, Register, each_lane};
use crate::writes::Writes;
use crate::{Fault, fault};

/// Work below which starting threads costs more than it gains.
const WORTH_THREADS: Duration = Duration::from_millis(1);
static THREADS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    /// The handle of its module, for the counts.
    pub module: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub parameters: Vec<u8>,
    /// Whether it may start before the kernel ahead of it has ended.
    pub is_dependent: bool,
}

fn volume(size: [u32; 3]) -> usize {
    size.iter().map(|&side| side as usize).product()
}

fn coordinate(index: usize, size: [u32; 3], axis: usize) -> u32 {
    (index / size[..axis].iter().map(|&side| side as usize).product::<usize>() % size[axis] as usize) as u32
}

/// The `step`th of `count` items: forward, backward, or either from somewhere in the middle.
fn in_order(order: u64, step: usize, count: usize) -> usize {
    let start = if order & 2 == 0 { 0 } else { (order.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize };
    let place = (start + step) % count;
    if order & 1 == 0 { place } else { count - 1 - place }
}

impl Launch {
    pub fn blocks(&self) -> usize {
        volume(self.grid)
    }

    pub fn threads(&self) -> usize {
        volume(self.block)
    }

    /// `dynamic_limit` is what the host has asked for with `cuFuncSetAttribute`.
    pub fn validate(&self, dynamic_limit: Option<usize>) -> Result<(), Fault> {
        let Self { kernel, grid, block, dynamic_shared, parameters, .. } = self;
        let within =
            |size: &[u32; 3], most: [u32; 3]| size.iter().zip(most).all(|(side, most)| (1..=most).contains(side));
        if !within(grid, [i32::MAX as u32, 65535, 65535]) {
            fault!("a grid of {grid:?} is empty or too large");
        }
        if !within(block, [1024, 1024, 64]) || self.threads() > kernel.max_threads as usize {
            fault!("a block of {block:?} is empty or has more than {} threads", kernel.max_threads);
        }
        if !self.threads().is_multiple_of(32) {
            fault!("a block of {block:?} has a partial warp, which is not modelled");
        }
        if kernel.has_products && !self.threads().is_multiple_of(128) {
            fault!("a block of {block:?} has a partial warpgroup");
        }
        let limit = dynamic_limit.unwrap_or(DEFAULT_SHARED.saturating_sub(kernel.static_shared));
        if *dynamic_shared > limit || kernel.static_shared > DEFAULT_SHARED {
            fault!("{dynamic_shared} bytes of dynamic shared memory are over the limit of {limit}");
        }
        if parameters.len() != kernel.parameter_bytes || parameters.len() > 4096 {
            fault!("the kernel takes {} bytes of parameters, not {}", kernel.parameter_bytes, parameters.len());
        }
        Ok(())
    }

    /// Gives the allocations that it writes to. `unsettled` are those of the launches that it may overlap.
    pub fn run(
        &self,
        global: &Global,
        unsettled: &Allocations,
        order: u64,
        counts: Option<&mut Counts>,
    ) -> Result<Allocations, Fault> {
        let blocks = self.blocks();
        let next = AtomicUsize::new(1);
        let work = |mut worker: Worker| loop {
            let step = next.fetch_add(1, Ordering::Relaxed);
            if step >= blocks {
                return Ok::<_, Fault>(worker.machine.writes);
            }
            worker.run_block(order, step).inspect_err(|_| next.store(blocks, Ordering::Relaxed))?;
        };
        let counting = counts.is_some();
        let mut worker = Worker::new(self, global, unsettled, counts);
        let start = Instant::now();
        worker.run_block(order, 0)?;
        if counting || start.elapsed().mul_f64(blocks as f64 - 1.0) < WORTH_THREADS {
            return work(worker)?.check(&self.kernel.name);
        }
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..THREADS.min(blocks - 1))
                .map(|_| scope.spawn(|| work(Worker::new(self, global, unsettled, None))))
                .collect();
            let results = helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|_| Err("a panic".into())));
            let writes = results.fold(work(worker), |all, more| Ok(all?.join(more?)));
            writes?.check(&self.kernel.name)
        })
    }
}

struct Warp {
    registers: Vec<Register>,
    copies: PendingCopies,
    products: Products,
    /// As in [`Dependency`].
    waited: u32,
    at: usize,
}

impl Warp {
    /// Puts its state in the machine, or takes it back.
    fn exchange(&mut self, machine: &mut Machine) {
        swap(&mut machine.registers, &mut self.registers);
        swap(&mut machine.copies, &mut self.copies);
        swap(&mut machine.products, &mut self.products);
        if let Some(dependency) = &mut machine.dependency {
            swap(&mut dependency.waited, &mut self.waited);
        }
    }
}

/// What must hold when the running warp ends.
fn check_exit(machine: &Machine) -> Result<(), Fault> {
    if !machine.copies.is_empty() {
        fault!("the warp exits with a cp.async in flight");
    }
    if !machine.products.is_empty() {
        fault!("the warp exits with a wgmma in flight");
    }
    machine.dependency.as_ref().map_or(Ok(()), Dependency::check_exit)
}

/// One thread's stand-in for a multiprocessor.
struct Worker<'a> {
    launch: &'a Launch,
    machine: Machine<'a>,
    warps: Vec<Warp>,
}

impl<'a> Worker<'a> {
    fn new(launch: &'a Launch, global: &'a Global, unsettled: &'a Allocations, counts: Option<&'a mut Counts>) -> Self {
        let kernel = &launch.kernel;
        let warp = |index: usize| {
            let mut registers = vec![Register([u32::MAX; 32]); kernel.slots];
            for &(slot, preset) in &kernel.presets {
                registers[usize::from(slot)].0 = match preset {
                    Preset::Literal(value) => [value; 32],
                    Preset::Thread(axis) => each_lane(|lane| coordinate(index * 32 + lane, launch.block, axis)),
                    Preset::Lane => each_lane(|lane| lane as u32),
                    Preset::BlockSize(axis) => [launch.block[axis]; 32],
                    Preset::GridSize(axis) => [launch.grid[axis]; 32],
                    Preset::DynamicShared => [kernel.static_shared as u32; 32],
                    Preset::Block(_) => continue,
                };
            }
            Warp { registers, copies: PendingCopies::default(), products: Products::default(), waited: 0, at: 0 }
        };
        let machine = Machine {
            registers: Vec::new(),
            copies: PendingCopies::default(),
            products: Products::default(),
            dependency: launch.is_dependent.then_some(Dependency { unsettled, waited: 0 }),
            shared: Shared::new(kernel.static_shared + launch.dynamic_shared),
            global,
            writes: Writes::default(),
            parameters: &launch.parameters,
            counts,
        };
        Self { launch, machine, warps: (0..launch.threads() / 32).map(warp).collect() }
    }

    fn run_block(&mut self, order: u64, step: usize) -> Result<(), Fault> {
        let Launch { kernel, grid, .. } = self.launch;
        let block = in_order(order, step, self.launch.blocks());
        let place = [0, 1, 2].map(|axis| coordinate(block, *grid, axis));
        for &(slot, preset) in &kernel.presets {
            if let Preset::Block(axis) = preset {
                for warp in self.warps.iter_mut() {
                    warp.registers[usize::from(slot)].0 = [place[axis]; 32];
                }
            }
        }
        for warp in &mut self.warps {
            warp.at = 0;
            warp.waited = 0;
            warp.products = Products::new(if kernel.has_products { kernel.slots } else { 0 });
        }
        self.machine.shared.start_block();
        self.machine.writes.block = block;
        self.run_warps(order.wrapping_add(step as u64)).map_err(|fault| {
            let warp = self.machine.shared.warp;
            let line = kernel.lines[self.warps[warp].at];
            format!("{}, line {line}, block {place:?}, warp {warp}: {fault}", kernel.name).into()
        })
    }

    fn run_warps(&mut self, order: u64) -> Result<(), Fault> {
        let machine = &mut self.machine;
        let count = self.warps.len();
        loop {
            let mut agreed = None;
            for step in 0..count {
                machine.shared.warp = in_order(order, step, count);
                let warp = &mut self.warps[machine.shared.warp];
                warp.exchange(machine);
                let barrier = warp::run(machine, &self.launch.kernel, &mut warp.at)?.then_some(warp.at);
                if *agreed.get_or_insert(barrier) != barrier {
                    fault!("the block's warps do not all reach the same barrier");
                }
                if barrier.is_none() {
                    check_exit(machine)?;
                }
                warp.exchange(machine);
            }
            let differs = |group: &[Warp]| group.iter().any(|warp| warp.products.history != group[0].products.history);
            if self.warps.chunks(4).any(differs) {
                fault!("the warps of a warpgroup do not all issue the same wgmma instructions");
            }
            if agreed == Some(None) {
                return Ok(());
            }
            machine.shared.sync_block();
        }
    }
}
