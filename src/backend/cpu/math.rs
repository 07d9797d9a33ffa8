//! Activation functions and norms on vectors.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

use super::simd::Simd;
use crate::program::{Activation, Glu, Rms};

/// Added to a small float, leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Within 5 parts in 10⁷. Exactly zero from -88 down, and finite above 88.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let biased = s.fma(x, s.splat(LOG2_E), s.splat(ROUNDER + 127.0));
    let n = biased - s.splat(ROUNDER + 127.0);
    // ln 2 in two parts, the first short enough for an exact product.
    let r = s.fma(n, s.splat(2.121_944_4e-4), s.fma(n, s.splat(-355.0 / 512.0), x));
    let series = polynomial(s, r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    series * s.with_bits(s.to_bits(biased) << 23)
}

/// The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<S: Simd>(s: S, x: S::F, coefficients: [f32; 7]) -> S::F {
    let mut sum = s.splat(coefficients[0]);
    each!(i in [1 2 3 4 5 6] => sum = s.fma(sum, x, s.splat(coefficients[i])));
    sum
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// `y * sigmoid(x)`
#[inline(always)]
pub fn gated<S: Simd>(s: S, y: S::F, x: S::F) -> S::F {
    y / (s.splat(1.0) + exp(s, s.splat(0.0) - x))
}

#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::F) -> S::F {
    gated(s, x, x)
}

/// `ln(1 + exp(x))`, by the series of `ln(1 + e) = 2 atanh(e / (2 + e))`.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::F) -> S::F {
    let e = exp(s, s.with_bits(s.to_bits(x) | s.int(1 << 31)));
    let z = e / (s.splat(2.0) + e);
    let series = polynomial(s, z * z, [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    s.fma(z, series, s.max(s.splat(0.0), x))
}

/// `cap * tanh(x / cap)`
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, x: S::F, cap: f32) -> S::F {
    let e = exp(s, x * s.splat(2.0 / cap));
    s.splat(cap) * ((e - s.splat(1.0)) / (e + s.splat(1.0)))
}

#[inline(always)]
pub fn clamp<S: Simd>(s: S, x: S::F, low: f32, high: f32) -> S::F {
    s.max(s.splat(low), s.min(s.splat(high), x))
}

#[inline(always)]
pub fn glu<S: Simd>(s: S, kind: Glu, gate: S::F, up: S::F) -> S::F {
    let (y, x) = match kind {
        Glu::Silu => (gate * up, gate),
        Glu::Gelu => {
            // (1 + tanh(z)) / 2 is sigmoid(2z).
            let cubic = gate * s.fma(gate * gate, s.splat(0.044715), s.splat(1.0));
            (gate * up, cubic * s.splat(2.0 * FRAC_2_PI.sqrt()))
        }
        Glu::Clamped { alpha, limit } => {
            let gate = s.min(s.splat(limit), gate);
            (gate * (clamp(s, up, -limit, limit) + s.splat(1.0)), gate * s.splat(alpha))
        }
        Glu::Limited { gate_limit, up_limit } => {
            let gate = s.min(s.splat(gate_limit), gate);
            (gate * clamp(s, up, -up_limit, up_limit), gate)
        }
    };
    gated(s, y, x)
}

/// With Abramowitz and Stegun's formula 7.1.26 for the error function, which is within 1.5 parts in 10⁷.
#[inline(always)]
fn gelu_erf<S: Simd>(s: S, x: S::F) -> S::F {
    let size = s.max(x, s.splat(0.0) - x);
    let z = size * s.splat(FRAC_1_SQRT_2);
    let t = s.splat(1.0) / s.fma(z, s.splat(0.327_591_1), s.splat(1.0));
    let series = polynomial(s, t, [0.0, 1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let tail = series * exp(s, s.splat(0.0) - z * z);
    s.fma(size * s.splat(-0.5), tail, s.max(s.splat(0.0), x))
}

/// In place.
#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Identity => {}
        Activation::Silu => update!(s, values, |_, x| silu(s, x)),
        Activation::Gelu => update!(s, values, |_, x| glu(s, Glu::Gelu, x, s.splat(1.0))),
        Activation::GeluErf => update!(s, values, |_, x| gelu_erf(s, x)),
        Activation::ReluSquared => update!(s, values, |_, x| s.max(s.splat(0.0), x) * x),
        Activation::Tanh => update!(s, values, |_, x| soft_cap(s, x, 1.0)),
        Activation::Sigmoid => update!(s, values, |_, x| gated(s, s.splat(1.0), x)),
        Activation::Softplus => update!(s, values, |_, x| softplus(s, x)),
    }
}

/// Takes the mean off, in place.
#[inline(always)]
pub fn centre<S: Simd>(s: S, x: &mut [f32]) {
    let mean = s.splat(total!(s, x.len(), |i, sum| sum + s.load_some(&x[i..])) / x.len() as f32);
    update!(s, x, |_, x| x - mean);
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, x: &[f32]) -> f32 {
    total!(s, x.len(), |i, sum| {
        let x = s.load_some(&x[i..]);
        s.fma(x, x, sum)
    })
}

/// `x / sqrt(mean(x²) + eps) * weight`, in place.
#[inline(always)]
pub fn normalise<S: Simd>(s: S, x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = (sum_of_squares(s, x) / x.len() as f32 + eps).sqrt().recip();
    update!(s, x, |i, x| x * s.splat(scale) * s.load_some(&weight[i..]));
}

/// Copies `x` to `out`, normalised if there is a norm.
#[inline(always)]
pub fn copy_normalised<S: Simd>(s: S, x: &[f32], norm: Option<&Rms>, out: &mut [f32]) {
    out.copy_from_slice(x);
    if let Some(norm) = norm {
        normalise(s, out, &norm.weight, norm.eps);
    }
}

#[cfg(test)]
mod tests {
    use super::super::simd::Portable;
    use super::*;

    #[test]
    fn series_match_the_standard_library() {
        let s = Portable;
        for x in (-8700..8700).map(|i| i as f32 / 100.0) {
            let exact = f64::from(x).exp();
            for (found, expected) in [(exp(s, s.splat(x)), exact), (softplus(s, s.splat(x)), exact.ln_1p())] {
                let error = (f64::from(s.max_lane(found)) / expected - 1.0).abs();
                assert!(error < 5e-7 || expected < 1e-37, "{x}: {error}");
            }
        }
        assert_eq!(s.max_lane(exp(s, s.splat(f32::NEG_INFINITY))), 0.0);
    }
}
