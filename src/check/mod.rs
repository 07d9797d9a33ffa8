//! Runs a device's kernels against the reference on random data: `segno check`, each backend's tests, and the
//! self-test and the tuning that come before a model is loaded.

pub mod cases;
mod checked;
pub mod excerpt;
pub mod full_size;
mod memo;
pub mod model;
pub mod random;
pub mod self_test;
pub mod tuner;

#[cfg(test)]
pub use cases::Case;
pub use cases::all;
pub use checked::{CheckedDevice, self_test_size};

use self::cases::{Passing, Subject};
use crate::Token;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, Limits, Results, Summary};
use crate::error::{Result, ensure};
use crate::program::{Embed, OpKind, PageId, Program, Sampling, Step};

impl cases::Case {
    /// The device's worst error as a share of the tolerance, or why it fails.
    pub fn run(&self, device: &dyn Device, seed: u64) -> Result<f32> {
        match &self.subject {
            Subject::Op(build) => self.run_program(device, &cases::program(build, seed), seed),
            Subject::Script(script) => {
                let expected = script(&Reference::new(), seed, Passing::ThroughHost)?;
                compare(&script(device, seed, Passing::OnDevice)?, &expected, expected.len(), self.tolerance)
            }
        }
    }

    fn run_program(&self, device: &dyn Device, program: &Program, seed: u64) -> Result<f32> {
        let (steps, limits) = self.steps(program, seed);
        let mut reference = self.load(&Reference::of(device), program, &limits)?;
        let mut backend = self.load(device, program, &limits)?;
        let mut worst = 0.0_f32;
        for (index, step) in steps.iter().enumerate() {
            let expected = &*reference.run(step)?;
            let Results { logits, summaries, .. } = backend.compute(step)?;
            let found = logits.to_vec();
            let shape = || format!("step {index}, spans {:?}", self.steps[index]);
            let needed = only_needed(&found, expected, program.output_width(), step);
            let share = compare(&needed, expected, program.output_width(), self.tolerance);
            worst = worst.max(share.map_err(|error| error.during(shape()))?);
            check_summaries(&summaries, expected, step).map_err(|error| error.during(shape()))?;
            if index + 1 == steps.len() && program.cache.states.is_empty() {
                let same =
                    bytemuck::cast_slice::<f32, u32>(backend.run(step)?) == bytemuck::cast_slice::<f32, u32>(&found);
                ensure!(same, "{}: a second run gave other bits", shape());
            }
            // Half way, the two exchange their pages, which shows that both read and write the portable form.
            if index == steps.len() / 2 {
                for group in 0..limits.pages.len() {
                    let ours = read_pool(&mut *backend, program, &limits, group)?;
                    let theirs = read_pool(&mut *reference, program, &limits, group)?;
                    reference.write_pages(group, &pool(&limits, group), &ours)?;
                    write_by_copy(&mut *backend, &limits, group, &theirs)?;
                    let back = read_pool(&mut *backend, program, &limits, group)?;
                    ensure!(back == theirs, "pages of group {group} change when written, copied and read");
                }
            }
        }
        Ok(worst)
    }

