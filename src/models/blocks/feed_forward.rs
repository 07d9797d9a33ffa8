//! Feed-forward blocks: dense, routed experts, and both together.

use std::slice::from_ref;

use super::net::{Join, Net, select_rows};
use crate::error::{Result, ensure};
use crate::program::*;

/// Whichever kind the layer has, after the norm of this name.
pub fn block(net: &mut Net, norm: &str, x: View, glu: Glu, mut join: Join) -> Result<View> {
    if !net.has("ffn_gate_inp") {
        return dense(net, "", x, Some(net.rms(norm, net.width)?), glu, join);
    }
    let x = net.norm(norm, x, None, 1.0)?;
    if net.has("ffn_gate_inp_shexp") {
        let shared = dense(net, "_shexp", x, None, glu, Join { residual: None, ..join })?;
        let gate = net.project(x, None, vec![net.linear("ffn_gate_inp_shexp", net.width, Some(1))?]);
        let base = join.residual.expect("a gated shared expert joins the residual stream");
        join.residual = Some(net.ops.push(OpKind::Elementwise(Elementwise::GatedAdd { base, x: shared, gate })));
    } else if net.has("ffn_up_shexp") {
        join.residual = Some(dense(net, "_shexp", x, None, glu, join)?);
    }
    let route = route(net, x, None)?;
    experts(net, x, route, glu, join)
}

pub fn dense(net: &mut Net, suffix: &str, x: View, norm: Option<Rms>, glu: Glu, join: Join) -> Result<View> {
    let gate = net.linear(&format!("ffn_gate{suffix}"), net.width, None)?;
    let up = net.linear(&format!("ffn_up{suffix}"), net.width, Some(gate.weight.rows))?;
    let matmul = Matmul { x, norm, parts: vec![gate, up], glu: Some(glu), scale: 1.0, residual: None };
    let hidden = net.matmul(matmul);
    net.join(&format!("ffn_down{suffix}"), hidden, join)
}

/// The experts must come next, so that the two stay together when a model is split over devices.
pub fn route(net: &mut Net, x: View, norm: Option<Rms>) -> Result<View> {
    let count = net.size("expert_count")?;
    let top_k = net.size("expert_used_count")?;
    ensure!(
        count <= MAX_EXPERTS && top_k <= MAX_TOP_K.min(count),
        "the model uses {top_k} of {count} experts: the limits are {MAX_TOP_K} of {MAX_EXPERTS}"
    );
    let logits = net.project(x, norm, vec![net.linear("ffn_gate_inp", net.width, Some(count))?]);
    let expert_scale = net.opt_vector("ffn_down_exps.scale", count)?;
    Ok(net.ops.push(OpKind::Route(Route { logits, top_k, expert_scale, router: Router::Softmax })))
}

pub fn experts(net: &mut Net, x: View, route: View, glu: Glu, Join { residual, scale }: Join) -> Result<View> {
    let count = net.size("expert_count")?;
    let (gate, up) = if net.has("ffn_gate_up_exps") {
        let both = net.stacked("ffn_gate_up_exps", net.width, None, count)?;
        let rows = both.weight.rows;
        ensure!(rows % 2 == 0, "tensor {} has an odd number of rows", both.weight.name);
        (select_rows(&both, from_ref(&(0..rows / 2))), select_rows(&both, from_ref(&(rows / 2..rows))))
    } else {
        let gate = stack(net, "ffn_gate", net.width, None, count)?;
        let up = stack(net, "ffn_up", net.width, Some(gate.weight.rows), count)?;
        (gate, up)
    };
    let down = stack(net, "ffn_down", gate.weight.rows, Some(net.width), count)?;
    let scale = scale * net.factor("expert_weights_scale")?.unwrap_or(1.0);
    Ok(net.ops.push(OpKind::Experts(Experts {
        x,
        route,
        unit: ExpertUnit::Gated(gate, glu),
        up,
        down,
        scale,
        residual,
    })))
}

/// The experts' matrices, from one tensor or, in early Mixtral files, from one each.
fn stack(net: &Net, name: &str, cols: usize, rows: Option<usize>, count: usize) -> Result<Linear> {
    if !net.has(&format!("{name}.0")) {
        return net.stacked(&format!("{name}_exps"), cols, rows, count);
    }
    let mut weight = net.linear(&format!("{name}.0"), cols, rows)?.weight;
    for expert in 1..count {
        let next = net.linear(&format!("{name}.{expert}"), cols, Some(weight.rows))?.weight;
        ensure!(next.dtype == weight.dtype, "tensors {} and {} differ in type", weight.name, next.name);
        weight.matrices.extend(next.matrices);
    }
    Ok(Linear { weight, bias: None })
}
