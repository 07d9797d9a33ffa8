//! The self-test: each distinct op of a program, on random data, against the reference.

mod resize;
mod rowwise;
#[cfg(test)]
mod tests;

use super::cases::{self, Case};
use super::excerpt::{Excerpt, excerpts, fused_excerpts};
use crate::backend::Device;
use crate::error::Result;
use crate::program::{CacheType, Group, OpKind, Program};
use rowwise::RowwiseCase;

/// Which sizes the ops have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// Few rows of each matrix, for a device whose kernels are the same at any size, and for simulators.
    Small,
    /// The model's own, with a whole step of prefill: a GPU's launches depend on them.
    Full,
}

pub struct SelfTestCase {
    pub name: String,
    /// Two cases with the same shape test the same thing.
    pub shape: String,
    kind: Kind,
}

enum Kind {
    Rowwise(RowwiseCase),
    /// Its rows look at each other, or at a cache.
    Sequential(Case),
}

impl SelfTestCase {
    /// The device's worst error as a share of what is allowed, or why it fails.
    pub fn run(&self, device: &dyn Device) -> Result<f32> {
        match &self.kind {
            Kind::Rowwise(case) => case.run(device),
            Kind::Sequential(case) => case.run(device, 1),
        }
    }

    pub fn tolerance(&self) -> f32 {
        match &self.kind {
            Kind::Rowwise(case) => case.tolerance,
            Kind::Sequential(case) => case.tolerance,
        }
    }
}

/// What `device` must pass before it runs `program`.
pub fn cases(device: &dyn Device, program: &Program, cache_type: CacheType, size: Size) -> Vec<SelfTestCase> {
    // A device that cannot tell its memory is taken to have 2 GiB.
    let room = (device.free_memory().unwrap_or(2 << 30) / 4) as usize;
    let mut cases = Vec::new();
    let mut names = Vec::new();
    let fused = if device.is_host() { Vec::new() } else { fused_excerpts(program) };
    for mut excerpt in excerpts(program).into_iter().chain(fused) {
        use OpKind::*;
        let mut name = excerpt.name();
        names.push(name.clone());
        let namesakes = names.iter().filter(|known| **known == name).count();
        if namesakes > 1 {
            name += &format!(" ({namesakes})");
        }
        resize::fit(&mut excerpt, size, room);
        let mut shape = format!("{size:?} {}", excerpt.shape());
        let kind = if excerpt.cache.states.is_empty()
            && matches!(
                excerpt.last(),
                Embed(_) | Norm(_) | Matmul(_) | HeadMatmul(_) | Route(_) | Experts(_) | Elementwise(_) | Streams(_)
            ) {
            Kind::Rowwise(RowwiseCase::of(excerpt, size))
        } else {
            let cache_type = if excerpt.cache.layers.is_empty() { CacheType::F16 } else { cache_type };
            shape += &format!(" {cache_type:?}");
            Kind::Sequential(sequential(excerpt, cache_type, size))
        };
        cases.push(SelfTestCase { name, shape, kind });
    }
    let mut add = |name: String, case| {
        cases.push(SelfTestCase { shape: format!("{size:?} {name}"), name, kind: Kind::Rowwise(case) });
    };
    if device.is_host() {
        // The CPU then reads the table's rows back from the product's layout.
        let tables =
            program.ops.iter().filter_map(|op| if let OpKind::Embed(op) = &op.kind { Some(&op.table) } else { None });
        for table in tables.filter(|table| program.multiplied().any(|weight| weight.name == table.name)) {
            add(format!("tied embed {} {}", table.dtype, table.cols), RowwiseCase::tied(table.dtype, table.cols));
        }
    } else {
        let width = resize::vocabulary(program.output_width(), size);
        for top_k in [1, 40] {
            add(format!("top {top_k} of {width}"), RowwiseCase::shortlist(width, top_k));
        }
    }
    cases
}

/// Three sequences, of which the last is so deep that its attention is split and its window has moved on. They run in
/// prefill, in decode and as drafts. Every second span is bidirectional.
fn sequential(mut excerpt: Excerpt, cache_type: CacheType, size: Size) -> Case {
    let mut depth: usize = if size == Size::Full { 1100 } else { 300 };
    // So that a block ends, however long it is.
    if let OpKind::Compress(op) = excerpt.last() {
        depth = depth.next_multiple_of(op.block) - 6;
    }
    if let Some(Group::Window(window)) = excerpt.cache.groups.last_mut() {
        *window = (depth - 70).min(*window);
    }
    // So that there is a choice to make.
    if let OpKind::SelectBlocks(op) = &mut excerpt.ops[0].kind {
        op.count = op.count.min(12);
    }
    let has_cache = !excerpt.cache.groups.is_empty() || !excerpt.cache.states.is_empty();
    let has_state = !excerpt.cache.states.is_empty();
    // More than a scan's chunk, or than a tile of queries.
    let prompt = if has_state { 35 } else { 67 };
    let steps: &[&[usize]] = &[&[9, prompt, 3], &[0, 1, 1], &[0, 2, 9], &[0, 1, 2], &[0, 0, 1]];
    // A device that is refused cannot be used at all, and some of so many values lie far out in the tail.
    let tolerance = if cache_type == CacheType::F16 { 4.0 * cases::HALF } else { 2.0 * cases::INT8 };
    let mut case = Case::new(excerpt.name(), tolerance, steps, move |r| excerpt.copy_into(r));
    case.depths = if has_cache { vec![0, 0, depth] } else { Vec::new() };
    case.cache_type = cache_type;
    case.bidirectional = !has_state;
    case
}
