//! RoPE frequency tables. Every kind of scaling ends up in the table, so kernels know none of them.

use std::f64::consts::TAU;

use super::net::Net;
use crate::error::{Context, Result, bail, ensure};
use crate::program::{AXES, Pairing, Rope, Temperature};

/// Set, after the architecture's prefix, where the context that is served is no longer than LongRoPE's original.
pub const SHORT_FACTORS: &str = "rope.scaling.short_factors";

pub fn none() -> Rope {
    Rope { frequencies: Default::default(), axes: None, magnitude: 1.0, pairing: Pairing::Halves }
}

fn frequencies(base: f32, dims: usize) -> Vec<f64> {
    (0..dims / 2).map(|pair| f64::from(base).powf(-2.0 * pair as f64 / dims as f64)).collect()
}

fn finish(frequencies: Vec<f64>, magnitude: f32, pairing: Pairing) -> Rope {
    Rope {
        frequencies: frequencies.into_iter().map(|frequency| frequency as f32).collect(),
        axes: None,
        magnitude,
        pairing,
    }
}

pub fn rotated_dims(net: &Net, key: &str, head_dim: usize) -> Result<usize> {
    let dims = net.opt_size(key)?.unwrap_or(head_dim);
    ensure!(
        dims <= head_dim && dims % 2 == 0,
        "{key} is {dims}: it must be even and at most the head size, {head_dim}"
    );
    Ok(dims)
}

/// The table of window layers that have their own base, or else this one, and no scaling.
pub fn local(net: &Net, head_dim: usize, usual_base: f32) -> Result<Rope> {
    let base = net.factor("rope.freq_base_swa")?.unwrap_or(usual_base);
    Ok(unscaled(base, rotated_dims(net, "rope.dimension_count_swa", head_dim)?, Pairing::Halves))
}

pub fn unscaled(base: f32, dims: usize, pairing: Pairing) -> Rope {
    finish(frequencies(base, dims), 1.0, pairing)
}

pub fn base(net: &Net) -> Result<f32> {
    Ok(net.factor("rope.freq_base")?.unwrap_or(10_000.0))
}

/// The table that the file's base, divisors and scaling describe.
pub fn scaled(net: &Net, head_dim: usize, pairing: Pairing) -> Result<Rope> {
    over(net, rotated_dims(net, "rope.dimension_count", head_dim)?, pairing)
}

/// As [`scaled`], for so many rotated elements.
pub fn over(net: &Net, dims: usize, pairing: Pairing) -> Result<Rope> {
    from_base(net, base(net)?, dims, pairing)
}

/// As [`over`], with another base than the file's.
pub fn from_base(net: &Net, base: f32, dims: usize, pairing: Pairing) -> Result<Rope> {
    let mut table = frequencies(base, dims);
    let divisors = divisors(net, table.len())?;
    for (frequency, &divisor) in table.iter_mut().zip(&divisors) {
        *frequency /= f64::from(divisor);
    }
    let factor = f64::from(net.factor("rope.scaling.factor")?.or(net.factor("rope.scale_linear")?).unwrap_or(1.0));
    let mut magnitude = net.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    match net.opt::<String>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
        "none" => {}
        "longrope" => ensure!(!divisors.is_empty(), "the file has LongRoPE without its factors: convert it again"),
        "linear" => table.iter_mut().for_each(|frequency| *frequency /= factor),
        "yarn" => {
            let (low, high) = yarn_ramp(net, base, dims)?;
            for (pair, frequency) in table.iter_mut().enumerate() {
                let slowed = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                *frequency *= 1.0 - slowed + slowed / factor;
            }
            let own = yarn_gain(net, net.factor("rope.scaling.mscale")?.unwrap_or(1.0))?;
            let of_all = yarn_gain(net, net.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0))?;
            magnitude *= net.factor("rope.scaling.yarn_attn_factor")?.unwrap_or(own / of_all);
        }
        other => bail!("unknown RoPE scaling {other:?}: the known kinds are none, linear, yarn and longrope"),
    }
    Ok(finish(table, magnitude, pairing))
}

