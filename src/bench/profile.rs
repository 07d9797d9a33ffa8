//! A step's time, split by op.

use super::Work;
use super::statistics::median;
use crate::backend::Backend;
use crate::error::Result;
use crate::program::{CacheType, OpKind, Program, Step};

/// All the ops of one kind and shape.
#[derive(serde::Serialize)]
pub struct Share {
    pub op: String,
    pub count: usize,
    pub seconds: f64,
    #[serde(flatten)]
    pub work: Work,
}

/// What tells an op from others of its kind, so that a profile adds up the same op of every layer.
fn label(op: &OpKind) -> String {
    let weights = op.weights();
    let Some(first) = weights.first() else { return op.name().to_owned() };
    let mut types: Vec<_> = weights.iter().map(|weight| weight.dtype.name()).collect();
    types.dedup();
    let rows =
        if matches!(op, OpKind::Matmul(_)) { weights.iter().map(|weight| weight.rows).sum() } else { first.rows };
    format!("{} {} {rows}x{}", op.name(), types.join("+"), first.cols)
}

/// Each op's median time, the longest first. A rotation counts with the op after it, with which a device may fuse it.
pub fn split_by_op(
    backend: &mut dyn Backend,
    program: &Program,
    step: &Step,
    types: CacheType,
    repetitions: u32,
) -> Result<Vec<Share>> {
    let ops = &program.ops;
    let starts = (0..ops.len()).filter(|&at| at == 0 || !matches!(ops[at - 1].kind, OpKind::RopeStore(_)));
    let cuts: Vec<usize> = starts.chain([ops.len()]).collect();
    let runs = (0..repetitions).map(|_| backend.profile(step, &cuts)).collect::<Result<Vec<_>>>()?;
    let mut shares: Vec<Share> = Vec::new();
    for (index, ops) in cuts.windows(2).map(|cut| &ops[cut[0]..cut[1]]).enumerate() {
        let op = ops.iter().map(|op| label(&op.kind)).collect::<Vec<_>>().join(", ");
        let at = shares.iter().position(|share| share.op == op).unwrap_or_else(|| {
            shares.push(Share { op, count: 0, seconds: 0.0, work: Work::default() });
            shares.len() - 1
        });
        shares[at].count += 1;
        shares[at].seconds += median(runs.iter().map(|times| times[index].as_secs_f64()).collect());
        for op in ops.iter() {
            shares[at].work += Work::of(op, program, step, types);
        }
    }
    shares.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(shares)
}
