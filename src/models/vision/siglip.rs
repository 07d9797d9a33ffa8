//! Gemma 3's eyes: a SigLIP encoder over a square image, then pooling and a projection to the text model's width.

use super::geometry::{Geometry, Sizing, TokenLimits};
use super::tower::{self, Merging, PLACE_AXIS, Projector, TowerAttention, TowerStage};
use crate::error::{Result, ensure};
use crate::models::blocks::net::{FEATURES, Net, floats};
use crate::quant::DType;

/// Patches are averaged in squares of this side unless the file says otherwise.
const POOL: usize = 4;

/// Every image has the same number of tokens, whatever the limits.
pub fn build(net: &mut Net, _: TokenLimits) -> Result<Projector> {
    let image_size = net.size("image_size")?;
    let pool = net.opt_size("projector.scale_factor")?.unwrap_or(POOL);
    let token_side = net.size("patch_size")? * pool;
    ensure!(image_size % token_side == 0, "images of {image_size} pixels do not divide into whole patches");
    let geometry = Geometry::new(net, pool, Sizing::Square(image_size / token_side))?;

    let x = tower::embed_patches(net, &geometry, false)?;
    let table = net.weight("v.position_embd", net.width, Some(geometry.most_tokens() * pool * pool), 1)?;
    let x = tower::add_positions(net, x, table, PLACE_AXIS);
    let x = net.stack(x, |net, _, x| tower::plain_layer(net, x, TowerAttention::new(net)?))?;
    let x = net.layer_norm("v.post_ln", x)?;
    let stage = TowerStage { program: tower::finish(net, x), is_windowed: false };

    let stored = net.tensor("mm.input_projection.weight")?;
    let rows = stored.dims[0].max(1);
    let cols = net.width;
    let values = floats(stored, rows * cols)?;
    let transposed: Vec<f32> = (0..rows * cols).map(|index| values[index % cols * rows + index / cols]).collect();
    let matrix = net.derived("mm.input_projection", DType::F32, [cols, 1], &transposed)?;
    let x = net.ops.input(FEATURES, cols);
    let x = net.project(x, Some(net.rms("mm.soft_emb_norm", cols)?), vec![matrix]);
    Ok(Projector {
        geometry,
        tower: vec![stage],
        projection: tower::finish(net, x),
        delimiters: ["<start_of_image>", "<end_of_image>"],
        merging: Merging::Mean { shift: vec![0.0; cols], gain: vec![1.0; cols] },
        positions: None,
    })
}
