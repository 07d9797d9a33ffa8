//! Experts that live in RAM, with some of them in slots on a GPU.
//!
//! The GPU runs one program, and stops after each such layer's router while the host looks the choices up. Those that
//! have a slot are computed on the GPU while the CPU computes the others. A step of many rows first sends what it lacks,
//! and a step that will choose nearly every expert sends each layer's while the layer before computes.

mod layout;
mod slots;
#[cfg(test)]
pub mod tests;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use self::layout::{CacheLayout, CachedLayer};
use self::slots::{ExpertId, Slots};
use super::Backend;
use super::step_layout::FEW_ROWS;
use crate::error::Result;
use crate::program::{BufferId, Step, View};

/// With so many choices for each expert, a step leaves out too few of them to wait for its router.
const CHOICES_FOR_ALL: f64 = 4.0;
/// Filling the cache may hold the host up for one part in so many of its time.
const HOST_TIME_PARTS: u32 = 4;
/// The rows of a step that is timed on the CPU, and the experts that are timed on their way to the GPU.
const TIMED_ROWS: usize = 32;
const TIMED_EXPERTS: usize = 8;

/// How a device is joined to the host's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// It takes no experts once it is loaded.
    None,
    /// Its memory is the host's, so a cache would only hold weights twice.
    Unified,
    /// The host copies each expert to it. A program's activations can have at most so many bytes.
    Staged { most_scratch: u64 },
    /// It fetches experts from pinned memory by itself, while it computes.
    Pinned,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    /// Counted among those that are cached.
    pub layer: usize,
    pub expert: usize,
    pub slot: usize,
}

/// Filling a GPU's slots.
pub trait Bus {
    /// Starts a batch of transfers, which need not wait for anything that the GPU computes. Batches count from 1.
    fn send(&mut self, layout: &CacheLayout, transfers: &[Transfer]) -> Result<()>;

    /// Makes what the GPU is given from now on wait for this batch and those before it. The host does not wait.
    fn follow(&mut self, batch: u64) -> Result<()>;

    /// Waits for every batch.
    fn finish(&mut self) -> Result<()>;
}

/// The two buffers of a layer that the host fills.
#[derive(Clone, Copy)]
pub enum Filled {
    Route,
    Misses,
}

/// A GPU in the middle of a step of the rewritten program. Only `read` waits for it.
pub trait StepInParts {
    fn bus(&mut self) -> &mut dyn Bus;

    fn run(&mut self, ops: Range<usize>) -> Result<()>;

    /// The first floats of two buffers, as many as there is room for.
    fn read(&mut self, buffers: [(BufferId, &mut [f32]); 2]) -> Result<()>;

    /// Each kind is written at most once between two reads.
    fn write(&mut self, kind: Filled, buffer: BufferId, values: &[f32]) -> Result<()>;

    fn clear(&mut self, buffer: BufferId, floats: usize) -> Result<()>;
}

#[derive(Debug, Clone, Copy)]
pub struct Policy {
    /// Whether short steps use the slots too. If not, no result depends on what they hold.
    pub keeps: bool,
    /// The choices of one expert in a step from which it is sent, if that is not to be measured.
    pub send_from: Option<usize>,
    /// How many of the first layers the GPU keeps in RAM in its own layout too, ready to be fetched.
    pub pinned_layers: usize,
}

/// What sending one of a layer's experts takes.
#[derive(Clone, Copy)]
struct SendCost {
    /// The choices that the CPU computes in that time.
    choices: f64,
    /// The least time between two that are sent only to be kept.
    interval: Duration,
}

/// What has become of the choices.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    hits: u64,
    misses: u64,
    sent: u64,
}

pub struct ExpertCache {
    pub layout: CacheLayout,
    pub policy: Policy,
    /// Loaded with [`CacheLayout::host_program`].
    host: Box<dyn Backend>,
    pools: Vec<Slots>,
    /// For each layer.
    costs: Vec<SendCost>,
    batches: u64,
    /// When the transfers that only fill the cache have had their share of time.
    busy_until: Instant,
    /// Of the steps that send nothing for themselves, and of those that do.
    tallies: [Tally; 2],
    x: Vec<f32>,
    route: Vec<f32>,
    sums: Vec<f32>,
}

