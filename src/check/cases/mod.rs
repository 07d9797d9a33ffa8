//! The checks: one small program each, at awkward sizes and at the sizes of real models.

mod attention;
mod products;
mod recurrences;
mod rows;
mod sparse;
mod steps;
mod streams;

pub use self::products::plain;
pub use self::steps::Passing;
use super::random::Random;
use crate::backend::Device;
use crate::error::Result;
use crate::program::*;
use crate::quant::DType;

/// Kernels that compute in f32.
pub(super) const EXACT: f32 = 1e-4;
/// Kernels that may round their operands to f16.
pub(super) const HALF: f32 = 5e-3;
/// Kernels that may round their operands to int8: a rounding error is 0.4% of a typical value, and this is ten of them.
pub(super) const INT8: f32 = 4e-2;

const CLAMPED: Glu = Glu::Clamped { alpha: 1.702, limit: 1.25 };
const LIMITED: Glu = Glu::Limited { gate_limit: 1.5, up_limit: 0.75 };

/// Decode of one and of several sequences, prefill, and drafts of more rows than the decode kernels take.
const ROWS: &[&[usize]] = &[&[1], &[1, 2], &[1, 1, 1, 5], &[14, 23], &[4, 7]];
/// Three sequences that cross pages and scan chunks, in prefill, decode and both at once.
const RAGGED: &[&[usize]] = &[&[1], &[70, 3], &[1, 1, 1], &[2, 0, 31], &[1, 37, 1], &[0, 1], &[1, 1, 1]];
const SHORT: &[&[usize]] = &[&[35], &[1, 2], &[1, 1]];
/// Long enough that decode attention is split.
const LONG: &[&[usize]] = &[&[300], &[290, 5], &[1, 1], &[3], &[1]];

pub struct Case {
    pub name: String,
    pub tolerance: f32,
    /// For each step, the rows of each sequence.
    pub(super) steps: Vec<Vec<usize>>,
    /// For each sequence, the cells of random data that it starts with. Without any, the pools start as NaN.
    pub(super) depths: Vec<usize>,
    pub(super) cache_type: CacheType,
    pub(super) first_position: u32,
    /// Whether every second span is bidirectional.
    pub(super) bidirectional: bool,
    /// What the outputs want, in turn. Without any, all their logits.
    pub(super) wants: Vec<Want>,
    /// How the outputs draw, in turn, if they do.
    pub(super) samplings: Vec<Sampling>,
    pub(super) subject: Subject,
}

/// Adds an op's inputs to a program, and gives back the op.
type Build = Box<dyn Fn(&mut Random) -> OpKind + Send + Sync>;

pub(super) enum Subject {
    Op(Build),
    /// Loads its own programs and runs its own steps.
    Script(fn(&dyn Device, u64, Passing) -> Result<Vec<f32>>),
}

impl Case {
    pub(super) fn new(
        name: impl Into<String>,
        tolerance: f32,
        steps: &[&[usize]],
        build: impl Fn(&mut Random) -> OpKind + Send + Sync + 'static,
    ) -> Self {
        let steps = steps.iter().map(|step| step.to_vec()).collect();
        Self { steps, ..Self::of(name, tolerance, Subject::Op(Box::new(build))) }
    }

    /// The op's program and the type of its cache, unless the case is a script.
    #[cfg(test)]
    pub fn program(&self) -> Option<(Program, CacheType)> {
        let Subject::Op(build) = &self.subject else { return None };
        Some((program(build, 1), self.cache_type))
    }

    fn of(name: impl Into<String>, tolerance: f32, subject: Subject) -> Self {
        Self {
            name: name.into(),
            tolerance,
            steps: Vec::new(),
            depths: Vec::new(),
            cache_type: CacheType::F16,
            first_position: 0,
            bidirectional: false,
            wants: Vec::new(),
            samplings: Vec::new(),
            subject,
        }
    }
}

pub(super) fn program(build: &Build, seed: u64) -> Program {
    let mut random = Random::new(seed);
    let last = build(&mut random);
    random.ops.push(last);
    random.ops.finish()
}

pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    for &dtype in DType::ALL {
        cases.extend([rows::embed(dtype), products::matmul(dtype), products::experts(dtype, 5, 2)]);
    }
    let families = [
        products::fused_matmuls,
        products::head_matmuls,
        rows::lookups,
        rows::norms,
        rows::elementwise,
        attention::all,
        recurrences::convolutions,
        recurrences::scans,
        products::routes,
        products::blocks_of_experts,
        products::prefills,
        steps::all,
        streams::streams,
        streams::ngrams,
        sparse::all,
    ];
    cases.extend(families.into_iter().flat_map(|family| family()));
    cases.push(products::experts(DType::Q4_0, 512, 10));
    cases.push(Case { steps: vec![vec![150]], ..products::experts(DType::Q8_0, 3, 2) });
    cases.extend([DType::F32, DType::Q8_0].map(products::plain_experts));
    cases
}

pub(super) fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F32 => EXACT,
        DType::F16 | DType::BF16 => HALF,
        _ => INT8,
    }
}

/// An odd number of the type's blocks.
fn awkward(dtype: DType) -> usize {
    match dtype.block_len() {
        1 => 203,
        256 => 768,
        block => 9 * block,
    }
}
