//! Sizes the context, the pools and the tiers.

use std::path::PathBuf;

use super::device::footprint;
use crate::backend::{Device, Limits};
use crate::cache::{self, Owners, PoolConfig};
use crate::error::{Result, ensure};
use crate::models::Model;
use crate::program::{CacheType, Group, PAGE_CELLS};
use crate::sched::{self, min_pages};

pub const MAX_SLOTS: usize = Owners::MAX_SLOTS;
const MAX_CONTEXT: usize = 1 << 24;
const MIB: u64 = 1 << 20;
/// The RAM tier's default size, where the machine has four times as much free.
const DEFAULT_RAM: u64 = 8192 * MIB;
/// Device memory for checkpoints beyond the running sequences' own, in each window or recurrent pool.
const SPARE_BYTES: u64 = 256 * MIB;
/// The checkpoints that each slot may keep in RAM when there is no RAM tier.
const CHECKPOINTS_PER_SLOT: u64 = 32;
/// A context that is fitted to memory is not halved below this.
const LEAST_FITTED_CONTEXT: usize = 4096;

#[derive(Debug, Clone)]
pub struct Options {
    /// The cells that all sequences share. By default the model's own length, or as much of it as fits.
    pub context: Option<usize>,
    pub slots: usize,
    /// Whether one sequence may take the whole context, and not only a slot's share.
    pub unified: bool,
    pub step_rows: usize,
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
}

impl Default for Options {
    fn default() -> Self {
        Self {
            context: None,
            slots: 4,
            unified: true,
            step_rows: 512,
            cache_type: CacheType::F16,
            ram_bytes: None,
            disk: None,
            disk_bytes: 16_384 * MIB,
            swa_full: false,
            slot_files: false,
            similarity: 0.1,
        }
    }
}

pub struct Budget {
    pub limits: Limits,
    pub cache: cache::Config,
    pub sched: sched::Config,
}

pub fn plan(model: &Model, device: &dyn Device, options: &Options) -> Result<Budget> {
    let Options { slots, swa_full, .. } = *options;
    ensure!((1..=MAX_SLOTS).contains(&slots), "-np is {slots}: it must be from 1 to {MAX_SLOTS}");
    let limits = match options.context {
        Some(context) => limits(model, options, context)?,
        None => fit(model, device, options)?,
    };
    if limits.max_cells > model.trained_context {
        tracing::warn!("the context is longer than the {} tokens that the model knows", model.trained_context);
    }

    let spec = &model.program.cache;
    let pool = |(index, &group): (usize, &Group)| PoolConfig {
        group,
        pages: limits.pages[index],
        page_bytes: spec.page_bytes(index, options.cache_type) as u64,
    };
    let pools: Vec<_> = spec.groups.iter().enumerate().map(pool).collect();
    let default_ram = crate::backend::cpu::host::free_memory().map_or(DEFAULT_RAM, |free| DEFAULT_RAM.min(free / 4));
    let checkpoint: u64 = pools.iter().map(|pool| checkpoint_pages(pool.group) as u64 * pool.page_bytes).sum();
    let ram_bytes = match options.ram_bytes {
        Some(0) => default_ram.min(slots as u64 * CHECKPOINTS_PER_SLOT * checkpoint),
        given => given.unwrap_or(default_ram),
    };
    let disk_bytes = if options.disk.is_some() { options.disk_bytes } else { 0 };
    let sched = sched::Config {
        slots,
        step_rows: limits.max_rows,
        transfer_bytes: super::tiers::TRANSFER_BYTES,
        slots_only: options.ram_bytes == Some(0) && disk_bytes == 0,
        similarity: options.similarity,
    };
    Ok(Budget { limits, cache: cache::Config { pools, ram_bytes, disk_bytes, swa_full }, sched })
}

fn checkpoint_pages(group: Group) -> usize {
    match group {
        Group::Full => 0,
        Group::Window(window) => window.div_ceil(PAGE_CELLS) + 1,
        Group::Recurrent => 1,
    }
}

/// The longest context, halving from the model's own, that leaves a share of the free memory alone.
fn fit(model: &Model, device: &dyn Device, options: &Options) -> Result<Limits> {
    // On the host the RAM tier and other programs need room too.
    let tenths = if device.info().id == "cpu" { 7 } else { 9 };
    let room = device.free_memory().map_or(u64::MAX, |free| free / 10 * tenths);
    let mut context = model.trained_context.min(MAX_CONTEXT);
    loop {
        let limits = limits(model, options, context)?;
        if footprint(&model.program, &limits) <= room || context / 2 < LEAST_FITTED_CONTEXT {
            if context < model.trained_context {
                tracing::info!(
                    "the context is cut from {} to {context} tokens to fit in memory",
                    model.trained_context
                );
            }
            return Ok(limits);
        }
        context /= 2;
    }
}

fn limits(model: &Model, options: &Options, context: usize) -> Result<Limits> {
    let (slots, spec) = (options.slots, &model.program.cache);
    ensure!(context <= MAX_CONTEXT, "-c is {context}: the limit is {MAX_CONTEXT}");
    let max_cells = if options.unified { context } else { context / slots };
    ensure!(max_cells >= 2, "-c {context} leaves a sequence {max_cells} tokens: raise -c or lower -np");
    let max_rows = options.step_rows.min(context).max(slots);
    // Each sequence may have a last page that is partly filled, and a copy of it.
    let whole = context.div_ceil(PAGE_CELLS) + 2 * slots;
    let pages = |(index, &group): (usize, &Group)| {
        let least = min_pages(group, slots, max_rows, max_cells);
        let spare = (SPARE_BYTES / spec.page_bytes(index, options.cache_type) as u64) as usize;
        match group {
            Group::Full => whole,
            Group::Window(_) if options.swa_full => whole.max(least),
            Group::Window(_) => (least + spare).min(whole.max(least)),
            Group::Recurrent => least + spare.min(8 * slots),
        }
    };
    let pages = spec.groups.iter().enumerate().map(pages).collect();
    let cache_type = options.cache_type;
    Ok(Limits { max_rows, max_spans: slots, max_outputs: slots, max_cells, pages, cache_type, poison: false })
}