impl ExpertCache {
    pub fn new(layout: CacheLayout, policy: Policy, host: Box<dyn Backend>) -> Self {
        let cost = SendCost { choices: policy.send_from.unwrap_or(0) as f64, interval: Duration::ZERO };
        Self {
            pools: layout.pools.iter().map(|pool| Slots::new(pool.slots)).collect(),
            costs: vec![cost; layout.layers.len()],
            layout,
            policy,
            host,
            batches: 0,
            busy_until: Instant::now(),
            tallies: Default::default(),
            x: Vec::new(),
            route: Vec::new(),
            sums: Vec::new(),
        }
    }

    /// Times the bus and the CPU, for the layers that are pinned and for those that are not.
    pub fn measure(&mut self, bus: &mut dyn Bus, max_rows: usize) -> Result<()> {
        if self.policy.send_from.is_some() {
            return Ok(());
        }
        let pinned = self.policy.pinned_layers.min(self.costs.len());
        for layers in [0..pinned, pinned..self.costs.len()].into_iter().filter(|layers| !layers.is_empty()) {
            let layer = layers.start;
            let choice = self.time_choice(layer, TIMED_ROWS.min(max_rows))?;
            let (on_host, whole) = self.time_transfer(bus, layer)?;
            let cost =
                SendCost { choices: whole.div_duration_f64(choice), interval: whole.max(on_host * HOST_TIME_PARTS) };
            let op = &self.layout.layers[layer].op;
            tracing::info!(
                "sending one of {} layers' experts takes {:.2} ms, which pays in steps of {:.0} tokens or more",
                layers.len(),
                whole.as_secs_f64() * 1e3,
                (cost.choices * op.count() as f64 / op.top_k() as f64).ceil()
            );
            self.costs[layers].fill(cost);
        }
        Ok(())
    }

    /// What the CPU takes for one more row of an expert.
    fn time_choice(&mut self, layer: usize, rows: usize) -> Result<Duration> {
        let op = &self.layout.layers[layer].op;
        let top_k = op.top_k();
        let x = vec![1.0; rows * op.x.width];
        let route: Vec<f32> = (0..rows * 2 * top_k).map(|index| (index % top_k) as f32).collect();
        let mut best = Duration::MAX;
        for _ in 0..3 {
            let start = Instant::now();
            self.host.run_experts(layer, &x, &route, &mut self.sums)?;
            best = best.min(start.elapsed());
        }
        Ok((best / (rows * top_k) as u32).max(Duration::from_nanos(1)))
    }

    /// How long one expert holds the host up, and how long it takes to arrive. The slots still count as empty.
    fn time_transfer(&mut self, bus: &mut dyn Bus, layer: usize) -> Result<(Duration, Duration)> {
        let CachedLayer { op, pool, .. } = &self.layout.layers[layer];
        let count = TIMED_EXPERTS.min(op.count()).min(self.layout.pools[*pool].slots);
        let transfers: Vec<_> = (0..count).map(|expert| Transfer { layer, expert, slot: expert + 1 }).collect();
        let mut on_host = Duration::MAX;
        let mut whole = Duration::MAX;
        for _ in 0..3 {
            let start = Instant::now();
            bus.send(&self.layout, &transfers)?;
            self.batches += 1;
            on_host = on_host.min(start.elapsed());
            bus.finish()?;
            whole = whole.min(start.elapsed());
        }
        Ok((on_host / count as u32, whole / count as u32))
    }

    /// Runs a step up to its last cached layer's misses, and gives the index of the op that is to run next.
    pub fn run(&mut self, gpu: &mut dyn StepInParts, step: &Step) -> Result<usize> {
        let mut next = 0;
        self.send_ahead(gpu.bus(), step, 0)?;
        for layer in 0..self.layout.layers.len() {
            let CachedLayer { route_at, misses_at, .. } = self.layout.layers[layer];
            if self.rows(step, layer) > 0 {
                gpu.run(next..route_at)?;
                self.run_layer(gpu, step, layer)?;
                next = misses_at + 1;
            }
        }
        Ok(next)
    }