/// What each pair's frequency is divided by: Llama 3's or LongRoPE's factors, or none.
fn divisors(net: &Net, pairs: usize) -> Result<Vec<f32>> {
    let [short, long] = ["short", "long"].map(|kind| net.shared_tensor(&format!("rope_factors_{kind}.weight")));
    ensure!(short.is_some() == long.is_some(), "the file has only one of rope_factors_short and rope_factors_long");
    let stretched = if net.opt(SHORT_FACTORS)?.unwrap_or(false) { short } else { long };
    let Some(tensor) = stretched.or_else(|| net.shared_tensor("rope_freqs.weight")) else { return Ok(Vec::new()) };
    let values = tensor.floats();
    ensure!(values.len() >= pairs, "tensor {} has {} values for {pairs} pairs", tensor.name, values.len());
    Ok(values)
}

/// How much YaRN raises magnitudes, where the file has it.
pub fn yarn_gain(net: &Net, multiplier: f32) -> Result<f32> {
    let is_yarn = net.opt::<String>("rope.scaling.type")?.is_some_and(|kind| kind == "yarn");
    let factor = net.factor("rope.scaling.factor")?.filter(|_| is_yarn).unwrap_or(1.0);
    Ok(1.0 + 0.1 * multiplier * f64::from(factor.max(1.0)).ln() as f32)
}

pub fn temperature(net: &Net) -> Result<Option<Temperature>> {
    let Some(slope) = net.factor("attention.temperature_scale")? else { return Ok(None) };
    let period =
        net.opt_size("attention.temperature_length")?.or(net.opt_size("rope.scaling.original_context_length")?);
    let period = period.context(|| "the file has an attention temperature without a length: convert it again")?;
    Ok(Some(Temperature { slope, period: period as u32 }))
}

/// How the pairs are shared among the axes of an image's positions.
#[derive(Clone, Copy)]
pub enum Sections {
    Consecutive,
    Interleaved,
}

/// Gives each pair its axis. Text has the same position on all, so without images there is nothing to do.
pub fn with_axes(net: &Net, rope: Rope, sections: Sections) -> Result<Rope> {
    if !net.takes_images {
        return Ok(rope);
    }
    let sizes: Vec<usize> = net.req::<Vec<u32>>("rope.dimension_sections")?.iter().map(|&size| size as usize).collect();
    ensure!(sizes.len() >= AXES, "rope.dimension_sections needs {AXES} values: convert the model again");
    let axis = |pair: usize| match sections {
        Sections::Consecutive => usize::from(pair >= sizes[0]) + usize::from(pair >= sizes[0] + sizes[1]),
        Sections::Interleaved if pair / AXES < sizes[pair % AXES] => pair % AXES,
        Sections::Interleaved => 0,
    };
    Ok(Rope { axes: Some((0..rope.frequencies.len()).map(|pair| axis(pair) as f32).collect()), ..rope })
}

/// The pairs between which YaRN goes from the trained frequencies to the slowed ones.
fn yarn_ramp(net: &Net, base: f32, dims: usize) -> Result<(f64, f64)> {
    let trained = net.opt_size("rope.scaling.original_context_length")?.unwrap_or(net.size("context_length")?);
    let pair_making = |turns: f32| dims as f64 * (trained as f64 / (f64::from(turns) * TAU)).log(base.into()) / 2.0;
    let mut low = pair_making(net.factor("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0));
    let mut high = pair_making(net.factor("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0));
    // gpt-oss is trained without truncation, and its early files do not say so.
    if net.opt("rope.scaling.yarn_truncate")?.unwrap_or(net.architecture != "gpt-oss") {
        low = low.floor();
        high = high.ceil();
    }
    Ok((low.max(0.0), high.min(dims as f64 - 1.0)))
}