    fn steps(&self, program: &Program, seed: u64) -> (Vec<Step>, Limits) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = self.steps.iter().map(Vec::len).max().unwrap_or(1);
        let lengths = || self.steps.iter().chain([&self.depths]);
        let cells = (0..count).map(|sequence| lengths().filter_map(|rows| rows.get(sequence)).sum()).max();
        let mut sequences = Sequences::new(&program.cache, count, cells.unwrap_or(1), seed);
        for (sequence, &depth) in self.depths.iter().enumerate() {
            sequences.rewind(sequence, depth);
        }
        let mut steps = Vec::new();
        for lengths in &self.steps {
            let mut step = Step::default();
            for (sequence, &rows) in lengths.iter().enumerate().filter(|(_, rows)| **rows > 0) {
                let tokens: Vec<_> = (0..rows).map(|_| Token(rng.u32(..random::TOKENS as u32))).collect();
                sequences.extend(&mut step, sequence, &tokens, rows);
            }
            for position in &mut step.positions {
                let along = position[0] + self.first_position;
                *position = [along, along / 3 + 5, along % 7];
            }
            for span in step.spans.iter_mut().step_by(2) {
                span.bidirectional = self.bidirectional;
            }
            if program.ops.iter().any(|op| matches!(op.kind, OpKind::Embed(Embed { media: Some(_), .. }))) {
                step.tokens[0] = Token::media(seed as u32);
            }
            step.make_up_inputs(program, || rng.f32() - 0.5);
            if step.outputs.len() > 8 {
                step.outputs.retain(|row| row % 11 != 5);
            }
            step.wants = self.wants.iter().copied().cycle().take(step.outputs.len()).collect();
            for sampling in self.samplings.iter().cycle().take(step.outputs.len()) {
                step.samplings.push(Sampling { uniform: rng.f32(), ..*sampling });
            }
            steps.push(step);
        }
        let rows = steps.iter().map(|step| step.tokens.len()).max().unwrap_or(1);
        let mut limits = Limits { poison: true, ..sequences.limits(rows, rows, self.cache_type) };
        for pages in limits.pages.iter_mut() {
            *pages += 1;
        }
        (steps, limits)
    }

    /// Loads a program with NaN in every page, or random data if a sequence starts at a depth.
    fn load(&self, device: &dyn Device, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let mut backend = device.load(program, limits)?;
        if !self.depths.is_empty() {
            // A prime number of them, so that a page that is taken for another seldom holds the same.
            random::fill_pools(&mut *backend, program, limits, 17)?;
            return Ok(backend);
        }
        for group in 0..limits.pages.len() {
            let pages = pool(limits, group);
            let poison = vec![0xFF; pages.len() * program.cache.page_bytes(group, limits.cache_type)];
            backend.write_pages(group, &pages, &poison)?;
        }
        Ok(backend)
    }
}

/// A group's pages, but for the spare one at the end.
fn pool(limits: &Limits, group: usize) -> Vec<PageId> {
    (0..limits.pages[group] as u32 - 1).map(PageId).collect()
}

fn read_pool(backend: &mut dyn Backend, program: &Program, limits: &Limits, group: usize) -> Result<Vec<u8>> {
    let pages = pool(limits, group);
    let mut bytes = vec![0; pages.len() * program.cache.page_bytes(group, limits.cache_type)];
    backend.read_pages(group, &pages, &mut bytes)?;
    Ok(bytes)
}

fn write_by_copy(backend: &mut dyn Backend, limits: &Limits, group: usize, bytes: &[u8]) -> Result<()> {
    let pages = pool(limits, group);
    let spare = PageId(pages.len() as u32);
    for (&page, bytes) in pages.iter().zip(bytes.chunks(bytes.len() / pages.len())) {
        backend.write_pages(group, &[spare], bytes)?;
        backend.copy_page(group, spare, page)?;
    }
    Ok(())
}

/// Restores the values outside each output's shortlist that the device has left out, as it may.
fn only_needed(found: &[f32], expected: &[f32], width: usize, step: &Step) -> Vec<f32> {
    let mut found = found.to_vec();
    for (output, (found, expected)) in found.chunks_mut(width).zip(expected.chunks(width)).enumerate() {
        let Some(top_k) = step.want(output).shortlist() else { continue };
        let mut order: Vec<usize> = (0..found.len()).collect();
        order.sort_by(|&a, &b| expected[b].total_cmp(&expected[a]));
        for &column in order.iter().skip(top_k) {
            if found[column] == f32::NEG_INFINITY {
                found[column] = expected[column];
            }
        }
    }
    found
}