    fn rows(&self, step: &Step, layer: usize) -> usize {
        let program = &self.layout.program;
        step.count(program.rows(&program.ops[self.layout.layers[layer].route_at]))
    }

    /// Whether so many rows choose nearly all of a layer's experts, and often enough to pay for sending them.
    fn is_long(&self, layer: usize, rows: usize) -> bool {
        let op = &self.layout.layers[layer].op;
        (rows * op.top_k()) as f64 >= self.costs[layer].choices.max(CHOICES_FOR_ALL) * op.count() as f64
    }

    /// Where nothing is kept, a step that checks a draft must round as its single rows do.
    fn may_send(&self, step: &Step) -> bool {
        self.policy.keeps || step.tokens.len() > FEW_ROWS
    }

    fn send_ahead(&mut self, bus: &mut dyn Bus, step: &Step, layer: usize) -> Result<()> {
        if layer == self.layout.layers.len() || !self.may_send(step) || !self.is_long(layer, self.rows(step, layer)) {
            return Ok(());
        }
        let CachedLayer { op, pool, .. } = &self.layout.layers[layer];
        let slots = &mut self.pools[*pool];
        let all = (0..op.count()).map(|expert| (layer, expert));
        let lacking: Vec<_> = all.filter(|&expert| slots.hold(expert, false).is_none()).collect();
        self.send(bus, &lacking, false)
    }

    /// Sends as many of one layer's experts as can have a slot.
    fn send(&mut self, bus: &mut dyn Bus, experts: &[ExpertId], is_used: bool) -> Result<()> {
        let Some(&(layer, _)) = experts.first() else { return Ok(()) };
        let slots = &mut self.pools[self.layout.layers[layer].pool];
        let claimed = slots.claim(experts, self.batches + 1, is_used);
        let transfer = |(&(layer, expert), slot): (&ExpertId, usize)| Transfer { layer, expert, slot };
        let transfers: Vec<_> = experts.iter().zip(claimed).map(transfer).collect();
        if transfers.is_empty() {
            return Ok(());
        }
        self.batches += 1;
        self.tallies[usize::from(!is_used)].sent += transfers.len() as u64;
        bus.send(&self.layout, &transfers).inspect_err(|_| slots.forget())
    }

    /// Waits for a layer's route, and with `wants_x` for its input too.
    fn read(&mut self, gpu: &mut dyn StepInParts, layer: usize, rows: usize, wants_x: bool) -> Result<()> {
        let op = &self.layout.layers[layer].op;
        let stride = |view: View| self.layout.program.buffer(view.buffer).width;
        self.x.resize(if wants_x { rows * stride(op.x) } else { 0 }, 0.0);
        self.route.resize(rows * stride(op.route), 0.0);
        gpu.read([(op.route.buffer, &mut self.route), (op.x.buffer, &mut self.x)])?;
        keep_columns(&mut self.x, stride(op.x), op.x);
        keep_columns(&mut self.route, stride(op.route), op.route);
        for slots in &mut self.pools {
            slots.next_turn();
        }
        Ok(())
    }

    /// For each of a layer's experts, how many rows of the route that was read choose it.
    fn count_choices(&mut self, layer: usize) -> Vec<usize> {
        let op = &self.layout.layers[layer].op;
        let mut counts = vec![0; op.count()];
        for row in self.route.chunks_exact_mut(op.route.width) {
            for choice in &mut row[..op.top_k()] {
                // A router that has met a NaN may name anything.
                let expert = (*choice as usize).min(op.count() - 1);
                *choice = expert as f32;
                counts[expert] += 1;
            }
        }
        counts
    }

