//! ModernBERT: pre-norm blocks without biases, RoPE, and a global layer before each two with windows.

use super::blocks::attention::{self, Attention};
use super::blocks::net::{HIDDEN, Join, Net};
use crate::error::{Result, ensure};
use crate::program::*;

pub fn build(net: &mut Net) -> Result<()> {
    ensure!(net.opt_size("decision.block_count")?.is_none(), "a ModernBERT with a decision head is not supported");
    let activation = net.activation("hidden_activation")?.unwrap_or(Activation::GeluErf);
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.layer_norm("token_embd_norm", x)?;
    let x = net.stack(x, |net, layer, x| {
        let attention = Attention::within(net, attention::window_after_global(net, layer, 3)?, 10_000.0)?;
        // The embedding's norm serves the first layer.
        let normalised = if layer == 0 && !net.has("attn_norm") { x } else { net.layer_norm("attn_norm", x)? };
        let x = attention.apply_after(net, normalised, None, Join::to(x))?;

        let normalised = net.layer_norm("ffn_norm", x)?;
        let size = net.size("feed_forward_length")?;
        let both = net.linear("ffn_up", net.width, Some(2 * size))?;
        let [gate, up] = net.project(normalised, None, vec![both]).split([size; 2]);
        let factors = net.activate(gate, activation);
        let hidden = net.multiply(up, factors);
        net.join("ffn_down", hidden, Join::to(x))
    })?;
    let x = net.layer_norm("output_norm", x)?;
    net.ops.expose(HIDDEN, x);
    Ok(())
}
