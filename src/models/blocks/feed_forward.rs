//! Feed-forward blocks: dense, routed experts, and both together.

use super::net::{Join, Net};
use crate::error::{Result, bail, ensure};
use crate::program::*;

/// What lies between the up and the down projection.
#[derive(Clone, Copy)]
pub enum Unit {
    Gated(Glu),
    Plain(Activation),
}

#[derive(Clone, Copy)]
pub struct FeedForward {
    /// Of a dense block or a shared expert.
    pub unit: Unit,
    pub expert_unit: Unit,
    /// Whether the chosen experts' weights sum to one, unless the file says.
    pub normalised: bool,
    /// Whether the router's scores are sigmoids, unless the file says or has a bias for them.
    pub sigmoid: bool,
}

/// The usual block, of whichever kind the layer has, after the norm of this name.
pub fn block(net: &mut Net, norm: &str, x: View, glu: Glu, join: Join) -> Result<View> {
    FeedForward::gated(glu).apply(net, norm, x, join)
}

impl FeedForward {
    pub fn new(unit: Unit) -> Self {
        Self { unit, expert_unit: unit, normalised: true, sigmoid: false }
    }

    pub fn gated(glu: Glu) -> Self {
        Self::new(Unit::Gated(glu))
    }

    /// With DeepSeek V3's router.
    pub fn with_sigmoids(unit: Unit) -> Self {
        Self { normalised: false, sigmoid: true, ..Self::new(unit) }
    }

    /// The same where the file limits the gate and the up projection of every SwiGLU.
    pub fn limited(net: &Net) -> Result<Self> {
        let unit = |key: &str| -> Result<Unit> {
            let limit = net.per_layer::<f32>(key)?.filter(|&limit| limit > 0.0);
            Ok(Unit::Gated(limit.map_or(Glu::Silu, |limit| Glu::Limited { gate_limit: limit, up_limit: limit })))
        };
        Ok(Self { expert_unit: unit("swiglu_clamp_exp")?, ..Self::with_sigmoids(unit("swiglu_clamp_shexp")?) })
    }

    /// Whichever kind the layer has, after the norm of this name.
    pub fn apply(self, net: &mut Net, norm: &str, x: View, join: Join) -> Result<View> {
        if !net.has("ffn_gate_inp") {
            return self.dense(net, "", x, Some(net.rms(norm, net.width)?), join);
        }
        let x = net.norm(norm, x, None, 1.0)?;
        self.mixture(net, x, join)
    }

    /// The routed experts, and the shared one if the layer has it.
    pub fn mixture(self, net: &mut Net, x: View, mut join: Join) -> Result<View> {
        if net.has("ffn_gate_inp_shexp") {
            let shared = self.dense(net, "_shexp", x, None, Join { residual: None, ..join })?;
            let gate = net.project(x, None, vec![net.linear("ffn_gate_inp_shexp", net.width, Some(1))?]);
            join.residual = Some(match join.residual {
                Some(base) => net.ops.elementwise(Elementwise::GatedAdd { base, x: shared, gate }),
                None => net.gate(shared, gate),
            });
        } else if net.has("ffn_up_shexp") {
            join.residual = Some(self.dense(net, "_shexp", x, None, join)?);
        }
        if !net.has("ffn_latent_down") {
            let route = self.route(net, x, None)?;
            return self.experts(net, x, route, join);
        }
        let latent = net.project(x, None, vec![net.linear("ffn_latent_down", net.width, None)?]);
        let route = self.route(net, x, None)?;
        let mixed = self.experts(net, latent, route, Join::NONE)?;
        net.join("ffn_latent_up", mixed, join)
    }

    /// A file may keep the gate as the first half of the up projection.
    pub fn dense(self, net: &mut Net, suffix: &str, x: View, norm: Option<Rms>, join: Join) -> Result<View> {
        let up = net.linear(&format!("ffn_up{suffix}"), net.width, None)?;
        let hidden = match self.unit {
            Unit::Plain(activation) => {
                let raised = net.project(x, norm, vec![up]);
                net.activate(raised, activation)
            }
            Unit::Gated(glu) => {
                let gate = format!("ffn_gate{suffix}");
                let is_fused =
                    !net.has(&gate) && up.weight.rows * net.width == 2 * net.length_of(&format!("ffn_down{suffix}"));
                let parts =
                    if is_fused { net.halves(&up)? } else { [net.linear(&gate, net.width, Some(up.weight.rows))?, up] };
                net.matmul(Matmul { x, norm, parts: parts.into(), glu: Some(glu), scale: 1.0, residual: None })
            }
        };
        net.join(&format!("ffn_down{suffix}"), hidden, join)
    }

    /// The experts must come next, so that the two stay together when a model is split over devices.
    pub fn route(self, net: &mut Net, x: View, norm: Option<Rms>) -> Result<View> {
        let count = expert_count(net)?;
        let top_k = net.size("expert_used_count")?;
        ensure!(
            count <= MAX_EXPERTS && top_k <= MAX_TOP_K.min(count),
            "the model uses {top_k} of {count} experts: the limits are {MAX_TOP_K} of {MAX_EXPERTS}"
        );
        let router = self.router(net, count, top_k)?;
        let logits = net.project(x, norm, vec![net.unscaled("ffn_gate_inp", net.width, Some(count), 1)?]);
        let expert_scale = net.opt_vector("ffn_down_exps.scale", count)?.filter(|_| scales_by_route(net));
        Ok(net.ops.push(OpKind::Route(Route { logits, top_k, expert_scale, router })))
    }

