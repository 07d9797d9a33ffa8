//! Multi-token prediction as DeepSeek V3, GLM and Qwen3.5 have it: one more layer of the model's own kind, on a
//! projection of the next token's embedding beside the last hidden state.

use super::{Kind, STATE, Target, Traits};
use crate::error::{Context, Result, ensure};
use crate::models::blocks::net::{Join, Net};
use crate::models::plain_layer;
use crate::program::Elementwise;

pub struct Mtp;

impl Kind for Mtp {
    fn build(&self, net: &mut Net, target: &Target) -> Result<Traits> {
        let architecture = net.architecture;
        let own = &target.0.architecture;
        ensure!(architecture == own, "it is for a {architecture} model, and this one is {own}");
        target.check_width(net.width)?;
        let layer =
            plain_layer(architecture).context(|| format!("the MTP layers of {architecture} are not supported"))?;
        // Of several heads, the first serves for every guess.
        let index = net.layers;
        net.in_layer(index, |net| {
            let embedded = target.embed(net, "nextn.embed_tokens", 1.0)?;
            let state = net.ops.input(STATE, net.width);
            let left = net.norm("nextn.enorm", embedded, None, 1.0)?;
            let right = net.norm("nextn.hnorm", state, None, 1.0)?;
            let both = net.ops.elementwise(Elementwise::Concat { left, right });
            let x = net.join("nextn.eh_proj", both, Join::NONE)?;
            let x = layer(net, index, x)?;
            let x = net.norm("nextn.shared_head_norm", x, None, 1.0)?;
            net.ops.expose(STATE, x);
            let output = target.output(net, "nextn.shared_head_head")?;
            net.project(x, None, vec![output]);
            Traits::chain("draft-mtp", net, vec![target.last_state()?])
        })
    }
}
