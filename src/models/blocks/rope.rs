//! RoPE frequency tables. Every kind of scaling ends up in the table, so kernels know none of them.
//!
//! For text, the axes of multi-axis RoPE all carry the same position, which makes it ordinary RoPE.

use std::f64::consts::TAU;

use super::net::Net;
use crate::error::{Result, bail, ensure};
use crate::program::{Pairing, Rope};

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

fn rotated_dims(net: &Net, key: &str, head_dim: usize) -> Result<usize> {
    let dims = net.opt_size(key)?.unwrap_or(head_dim);
    ensure!(
        dims <= head_dim && dims % 2 == 0,
        "{key} is {dims}: it must be even and at most the head size, {head_dim}"
    );
    Ok(dims)
}

/// The table of Gemma's window layers, which have their own base and no scaling.
pub fn local(net: &Net, head_dim: usize) -> Result<Rope> {
    let base = net.factor("rope.freq_base_swa")?.unwrap_or(10_000.0);
    Ok(finish(frequencies(base, rotated_dims(net, "rope.dimension_count_swa", head_dim)?), 1.0, Pairing::Halves))
}

/// The table that the file's base, divisors and scaling describe.
pub fn scaled(net: &Net, head_dim: usize, pairing: Pairing) -> Result<Rope> {
    let dims = rotated_dims(net, "rope.dimension_count", head_dim)?;
    let base = net.factor("rope.freq_base")?.unwrap_or(10_000.0);
    let mut table = frequencies(base, dims);
    if let Some(divisors) = net.shared_vector("rope_freqs.weight", dims / 2)? {
        for (frequency, &divisor) in table.iter_mut().zip(divisors.iter()) {
            *frequency /= f64::from(divisor);
        }
    }
    let factor = f64::from(net.factor("rope.scaling.factor")?.or(net.factor("rope.scale_linear")?).unwrap_or(1.0));
    let mut magnitude = net.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    match net.opt::<String>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
        "none" => {}
        "linear" => table.iter_mut().for_each(|frequency| *frequency /= factor),
        "yarn" => {
            let (low, high) = yarn_ramp(net, base, dims)?;
            for (pair, frequency) in table.iter_mut().enumerate() {
                let slowed = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                *frequency *= 1.0 - slowed + slowed / factor;
            }
            let gain = |multiplier: f32| 1.0 + 0.1 * multiplier * factor.max(1.0).ln() as f32;
            magnitude *= gain(1.0) / gain(net.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
        }
        other => bail!("unknown RoPE scaling {other:?}: the known kinds are none, linear and yarn"),
    }
    Ok(finish(table, magnitude, pairing))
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