/// Holds summaries to their definition, in f64. Only cases whose logits are exact want any.
fn check_summaries(found: &[Summary], logits: &[f32], step: &Step) -> Result<()> {
    if !step.wants_summaries() {
        return Ok(());
    }
    ensure!(found.len() == step.outputs.len(), "{} summaries of {} outputs", found.len(), step.outputs.len());
    for (output, (found, row)) in found.iter().zip(logits.chunks(logits.len() / found.len())).enumerate() {
        if let Some(sampling) = step.samplings.get(output) {
            let drawn = sampling.token(row).0;
            ensure!(found.best == drawn, "output {output}: token {} where {drawn} is expected", found.best);
            continue;
        }
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        let best = row.iter().position(|&logit| logit == largest);
        let sum: f64 = row.iter().map(|&logit| f64::from(logit - largest).exp()).sum();
        let log_total = largest + sum.ln() as f32;
        let is_near = |found: f32, expected: f32| (found - expected).abs() <= 1e-4 * (1.0 + expected.abs());
        let scored = step.want(output).scored();
        let is_right = best == Some(found.best as usize)
            && is_near(found.log_total, log_total)
            && scored.is_none_or(|token| is_near(found.score, row[token.0 as usize] - log_total));
        ensure!(is_right, "output {output}: {found:?} where token {best:?} and a total of {log_total} are expected");
    }
    Ok(())
}

/// Each value may be off by `tolerance * (|expected| + the root mean square of all of them)`.
fn compare(found: &[f32], expected: &[f32], width: usize, tolerance: f32) -> Result<f32> {
    ensure!(found.len() == expected.len(), "{} values where {} are expected", found.len(), expected.len());
    let typical = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
    let mut worst = 0.0_f32;
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let share = (found - expected).abs() / (tolerance * (typical + expected.abs())).max(f32::MIN_POSITIVE);
        ensure!(
            share <= 1.0,
            "output {}, column {}: {found} where {expected} is expected",
            index / width,
            index % width
        );
        worst = worst.max(share);
    }
    Ok(worst)
}

/// The root mean square of the errors over that of the expected values.
fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let errors: f64 = found.iter().zip(expected).map(|(&found, &expected)| f64::from(found - expected).powi(2)).sum();
    let values: f64 = expected.iter().map(|&expected| f64::from(expected).powi(2)).sum();
    if errors == 0.0 { 0.0 } else { (errors / values).sqrt() as f32 }
}

/// How far two runs of many layers are apart: the median of their rows' relative errors, since rounding may send any
/// one row to another expert. It is infinite if any value is not finite.
fn row_difference(found: &[f32], expected: &[f32], width: usize) -> f32 {
    let rows = found.chunks(width).zip(expected.chunks(width));
    let mut errors: Vec<f32> = rows.map(|(found, expected)| relative_error(found, expected)).collect();
    if found.len() != expected.len() || errors.is_empty() || !errors.iter().all(|error| error.is_finite()) {
        return f32::INFINITY;
    }
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Group;
    use crate::testing::faulty::Faulty;

    #[test]
    fn reference_passes_every_case() {
        crate::testing::assert_kernels_match(&Reference::new());
    }

    fn fails(prefix: &str, fault: fn(&mut Program)) -> bool {
        let device = Faulty::new(fault);
        all().iter().filter(|case| case.name.starts_with(prefix)).any(|case| case.run(&device, 1).is_err())
    }

    #[test]
    fn window_one_cell_short_fails() {
        assert!(fails("attend", |program| {
            if let Group::Window(size) = &mut program.cache.groups[0] {
                *size = (*size - 1).max(1);
            }
        }));
    }

    #[test]
    fn product_a_tenth_too_large_fails() {
        assert!(fails("matmul Q4_0", |program| {
            for op in &mut program.ops {
                if let OpKind::Matmul(matmul) = &mut op.kind {
                    matmul.scale *= 1.1;
                }
            }
        }));
    }

    #[test]
    fn nan_fails() {
        assert!(compare(&[1.0, f32::NAN], &[1.0, 2.0], 2, 0.1).is_err());
    }
}
