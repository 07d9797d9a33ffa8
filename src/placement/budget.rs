//! Sizes the context, the pools and the tiers.

use std::path::PathBuf;

use super::layers::{Demand, Devices};
use super::memory::Beside;
use crate::backend::{Limits, cpu::host};
use crate::cache::{self, CHECKPOINT_INTERVAL, Owners, PoolConfig};
use crate::error::{Result, ensure};
use crate::models::Model;
use crate::program::{CacheType, Group, PAGE_CELLS};
use crate::sched::{self, min_pages};

pub const MAX_SLOTS: usize = Owners::MAX_SLOTS;
const MAX_CONTEXT: usize = 1 << 24;
/// The most inputs in one step of an encoder.
const ENCODER_SPANS: usize = 64;
/// A step has room for so many rows of drafts, however short they are.
const SHORT_DRAFT_ROWS: usize = 32;
const MIB: u64 = 1 << 20;
/// The RAM tier's default size, where the machine has four times as much free beside the weights.
const DEFAULT_RAM: u64 = 8192 * MIB;
/// Device memory for checkpoints beyond the running sequences' own, in each window or recurrent pool.
const SPARE_BYTES: u64 = 256 * MIB;
/// The checkpoints that each slot may keep in RAM when there is no RAM tier.
const CHECKPOINTS_PER_SLOT: u64 = 32;
/// A recurrent state is worth keeping if it saves a token for each so many of its bytes.
const STATE_BYTES_PER_TOKEN: u64 = 16 << 10;
/// The least tokens between the states of a new prompt's earlier messages, which nobody has yet been seen to return to.
const RECURRENT_SPACING: usize = CHECKPOINT_INTERVAL / 2;
/// Experts leave for the host rather than have the context halved below this, which a coding agent needs.
const CONTEXT_BEFORE_EXPERTS: usize = 32_768;

#[derive(Debug, Clone)]
pub struct Options {
    /// The cells that all sequences share. By default the model's own length, or as much of it as fits.
    pub context: Option<usize>,
    /// A context that is fitted to memory is not cut below this.
    pub least_context: usize,
    pub slots: usize,
    /// Whether one sequence may take the whole context, and not only a slot's share.
    pub unified: bool,
    pub step_rows: usize,
    /// What the step grows to where experts are sent to a GPU for it, if it may.
    pub long_step_rows: Option<usize>,
    pub cache_type: CacheType,
    /// Zero keeps nothing beyond what the slots hold.
    pub ram_bytes: Option<u64>,
    pub disk: Option<PathBuf>,
    pub disk_bytes: u64,
    pub swa_full: bool,
    /// Whether slots may be saved and restored.
    pub slot_files: bool,
    /// The share of a prompt that a slot must hold to be chosen for it.
    pub similarity: f32,
    /// The engines that divide `ram_bytes` and `disk_bytes` among them.
    pub replicas: usize,
    pub draft_cache_type: CacheType,
    /// As in [`Limits`].
    pub deterministic: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            context: None,
            least_context: 4096,
            slots: 4,
            unified: true,
            step_rows: 512,
            long_step_rows: None,
            cache_type: CacheType::F16,
            ram_bytes: None,
            disk: None,
            disk_bytes: 16_384 * MIB,
            swa_full: false,
            slot_files: false,
            similarity: 0.1,
            replicas: 1,
            draft_cache_type: CacheType::F16,
            deterministic: false,
        }
    }
}

pub struct Budget {
    pub limits: Limits,
    pub cache: cache::Config,
    pub sched: sched::Config,
}

impl Budget {
    /// The least tokens between the checkpoints that are taken where a prompt's earlier messages meet. Those of a
    /// window share their pages, and cost nothing more for being close.
    pub fn boundary_spacing(&self) -> usize {
        let is_recurrent = self.cache.pools.iter().any(|pool| pool.group == Group::Recurrent);
        if is_recurrent { self.cache.checkpoint_spacing.max(RECURRENT_SPACING) } else { 0 }
    }
}

/// The models that share a context, and the cells of one image.
pub struct Workload<'a> {
    pub target: &'a Model,
    pub draft: Option<&'a Model>,
    pub image_rows: usize,
    pub longest_draft: usize,
    /// The rows in which a head guesses a whole draft at once, if it does.
    pub block_rows: usize,
    /// What else is yet to be loaded on the main device, or is to stay free there.
    pub other_bytes: u64,
}

