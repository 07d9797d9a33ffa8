//! DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and routed experts beside shared ones.

use super::blocks::feed_forward::FeedForward;
use super::blocks::latent::LatentAttention;
use super::blocks::net::{Join, Net};
use super::blocks::rope;
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn layer(net: &mut Net, _: usize, x: View) -> Result<View> {
    let mut attention = LatentAttention::new(net)?;
    attention.rope = rope::over(net, net.size("rope.dimension_count")?, Pairing::Adjacent)?;
    // Here YaRN's gain is on whole queries and keys, not on their rotated part, and the file has a tenth of its multiplier.
    if let Some(tenth) = net.factor("rope.scaling.yarn_log_multiplier")? {
        attention.rope.magnitude = net.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
        attention.scale *= rope::yarn_gain(net, 10.0 * tenth)?.powi(2);
    }
    let x = attention.apply(net, x, Join::to(x))?;
    FeedForward { normalised: false, ..FeedForward::gated(Glu::Silu) }.apply(net, "ffn_norm", x, Join::to(x))
}
