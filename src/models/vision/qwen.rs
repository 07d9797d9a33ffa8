//! The eyes of Qwen2.5-VL, whose layers mostly attend within windows, and of Qwen3-VL and Qwen3.5. All rotate by row
//! and column, and merge four patches through a small network.

use super::geometry::{Geometry, Sizing, TokenLimits};
use super::tower::{self, COLUMN_AXIS, Merging, PositionTable, Projector, ROW_AXIS, TowerAttention, TowerStage};
use crate::error::{Result, ensure};
use crate::models::blocks::feed_forward;
use crate::models::blocks::net::{FEATURES, Join, Net};
use crate::program::*;

const DELIMITERS: [&str; 2] = ["<|vision_start|>", "<|vision_end|>"];
/// The least and the most tokens of an image, as llama-server has them.
const TOKENS: [usize; 2] = [8, 4096];
/// In pixels, unless the file says.
const WINDOW: usize = 112;

fn geometry(net: &Net, limits: TokenLimits) -> Result<Geometry> {
    let merge = net.opt_size("spatial_merge_size")?.unwrap_or(2);
    let area = (merge * net.size("patch_size")?).saturating_pow(2);
    let least = net.opt_size("image_min_pixels")?.map_or(TOKENS[0], |pixels| pixels / area);
    let most = net.opt_size("image_max_pixels")?.map_or(TOKENS[1], |pixels| TOKENS[1].min(pixels / area));
    Geometry::new(net, merge, Sizing::Rounded(limits.or(least, most)?))
}

fn attention(net: &Net) -> Result<TowerAttention> {
    Ok(TowerAttention::new(net)?.rotated(net.factor("rope.freq_base")?.unwrap_or(10_000.0), [ROW_AXIS, COLUMN_AXIS]))
}

fn merger(net: &mut Net, x: View, [first, second]: [&str; 2]) -> Result<View> {
    let x = net.project(x, None, vec![net.linear(first, x.width, None)?]);
    let x = net.activate(x, Activation::GeluErf);
    Ok(net.project(x, None, vec![net.linear(second, x.width, None)?]))
}

pub fn qwen25(net: &mut Net, limits: TokenLimits) -> Result<Projector> {
    let mut geometry = geometry(net, limits)?;
    geometry.window = Some((net.opt_size("window_size")?.unwrap_or(WINDOW) / geometry.side()).max(1));
    let period = net.size("n_wa_pattern")?;
    let is_windowed = |layer: usize| !(layer + 1).is_multiple_of(period);

    let mut stages = Vec::new();
    let x = tower::embed_patches(net, &geometry, false)?;
    let x = net.stack(x, |net, layer, mut x| {
        if layer > 0 && is_windowed(layer) != is_windowed(layer - 1) {
            stages.push(TowerStage { program: tower::finish(net, x), is_windowed: is_windowed(layer - 1) });
            x = net.ops.input(FEATURES, net.width);
        }
        let norm = net.rms("ln1", net.width)?;
        let x = attention(net)?.apply(net, x, Some(norm), Join::to(x))?;
        feed_forward::block(net, "ln2", x, Glu::Silu, Join::to(x))
    })?;
    let x = net.norm("v.post_ln", x, None, 1.0)?;
    stages.push(TowerStage { program: tower::finish(net, x), is_windowed: is_windowed(net.layers - 1) });

    let merged = net.ops.input(FEATURES, geometry.merge.pow(2) * net.width);
    let x = merger(net, merged, ["mm.0", "mm.2"])?;
    let projection = tower::finish(net, x);
    let merging = Merging::SideBySide(net.width);
    Ok(Projector { geometry, tower: stages, projection, delimiters: DELIMITERS, merging, positions: None })
}

/// Some layers' states have a merger of their own, whose rows follow the embedding's.
pub fn qwen3(net: &mut Net, limits: TokenLimits) -> Result<Projector> {
    let geometry = geometry(net, limits)?;
    let places = net.length_of("v.position_embd") / net.width;
    let side = places.isqrt();
    ensure!(side > 0 && side * side == places, "tensor v.position_embd.weight is not a square of positions");
    let positions =
        Some(PositionTable { side, values: net.vector("v.position_embd.weight", places * net.width)?.to_vec() });

    let deep: Vec<usize> = (0..net.layers).filter(|layer| net.has(&format!("v.deepstack.{layer}.fc1"))).collect();
    let mut states = Vec::new();
    let x = tower::embed_patches(net, &geometry, true)?;
    let x = net.stack(x, |net, layer, x| {
        let x = tower::plain_layer(net, x, attention(net)?)?;
        states.extend(deep.contains(&layer).then_some(x));
        Ok(x)
    })?;
    let last = net.layer_norm("v.post_ln", x)?;
    let x = states.into_iter().fold(last, |left, right| net.ops.elementwise(Elementwise::Concat { left, right }));
    let stage = TowerStage { program: tower::finish(net, x), is_windowed: false };

    let each = geometry.merge.pow(2) * net.width;
    let merged = net.ops.input(FEATURES, (1 + deep.len()) * each);
    let mut left = merger(net, merged.columns(0, each), ["mm.0", "mm.2"])?;
    for (index, layer) in deep.iter().enumerate() {
        let [norm, first, second] = ["norm", "fc1", "fc2"].map(|name| format!("v.deepstack.{layer}.{name}"));
        let x = net.layer_norm(&norm, merged.columns((1 + index) * each, each))?;
        let right = merger(net, x, [&first, &second])?;
        left = net.ops.elementwise(Elementwise::Concat { left, right });
    }
    let projection = tower::finish(net, left);
    let merging = Merging::SideBySide(net.width);
    Ok(Projector { geometry, tower: vec![stage], projection, delimiters: DELIMITERS, merging, positions })
}