/// The target's budget and the draft model's.
pub fn plan(work: &Workload, devices: &Devices, options: &Options) -> Result<(Budget, Option<Budget>)> {
    let slots = options.slots;
    let trained = work.target.trained_context;
    check_slots(slots)?;
    let context = options.context.map_or_else(|| fit(work, devices, options), Ok)?;
    let (target, mut draft) = work.fitted_steps(devices, options, context)?;
    if let Some(draft) = &mut draft {
        draft.residency = devices.offload.memory.residency;
    }
    let beside = work.beside(draft.as_ref());
    let host_weights = devices.host_weights(work.demand(&target, &beside));
    if target.max_cells > trained {
        tracing::warn!("the context is longer than the {trained} tokens that the model knows");
    }
    // The tiers are divided so that both models keep about the same tokens.
    let pool_bytes = |model: &Model, limits: &Limits| limits.pool_bytes(&model.program.cache) as f64;
    let draft = work.draft.zip(draft);
    let draft_bytes = draft.as_ref().map_or(0.0, |(model, limits)| pool_bytes(model, limits));
    let share = draft_bytes / (draft_bytes + pool_bytes(work.target, &target)).max(1.0);
    let free = host::free_memory().map(|free| free.saturating_sub(host_weights));
    let host_pools = if devices.main().is_host() { (draft_bytes + pool_bytes(work.target, &target)) as u64 } else { 0 };
    let default_ram =
        free.map_or(DEFAULT_RAM, |free| DEFAULT_RAM.min(free / 4).min(free.saturating_sub(host_pools) / 2));
    let draft =
        draft.map(|(model, limits)| budget(model, limits, options, default_ram, share, work.block_rows * slots));
    Ok((budget(work.target, target, options, default_ram, 1.0 - share, work.draft_rows(slots)), draft))
}

/// The default size of a RAM tier that several models share, before any is loaded.
pub fn shared_ram_bytes() -> u64 {
    host::free_memory().map_or(DEFAULT_RAM, |free| DEFAULT_RAM.min(free / 4))
}

/// `share` is the model's part of the RAM and disk tiers.
fn budget(model: &Model, limits: Limits, options: &Options, default_ram: u64, share: f64, draft_rows: usize) -> Budget {
    let Options { slots, swa_full, .. } = *options;
    let part = |bytes: u64| (bytes as f64 * share / options.replicas as f64) as u64;
    let spec = &model.program.cache;
    let pool = |(index, &group): (usize, &Group)| PoolConfig {
        group,
        pages: limits.pages[index],
        page_bytes: spec.page_bytes(index, limits.cache_type) as u64,
    };
    let pools: Vec<_> = spec.groups.iter().enumerate().map(pool).collect();
    let checkpoint: u64 = pools.iter().map(|pool| checkpoint_pages(pool.group) as u64 * pool.page_bytes).sum();
    let ram_bytes = match options.ram_bytes {
        Some(0) => default_ram.min(slots as u64 * CHECKPOINTS_PER_SLOT * checkpoint),
        given => part(given.unwrap_or(default_ram)),
    };
    let disk_bytes = if options.disk.is_some() { part(options.disk_bytes) } else { 0 };
    let sched = sched::Config {
        slots,
        step_rows: limits.max_rows,
        draft_rows: draft_rows.min(limits.max_rows - slots),
        transfer_bytes: crate::storage::tiers::TRANSFER_BYTES,
        slots_only: options.ram_bytes == Some(0) && disk_bytes == 0,
        similarity: options.similarity,
    };
    let state_bytes = pools.iter().find(|pool| pool.group == Group::Recurrent).map_or(0, |pool| pool.page_bytes);
    let checkpoint_spacing = CHECKPOINT_INTERVAL.min((state_bytes / STATE_BYTES_PER_TOKEN) as usize);
    Budget { limits, cache: cache::Config { pools, ram_bytes, disk_bytes, swa_full, checkpoint_spacing }, sched }
}

fn checkpoint_pages(group: Group) -> usize {
    match group {
        Group::Full => 0,
        Group::Window(window) => window.div_ceil(PAGE_CELLS) + 1,
        Group::Recurrent => 1,
    }
}

/// Whether the devices hold a model as the flags place it, with the context that is named
/// or else one that is long enough for an agent.
pub fn has_room(work: &Workload, devices: &Devices, options: &Options) -> Result<bool> {
    check_slots(options.slots)?;
    let context = options.context.unwrap_or(work.target.trained_context.min(CONTEXT_BEFORE_EXPERTS));
    let (target, draft) = work.limits(options, context)?;
    Ok(devices.is_roomy_as_requested(work.demand(&target, &work.beside(draft.as_ref()))))
}

fn check_slots(slots: usize) -> Result<()> {
    ensure!((1..=MAX_SLOTS).contains(&slots), "-np is {slots}: it must be from 1 to {MAX_SLOTS}");
    Ok(())
}

/// The longest context, halving from the model's own, that leaves a share of the free memory alone.
fn fit(work: &Workload, devices: &Devices, options: &Options) -> Result<usize> {
    let trained = work.target.trained_context;
    let mut context = trained.min(MAX_CONTEXT);
    while context > options.least_context.max(2 * options.slots) {
        let shorter = (context / 2).max(options.least_context);
        let (target, draft) = work.limits(options, context)?;
        let beside = work.beside(draft.as_ref());
        if devices.holds(work.demand(&target, &beside), shorter < CONTEXT_BEFORE_EXPERTS) {
            break;
        }
        context = shorter;
    }
    if context < trained {
        tracing::info!("the context is cut from {trained} to {context} tokens to fit in memory");
    }
    Ok(context)
}

