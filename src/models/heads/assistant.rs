//! Gemma 4's assistant: a few narrow layers with queries alone, which attend to the target's last window layer and its
//! last global one. It keeps a copy of those two, so that it runs however the target is spread over devices.

use super::{Drafting, Kind, STATE, TAPPED, TOKEN_AXIS, Target, Traits, own_matrix, store};
use crate::error::{Context, Result, ensure};
use crate::models::blocks::attention::{self, Attention};
use crate::models::blocks::feed_forward::FeedForward;
use crate::models::blocks::net::{Join, Net};
use crate::program::*;

pub struct Assistant;

/// One of the target's attention layers.
struct Shared<'a> {
    window: Option<usize>,
    shape: KvLayer,
    rope: &'a Rope,
    keys: &'a Store,
}

fn last_layer<'a>(target: &'a Target, is_local: bool) -> Result<Shared<'a>> {
    let cache = &target.0.program.cache;
    let found = target.0.program.ops.iter().rev().find_map(|op| {
        let OpKind::RopeStore(RopeStore { layer, rope, store: Some(keys), .. }) = &op.kind else { return None };
        let shape = cache.layers[*layer];
        let window = if let Group::Window(window) = cache.groups[shape.group] { Some(window) } else { None };
        (window.is_some() == is_local).then_some(Shared { window, shape, rope, keys })
    });
    found.context(|| "the model does not have both window and global layers")
}

impl Kind for Assistant {
    fn build(&self, net: &mut Net, target: &Target) -> Result<Traits> {
        let own = &target.0.architecture;
        ensure!(own == "gemma4", "it is for a gemma4 model, and this one is {own}");
        let target_width = net.size("embedding_length_out")?;
        target.check_width(target_width)?;

        // A layer's index in the cache is 1 if it has a window.
        let shared = [last_layer(target, false)?, last_layer(target, true)?];
        let views: Vec<_> = shared.iter().flat_map(|shared| [shared.keys.k, shared.keys.v]).collect();
        let tapped = net.ops.input(TAPPED, views.iter().map(|view| view.width).sum());
        let halves = tapped.split([0, 1, 2, 3].map(|index| views[index].width));
        for (shared, halves) in shared.iter().zip(halves.chunks(2)) {
            let layer = net.ops.add_layer(shared.window, shared.shape);
            store(net, layer, shared.rope.clone(), Store { k: halves[0], v: halves[1], ..shared.keys.clone() });
        }
        let stores_end = net.ops.ops().len();

        let embedding = target.embedding()?.0;
        let left = net.ops.push(OpKind::Embed(Embed::new(embedding.table.clone(), embedding.scale)));
        let right = net.ops.input(STATE, target_width);
        let both = net.ops.elementwise(Elementwise::Concat { left, right });
        let mut x = net.join("nextn.pre_projection", both, Join::NONE)?;
        for index in 0..net.size("block_count")? {
            x = net.in_layer(index, |net| layer(net, index, x))?;
        }
        let x = net.norm("output_norm", x, None, 1.0)?;
        let state = net.project(x, None, vec![net.linear("nextn.post_projection", net.width, Some(target_width))?]);
        net.ops.expose(STATE, state);
        net.project(x, None, vec![own_matrix(net, "token_embd", Some(target.0.vocabulary))?]);
        // They let a runtime compute only the likelier logits.
        net.ignore(&["masked_embd_centroids.weight", "masked_embd_ordering"]);

        let taps = vec![target.last_state()?, Tap { name: TAPPED, views, norm: None }];
        Ok(Traits {
            name: "draft-mtp",
            taps,
            drafting: Drafting::InPlace,
            longest: usize::MAX,
            tokens: None,
            stores_end,
        })
    }
}

fn layer(net: &mut Net, index: usize, x: View) -> Result<View> {
    let window = attention::window(net, index, 6)?;
    let shared_layer = Some(usize::from(window.is_some()));
    let mut attention = Attention { scale: 1.0, shared_layer, ..Attention::within(net, window, 10_000.0)? };
    attention.rope.axes = Some(vec![TOKEN_AXIS as f32; attention.rope.frequencies.len()].into());
    let y = attention.apply(net, x, Join::NONE)?;
    let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
    let y = FeedForward::gated(Glu::Gelu).dense(net, "", x, Some(net.rms("ffn_norm", net.width)?), Join::NONE)?;
    let scale = net.vector("layer_output_scale.weight", 1)?[0];
    net.norm("post_ffw_norm", y, Some(x), scale)
}
