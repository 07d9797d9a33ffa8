//! Cases in which each row's result depends on its token alone.
//!
//! The device gets whole steps, drawn from a few tokens. The reference computes each of those tokens once, and of a
//! product only the columns that differ, so the size of a step or of a matrix costs it nothing.

use super::{Size, resize};
use crate::Token;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::backend::{Device, Limits};
use crate::check::excerpt::Excerpt;
use crate::check::random::Random;
use crate::check::{cases, check_summaries, compare, only_needed, relative_error};
use crate::error::{Result, ensure};
use crate::program::{AXES, CacheType, Elementwise, Embed, MOST_TOP_K, OpKind, Program, Sampling, Step, Want};
use crate::quant::DType;

const TOKENS: usize = 5;

/// Adds an op's inputs to a program, and gives back the op.
type Build = Box<dyn Fn(&mut Random) -> OpKind>;

pub struct RowwiseCase {
    build: Build,
    /// What the reference runs instead, and which of its columns each of the device's must equal.
    shortcut: Option<(Build, Vec<usize>)>,
    /// A step's error may be half of this, as a root mean square. One value's may be three times it.
    pub tolerance: f32,
    size: Size,
    top_k: usize,
}

fn builder(excerpt: Excerpt) -> Build {
    Box::new(move |r| excerpt.copy_into(r))
}

fn program(build: &Build) -> Program {
    let mut random = Random::new(1);
    random.tokens = TOKENS;
    let op = build(&mut random);
    random.ops.push(op);
    random.ops.finish()
}

/// A step with an output for each token, and limits that hold it.
fn step(program: &Program, tokens: &[Token]) -> (Step, Limits) {
    let mut sequences = Sequences::new(&program.cache, 1, tokens.len(), 0);
    let mut step = Step::default();
    sequences.extend(&mut step, 0, tokens, tokens.len());
    // A table of positions then gives a token the same row wherever it stands.
    step.positions = tokens.iter().map(|token| [token.0; AXES]).collect();
    (step, Limits { poison: true, ..sequences.limits(tokens.len(), tokens.len(), CacheType::F16) })
}

impl RowwiseCase {
    pub fn of(excerpt: Excerpt, size: Size) -> Self {
        let op = excerpt.last();
        let weights = excerpt.ops.iter().flat_map(|op| op.kind.weights());
        let rounding = weights.map(|weight| cases::tolerance(weight.dtype)).fold(cases::EXACT, f32::max);
        let tolerance = match op {
            OpKind::Embed(_) => cases::HALF,
            // Two rounded products meet in a GLU, and experts round its result again.
            OpKind::Matmul(op) if op.glu.is_some() => 2.0 * rounding,
            OpKind::Experts(_) => 2.0 * rounding,
            _ => rounding,
        };
        let shortcut = resize::first_periods(&excerpt).map(|(narrow, columns)| (builder(narrow), columns));
        Self { build: builder(excerpt), shortcut, tolerance, size, top_k: 0 }
    }

    /// A table that a product also reads.
    pub fn tied(dtype: DType, cols: usize) -> Self {
        let build = move |r: &mut Random| {
            let part = r.linear(dtype, 1, TOKENS, cols, false);
            let scale = (cols as f32).sqrt();
            let left = r.ops.push(OpKind::Embed(Embed::new(part.weight.clone(), scale)));
            let x = r.input(cols);
            let right = r.ops.push(OpKind::Matmul(cases::plain(x, vec![part])));
            OpKind::Elementwise(Elementwise::Concat { left, right })
        };
        let tolerance = cases::tolerance(dtype);
        Self { build: Box::new(build), shortcut: None, tolerance, size: Size::Small, top_k: 0 }
    }

    pub fn shortlist(width: usize, top_k: usize) -> Self {
        let build = move |r: &mut Random| OpKind::GatherRows(r.input(width));
        Self { build: Box::new(build), shortcut: None, tolerance: 1e-6, size: Size::Small, top_k }
    }

    /// The rows of each step: decode of one and of a few, and prefill that ends in a part-filled tile.
    fn rows(&self, width: usize) -> Vec<usize> {
        match self.size {
            _ if self.top_k > 0 => vec![1, 3],
            Size::Small => vec![1, 3, 9, ((1 << 20) / width).clamp(9, 67)],
            Size::Full => vec![1, 3, 9, ((12 << 20) / width).clamp(9, 509)],
        }
    }

    /// A row for each token.
    fn expected(&self, device: &dyn Device, whole: &Program) -> Result<Vec<Vec<f32>>> {
        let program = self.shortcut.as_ref().map_or_else(|| whole.clone(), |(build, _)| program(build));
        let tokens: Vec<_> = (0..TOKENS as u32).map(Token).collect();
        let (step, limits) = step(&program, &tokens);
        let mut reference = Reference::of(device).load(&program, &limits)?;
        let widen = |row: &[f32]| match &self.shortcut {
            Some((_, columns)) => columns.iter().map(|&column| row[column]).collect(),
            None => row.to_vec(),
        };
        Ok(reference.run(&step)?.chunks(program.output_width()).map(widen).collect())
    }

    pub fn run(&self, device: &dyn Device) -> Result<f32> {
        let program = program(&self.build);
        let width = program.output_width();
        let by_token = self.expected(device, &program)?;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut steps = Vec::new();
        for rows in self.rows(width) {
            let tokens: Vec<_> = (0..rows).map(|_| Token(rng.u32(..TOKENS as u32))).collect();
            steps.push(step(&program, &tokens));
        }
        let mut backend = device.load(&program, &steps[steps.len() - 1].1)?;
        let mut worst = 0.0_f32;
        for (mut step, _) in steps {
            if self.top_k > 0 {
                step.want_of_all(Want::Shortlist(self.top_k));
                let top_k = self.top_k.min(MOST_TOP_K) as u32;
                step.samplings.resize_with(step.outputs.len(), || Sampling {
                    top_k,
                    uniform: rng.f32(),
                    ..Sampling::GREEDY
                });
            }
            let expected: Vec<&[f32]> = step.tokens.iter().map(|token| &by_token[token.0 as usize][..]).collect();
            let expected = expected.concat();
            let results = backend.compute(&step)?;
            let found = only_needed(results.logits, &expected, width, &step);
            let share = self.judge(&found, &expected, width);
            worst = worst.max(share.map_err(|error| error.during(format_args!("{} rows", step.tokens.len())))?);
            check_summaries(&results.summaries, &expected, &step)?;
        }
        Ok(worst)
    }

    fn judge(&self, found: &[f32], expected: &[f32], width: usize) -> Result<f32> {
        let worst_value = compare(found, expected, width, 3.0 * self.tolerance)?;
        // The mean of a few errors is no steadier than one of them.
        if found.len() < 32 {
            return Ok(worst_value);
        }
        let error = relative_error(found, expected);
        ensure!(error <= self.tolerance / 2.0, "the results are off by {:.3}% on average", 100.0 * error);
        Ok(worst_value.max(2.0 * error / self.tolerance))
    }
}