    fn run_layer(&mut self, gpu: &mut dyn StepInParts, step: &Step, layer: usize) -> Result<()> {
        let CachedLayer { ref op, pool, route_at, misses_at } = self.layout.layers[layer];
        let top_k = op.top_k();
        let rows = self.rows(step, layer);
        let floats = rows * op.down.weight.rows;
        let is_long = self.may_send(step) && self.is_long(layer, step.tokens.len());
        let has_no_misses = is_long && self.layout.pools[pool].slots >= op.count();
        self.read(gpu, layer, rows, !has_no_misses)?;

        let counts = self.count_choices(layer);
        let chosen: Vec<ExpertId> =
            (0..counts.len()).filter(|&expert| counts[expert] > 0).map(|expert| (layer, expert)).collect();
        let pays = (rows * top_k) as f64 >= self.costs[layer].choices.max(2.0) * chosen.len() as f64;
        let sends = is_long || (pays && self.may_send(step));
        if sends {
            let slots = &mut self.pools[pool];
            let mut lacking: Vec<_> =
                chosen.iter().copied().filter(|&expert| slots.hold(expert, false).is_none()).collect();
            lacking.sort_by_key(|&(_, expert)| std::cmp::Reverse(counts[expert]));
            self.send(gpu.bus(), &lacking, false)?;
        }
        let mut slot_of = vec![0; counts.len()];
        let mut batch = 0;
        for &expert in chosen.iter().filter(|_| sends || self.policy.keeps) {
            let Some((slot, filled_by)) = self.pools[pool].hold(expert, !sends) else { continue };
            slot_of[expert.1] = slot;
            batch = batch.max(filled_by);
        }

        let in_slots = divide(&mut self.route, top_k, &slot_of);
        let [route, misses] = [route_at, misses_at].map(|op| self.layout.program.ops[op].out);
        gpu.bus().follow(batch)?;
        gpu.write(Filled::Route, route, &in_slots)?;
        gpu.run(route_at + 1..misses_at)?;

        let mut missed = chosen;
        missed.retain(|&(_, expert)| slot_of[expert] == 0);
        let miss_count: usize = missed.iter().map(|&(_, expert)| counts[expert]).sum();
        let tally = &mut self.tallies[usize::from(sends)];
        tally.misses += miss_count as u64;
        tally.hits += (rows * top_k - miss_count) as u64;
        if missed.is_empty() {
            gpu.clear(misses, floats)?;
        } else {
            self.host.run_experts(layer, &self.x, &self.route, &mut self.sums)?;
            gpu.write(Filled::Misses, misses, &self.sums)?;
        }
        if self.policy.keeps && !sends {
            missed.sort_by_key(|&(_, expert)| std::cmp::Reverse(counts[expert]));
            missed.truncate(self.admit(layer, missed.len().min(top_k)));
            self.send(gpu.bus(), &missed, true)?;
        }
        self.send_ahead(gpu.bus(), step, layer + 1)
    }

    /// How many of so many experts can be sent to be kept, without the transfers falling behind the steps.
    fn admit(&mut self, layer: usize, wanted: usize) -> usize {
        let interval = self.costs[layer].interval;
        let now = Instant::now();
        self.busy_until = self.busy_until.max(now);
        let mut count = 0;
        while count < wanted && self.busy_until <= now + interval * wanted as u32 {
            self.busy_until += interval;
            count += 1;
        }
        count
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        for (Tally { hits, misses, sent }, steps) in self.tallies.into_iter().zip(["short", "long"]) {
            if hits + misses > 0 {
                tracing::info!(
                    "expert cache: in {steps} steps, {hits} choices on the GPU, {misses} on the CPU, {sent} experts sent"
                );
            }
        }
    }
}

/// Leaves a view's columns of rows that are `stride` long.
fn keep_columns(values: &mut Vec<f32>, stride: usize, view: View) {
    let rows = values.len() / stride;
    if view.width < stride {
        for row in 0..rows {
            let start = row * stride + view.offset;
            values.copy_within(start..start + view.width, row * view.width);
        }
    }
    values.truncate(rows * view.width);
}

/// Gives the GPU's route, and leaves the host's, in which a choice that has a slot is negative.
fn divide(route: &mut [f32], top_k: usize, slot_of: &[usize]) -> Vec<f32> {
    let mut in_slots = vec![0.0; route.len()];
    for (row, own) in route.chunks_exact_mut(2 * top_k).zip(in_slots.chunks_exact_mut(2 * top_k)) {
        for choice in 0..top_k {
            let slot = slot_of[row[choice] as usize];
            if slot > 0 {
                own[choice] = slot as f32;
                own[top_k + choice] = row[top_k + choice];
                row[choice] = -1.0;
            }
        }
    }
    in_slots
}
