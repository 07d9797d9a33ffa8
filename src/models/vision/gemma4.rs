//! Gemma 4's eyes: layers much like its text model's, which rotate by column and row. Files store none of the constants.

use super::geometry::{Geometry, Sizing, TokenLimits};
use super::tower::{self, COLUMN_AXIS, Merging, Projector, ROW_AXIS, TowerAttention, TowerStage};
use crate::error::{Result, ensure};
use crate::models::blocks::net::{FEATURES, Net};
use crate::program::*;

const POOL: usize = 3;
const ROPE_BASE: f32 = 100.0;
/// The least budget that the model knows, and the one that transformers gives it.
const TOKENS: [usize; 2] = [70, 280];

pub fn build(net: &mut Net, limits: TokenLimits) -> Result<Projector> {
    let pool = net.opt_size("projector.scale_factor")?.unwrap_or(POOL);
    let mut geometry = Geometry::new(net, pool, Sizing::Filled(limits.or(TOKENS[0], TOKENS[1])?))?;
    // The tower takes 2x - 1.
    geometry.levels = geometry.levels.map(|(mean, deviation)| (mean + deviation / 2.0, deviation / 2.0));
    let tables = net.weight("v.position_embd", net.width, None, 2)?;
    ensure!(tables.rows >= pool, "tensor {} has too few positions", tables.name);
    geometry.longest_side = tables.rows;

    let mut x = tower::embed_patches(net, &geometry, false)?;
    for (matrix, axis) in tables.matrices.iter().zip([COLUMN_AXIS, ROW_AXIS]) {
        let table =
            Weight { name: format!("{}.{axis}", tables.name), matrices: vec![matrix.clone()], ..tables.clone() };
        x = tower::add_positions(net, x, table, axis);
    }
    let x = net.stack(x, |net, _, x| layer(net, x))?;
    let stage = TowerStage { program: tower::finish(net, x), is_windowed: false };

    // The mean is multiplied by the root of the width, and then standardised.
    let root = (net.width as f32).sqrt();
    let scaled = |name: &str, usual: f32, factor: f32| -> Result<Vec<f32>> {
        let stored = net.opt_vector(name, net.width)?.unwrap_or_else(|| vec![usual; net.width].into());
        Ok(stored.iter().map(|value| factor * value).collect())
    };
    let merging =
        Merging::Mean { shift: scaled("v.std_bias", 0.0, root.recip())?, gain: scaled("v.std_scale", 1.0, root)? };
    let x = net.ops.input(FEATURES, net.width);
    let x = net.ops.push(OpKind::Norm(Norm::new(x, net.plain_rms(net.width))));
    let x = clipped(net, "mm.input_projection", x, None)?;
    let projection = tower::finish(net, x);
    Ok(Projector {
        geometry,
        tower: vec![stage],
        projection,
        delimiters: ["<|image>", "<image|>"],
        merging,
        positions: None,
    })
}

fn layer(net: &mut Net, x: View) -> Result<View> {
    let width = Some(net.width);
    let mut attention = TowerAttention::new(net)?.rotated(ROPE_BASE, [COLUMN_AXIS, ROW_AXIS]);
    let dim = attention.head_dim;
    attention.scale = 1.0;
    // Each half of a head is rotated by itself, which is the usual pairing once the middle quarters have changed places.
    attention.order =
        Some([0, 2, 1, 3].into_iter().flat_map(|quarter| quarter * dim / 4..(quarter + 1) * dim / 4).collect());
    attention.norms = [net.rms("attn_q_norm", dim)?, net.rms("attn_k_norm", dim)?, net.plain_rms(dim)].map(Some);

    let normalised = net.norm("ln1", x, None, 1.0)?;
    let [q, k, v] = ["attn_q", "attn_k", "attn_v"].map(|name| clipped(net, name, normalised, width));
    let mixed = attention.mix(net, [q?, k?, v?]);
    let y = clipped(net, "attn_out", mixed, width)?;
    let x = net.norm("attn_post_norm", y, Some(x), 1.0)?;

    let normalised = net.norm("ln2", x, None, 1.0)?;
    let gate = clipped(net, "ffn_gate", normalised, None)?;
    let up = clipped(net, "ffn_up", normalised, Some(gate.width))?;
    let hidden = net.ops.elementwise(Elementwise::Glu { glu: Glu::Gelu, gate, up });
    let y = clipped(net, "ffn_down", hidden, width)?;
    let scale = net.opt_vector("out_scale.weight", 1)?.map_or(1.0, |scale| scale[0]);
    net.norm("ffn_post_norm", y, Some(x), scale)
}

/// A product whose input and output are clamped, where the file has bounds for them.
fn clipped(net: &mut Net, name: &str, x: View, rows: Option<usize>) -> Result<View> {
    let x = clamp(net, &format!("{name}.input"), x)?;
    let y = net.project(x, None, vec![net.linear(name, x.width, rows)?]);
    clamp(net, &format!("{name}.output"), y)
}

fn clamp(net: &mut Net, name: &str, x: View) -> Result<View> {
    let [low, high] = ["min", "max"].map(|end| net.opt_vector(&format!("{name}_{end}"), 1));
    let low = low?.map_or(f32::MIN, |low| low[0].max(f32::MIN));
    let high = high?.map_or(f32::MAX, |high| high[0].min(f32::MAX));
    ensure!(low <= high, "tensor {}_min is above its maximum", net.full_name(name));
    Ok(if [low, high] == [f32::MIN, f32::MAX] { x } else { net.ops.elementwise(Elementwise::Clamp { x, low, high }) })
}