    fn router(self, net: &mut Net, count: usize, top_k: usize) -> Result<Router> {
        let bias = net.opt_vector("exp_probs_b.bias", count)?;
        let normalised = net.opt("expert_weights_norm")?.unwrap_or(self.normalised);
        let mut groups = net.opt_size("expert_group_count")?.unwrap_or(1);
        let kept_groups = net.opt_size("expert_group_used_count")?.filter(|&kept| kept < groups).unwrap_or_else(|| {
            groups = 1;
            1
        });
        let is_sigmoid = match net.opt_size("expert_gating_func")? {
            None => self.sigmoid || bias.is_some(),
            Some(1) => false,
            Some(2) => true,
            // A softmax over the chosen logits.
            Some(3) if bias.is_none() && groups == 1 => return Ok(Router::Softmax),
            Some(4) if normalised && groups == 1 => {
                // The second bias is for images.
                net.ignore(&["exp_probs_b_vl.bias"]);
                let bias = bias.unwrap_or_else(|| vec![0.0; count].into());
                return Ok(Router::RootSoftplus { bias, given: experts_by_token(net, count, top_k)? });
            }
            Some(other) => bail!(
                "expert_gating_func is {other}: the known routers are 1 (softmax), 2 (sigmoid), \
                 and 4 (the root of softplus) if it is normalised and has no groups"
            ),
        };
        if !is_sigmoid {
            ensure!(groups == 1, "a softmax router with groups (expert_group_count) is not supported");
            ensure!(bias.is_none(), "a softmax router with a bias ({}) is not supported", net.full_name("exp_probs_b"));
            return Ok(if normalised { Router::Softmax } else { Router::WholeSoftmax });
        }
        let size = count / groups;
        ensure!(
            groups <= MAX_EXPERT_GROUPS && size * groups == count && size >= 2 && kept_groups * size >= top_k,
            "{top_k} of {count} experts cannot come from {kept_groups} of {groups} groups: there are at most {MAX_EXPERT_GROUPS}"
        );
        let bias = bias.unwrap_or_else(|| vec![0.0; count].into());
        Ok(Router::Sigmoid(SigmoidRouter { bias, groups, kept_groups, normalised }))
    }

    pub fn experts(self, net: &mut Net, x: View, route: View, Join { residual, scale }: Join) -> Result<View> {
        let count = expert_count(net)?;
        let (unit, up) = match self.expert_unit {
            Unit::Plain(activation) => (ExpertUnit::Plain(activation), stack(net, "ffn_up", x.width, None, count)?),
            Unit::Gated(glu) if net.has("ffn_gate_up_exps") => {
                let [gate, up] = net.halves(&net.stacked("ffn_gate_up_exps", x.width, None, count)?)?;
                (ExpertUnit::Gated(gate, glu), up)
            }
            Unit::Gated(glu) => {
                let up = stack(net, "ffn_up", x.width, None, count)?;
                (ExpertUnit::Gated(stack(net, "ffn_gate", x.width, Some(up.weight.rows), count)?, glu), up)
            }
        };
        let mut down = stack(net, "ffn_down", up.weight.rows, Some(x.width), count)?;
        down.scales.take_if(|_| scales_by_route(net));
        let scale = scale * net.factor("expert_weights_scale")?.unwrap_or(1.0);
        Ok(net.ops.push(OpKind::Experts(Experts { x, route, unit, up, down, scale, residual })))
    }
}

/// Each row's experts, where a table lists them for every token.
fn experts_by_token(net: &mut Net, count: usize, top_k: usize) -> Result<Option<View>> {
    if !net.has("ffn_gate_tid2eid") {
        return Ok(None);
    }
    let table = net.tensor("ffn_gate_tid2eid.weight")?;
    let is_expert = |&expert: &f32| expert.fract() == 0.0 && (0.0..count as f32).contains(&expert);
    ensure!(table.floats().iter().all(is_expert), "tensor {} names other experts than the layer's {count}", table.name);
    let op = net.lookup("ffn_gate_tid2eid", top_k, 1.0)?;
    Ok(Some(net.ops.push(OpKind::Embed(op))))
}

/// Whether the route's weights can take in each expert's last scale, which must not reach a bias.
fn scales_by_route(net: &Net) -> bool {
    !net.has_bias("ffn_down_exps")
}

/// In a pruned model, a layer may have fewer than the file states.
fn expert_count(net: &Net) -> Result<usize> {
    Ok(net.size("expert_count")?.min(net.length_of("ffn_gate_inp") / net.width))
}

/// The experts' matrices, from one tensor or, in early Mixtral files, from one each.
fn stack(net: &Net, name: &str, cols: usize, rows: Option<usize>, count: usize) -> Result<Linear> {
    if !net.has(&format!("{name}.0")) {
        return net.stacked(&format!("{name}_exps"), cols, rows, count);
    }
    let mut weight = net.weight(&format!("{name}.0"), cols, rows, 1)?;
    for expert in 1..count {
        let next = net.weight(&format!("{name}.{expert}"), cols, Some(weight.rows), 1)?;
        ensure!(next.dtype == weight.dtype, "tensors {} and {} differ in type", weight.name, next.name);
        weight.matrices.extend(next.matrices);
    }
    Ok(Linear::new(weight))
}
