//! Step 3.5: window layers with more heads than the global ones, a gate on each head, and sigmoid-routed experts whose
//! SwiGLU is limited in the last layers.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::{FeedForward, Unit};
use super::blocks::net::{Join, Net};
use super::blocks::rope;
use crate::error::Result;
use crate::program::{Activation, Glu, Pairing, View};

pub fn layer(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let window = attention::window_after_global(net, layer, 4)?;
    let mut attention = Attention::within(net, window, 10_000.0)?;
    if window.is_none() {
        // Files do not store that the global layers rotate only half as much.
        attention.rope = rope::over(net, attention.rope.frequencies.len(), Pairing::Halves)?;
    }
    attention.projected_gate = net.has("attn_gate").then_some(Activation::Sigmoid);
    let x = attention.apply(net, x, Join::to(x))?;

    let shared = FeedForward::with_sigmoids(limited(net, "swiglu_clamp_shexp")?);
    FeedForward { expert_unit: limited(net, "swiglu_clamp_exp")?, ..shared }.apply(net, "ffn_norm", x, Join::to(x))
}

/// The limit is on `silu(gate)`. Where that is positive it rises, so this is a limit on the gate that reaches it.
fn limited(net: &Net, key: &str) -> Result<Unit> {
    let Some(limit) = net.per_layer::<f32>(key)?.filter(|&limit| limit > 0.0) else {
        return Ok(Unit::Gated(Glu::Silu));
    };
    // Solves g = limit * (1 + exp(-g)). The right side's slope is between -0.4 and 0.
    let gate_limit = (0..40).fold(limit, |gate, _| limit * (1.0 + (-gate).exp()));
    Ok(Unit::Gated(Glu::Limited { gate_limit, up_limit: limit }))
}