impl Workload<'_> {
    /// What goes on the main device before the target, given the draft model's limits.
    pub fn beside(&self, draft: Option<&Limits>) -> Beside {
        let draft = self.draft.zip(draft).map(|(model, limits)| Beside::program(&model.program, limits));
        let Beside { bytes, weights } = draft.unwrap_or_default();
        Beside { bytes: bytes.saturating_add(self.other_bytes), weights }
    }

    pub fn demand<'a>(&'a self, limits: &'a Limits, beside: &'a Beside) -> Demand<'a> {
        Demand { program: &self.target.program, limits, beside }
    }

    /// As [`Self::limits`], with longer steps where they pay.
    fn fitted_steps(&self, devices: &Devices, options: &Options, context: usize) -> Result<(Limits, Option<Limits>)> {
        let short = self.limits(options, context)?;
        let Some(step_rows) = options.long_step_rows else { return Ok(short) };
        let long = self.limits(&Options { step_rows, ..options.clone() }, context)?;
        let besides = [&short, &long].map(|(_, draft)| self.beside(draft.as_ref()));
        let pays = devices.prefers_long_steps(self.demand(&short.0, &besides[0]), self.demand(&long.0, &besides[1]));
        Ok(if pays { long } else { short })
    }

    /// Each output row is as long as the vocabulary, so a step checks only two long drafts' worth.
    fn draft_rows(&self, slots: usize) -> usize {
        (self.longest_draft * slots).min(SHORT_DRAFT_ROWS.max(2 * self.longest_draft))
    }

    fn limits(&self, options: &Options, context: usize) -> Result<(Limits, Option<Limits>)> {
        let slots = options.slots;
        ensure!(context <= MAX_CONTEXT, "-c is {context}: the limit is {MAX_CONTEXT}");
        if self.target.is_encoder {
            return Ok((encoder_limits(options, context.min(self.target.trained_context)), None));
        }
        let max_cells = if options.unified { context } else { context / slots };
        ensure!(max_cells >= 2, "-c {context} leaves a sequence {max_cells} tokens: raise -c or lower -np");
        let max_rows = options.step_rows.min(context).max(slots + self.image_rows);
        let longest = self.longest_draft;
        let max_outputs = max_rows.min(slots + self.draft_rows(slots) + sched::SCORED_ROWS);
        let max_spans = slots;
        let cache_type = options.cache_type;
        let shape = Limits {
            max_rows,
            max_spans,
            max_outputs,
            max_cells,
            pages: vec![],
            cache_type,
            poison: false,
            deterministic: options.deterministic,
            residency: Default::default(),
        };
        let draft = |model: &Model| {
            let shape = Limits {
                max_outputs: max_rows.min(slots * self.block_rows.max(1)),
                cache_type: options.draft_cache_type,
                // No draft changes a bit of a reply.
                deterministic: false,
                ..shape.clone()
            };
            // A draft grows while its sequence keeps the window before it.
            with_pools(
                model,
                shape,
                options,
                context,
                slots * longest.max(self.block_rows).next_multiple_of(PAGE_CELLS),
            )
        };
        let draft = self.draft.map(draft);
        Ok((with_pools(self.target, shape, options, context, 0), draft))
    }
}

/// An encoder's input is computed in one step, however small the steps are asked to be.
fn encoder_limits(options: &Options, context: usize) -> Limits {
    Limits {
        max_rows: options.step_rows.max(context).max(options.slots),
        max_spans: ENCODER_SPANS,
        max_outputs: 1,
        max_cells: context,
        pages: Vec::new(),
        cache_type: CacheType::F16,
        poison: false,
        deterministic: options.deterministic,
        residency: Default::default(),
    }
}

fn with_pools(model: &Model, shape: Limits, options: &Options, context: usize, more_rows: usize) -> Limits {
    let slots = options.slots;
    let spec = &model.program.cache;
    // Each sequence may have a last page that is partly filled, and a copy of it.
    let whole = context.div_ceil(PAGE_CELLS) + 2 * slots;
    let pages = |(index, &group): (usize, &Group)| {
        let least = min_pages(group, slots, shape.max_rows + more_rows, shape.max_cells);
        let spare = (SPARE_BYTES / spec.page_bytes(index, shape.cache_type) as u64) as usize;
        match group {
            Group::Full => whole,
            Group::Window(_) if options.swa_full => whole.max(least),
            Group::Window(_) => (least + spare).min(whole.max(least)),
            Group::Recurrent => least + spare.min(8 * slots),
        }
    };
    Limits { pages: spec.groups.iter().enumerate().map(pages).collect(), ..shape }
}
