//! EAGLE-3: one Llama layer that attends on the next token's embedding beside a fusion of three of the target's layers.

use super::{Kind, STATE, TAPPED, Target, Traits};
use crate::error::Result;
use crate::models::blocks::attention::Attention;
use crate::models::blocks::feed_forward;
use crate::models::blocks::net::{Join, Net};
use crate::program::{Elementwise, Glu, Matmul, Pairing};

pub struct Eagle3;

impl Kind for Eagle3 {
    fn build(&self, net: &mut Net, target: &Target) -> Result<Traits> {
        target.check_width(net.size("target_hidden_size")?)?;
        let tap = target.layer_inputs(net)?;
        let embedded = target.embed(net, "token_embd", 1.0)?;

        // A row has one of these two inputs, and zeros for the other.
        let x = net.ops.input(TAPPED, tap.views.len() * target.width()?);
        let residual = Some(net.ops.input(STATE, net.width));
        let is_normalised = net.opt("norm_before_fc")?.unwrap_or(false);
        let norm = is_normalised.then(|| net.rms("enc.output_norm", x.width)).transpose()?;
        let parts = vec![net.linear("fc", x.width, Some(net.width))?];
        let fused = net.matmul(Matmul { x, norm, parts, glu: None, scale: 1.0, residual });

        let x = net.in_layer(0, |net| {
            let left = net.norm("attn_norm", embedded, None, 1.0)?;
            let right = net.norm("attn_norm_2", fused, None, 1.0)?;
            let both = net.ops.elementwise(Elementwise::Concat { left, right });
            let residual = if net.opt("norm_before_residual")?.unwrap_or(false) { right } else { fused };
            let x = Attention::new(net, Pairing::Adjacent)?.apply_after(net, both, None, Join::to(residual))?;
            feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
        })?;
        net.ops.expose(STATE, x);
        let output = target.output(net, "output")?;
        let tokens = target.reduced_vocabulary(net, output.weight.rows)?;
        net.project(x, Some(net.rms("output_norm", net.width)?), vec![output]);
        Ok(Traits { tokens, ..Traits::chain("draft-eagle3", net, vec![tap])? })
    }
}
