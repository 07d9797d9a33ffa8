//! Launches for kernels/route.cuh.

use super::fusion::ROUTER_SUMS_BYTES;
use super::lower::Lowering;
use super::matmul::{EXPERTS, RouterPortion};
use super::params::{self, Matrix, Projection, RouterJob, arguments};
use super::stack::Stack;
use crate::error::Result;
use crate::program::{Matmul, Op, OpKind, Route, Router};

impl Lowering<'_> {
    pub fn route(&mut self, op: &Route) -> Result<()> {
        let layout = self.layout;
        let router = self.router(op)?;
        let row_bytes = 2 * 4 * op.logits.width.next_multiple_of(128);
        let Some(Op { kind: OpKind::Matmul(product), out, .. }) = self.put_off_writer(op.logits) else {
            return self.launch((EXPERTS, "route"), [self.rows, 1, 1], 32, row_bytes, arguments![router]);
        };
        let (logits, matrix) = self.projection(product, layout.buffer(*out))?;
        let arrivals = self.resources.counters(1)?;
        let mut job = RouterJob {
            logits,
            router,
            arrivals,
            groups: matrix.groups,
            rows: self.rows as u32,
            ..RouterJob::default()
        };
        let mut steps = matrix.steps as usize;

        // The others are a shared expert's two products, and its gate.
        let mut others = Vec::new();
        for other in layout.fusions.guests(self.index).map(|index| &layout.program.ops[index]) {
            if let OpKind::Matmul(product) = &other.kind
                && other.out != *out
            {
                others.push((product, layout.buffer(other.out)));
            }
        }
        let is_down = |op: &Matmul| matches!(self.put_off_writer(op.x), Some(Op { kind: OpKind::Matmul(_), .. }));
        let gate = others.iter().position(|(product, _)| product.glu.is_none() && !is_down(product));
        if let Some((product, out)) = gate.map(|at| others.remove(at)) {
            let (gate, matrix) = self.projection(product, out)?;
            job.gate = gate;
            steps = steps.max(matrix.steps as usize);
        }
        let portion = RouterPortion {
            job,
            blocks: matrix.groups as usize + usize::from(gate.is_some()),
            warps: steps.min(self.matvec_warps()).max(self.rows),
            shared: self.rows * row_bytes.max(steps * ROUTER_SUMS_BYTES),
        };

        if let Some(&(up, out)) = others.first()
            && self.matvec_beside_router(up, out, &portion)?
        {
            others.remove(0);
        } else {
            self.announce(Some(&matrix));
            let RouterPortion { blocks, warps, shared, .. } = portion;
            self.launch((EXPERTS, "project_and_route"), [blocks, 1, 1], 32 * warps, shared, arguments![job])?;
        }
        others.into_iter().try_for_each(|(product, out)| self.matmul_into(product, out))
    }

    fn router(&mut self, op: &Route) -> Result<params::Router> {
        let softmax = params::Router {
            logits: self.layout.view(op.logits),
            out: self.out,
            expert_scale: self.resources.vector(op.expert_scale.as_ref())?,
            normalised: 1,
            ..params::Router::default()
        };
        Ok(match &op.router {
            Router::Softmax => softmax,
            Router::WholeSoftmax => params::Router { kind: 1, ..softmax },
            Router::Sigmoid(router) => params::Router {
                kind: 2,
                bias: self.resources.vector(&router.bias)?,
                groups: router.groups as u32,
                kept: router.kept_groups as u32,
                normalised: router.normalised.into(),
                ..softmax
            },
            Router::RootSoftplus { bias, given } => params::Router {
                kind: 3,
                bias: self.resources.vector(bias)?,
                given: self.layout.view(*given),
                ..softmax
            },
        })
    }

    fn projection(&mut self, op: &Matmul, out: params::View) -> Result<(Projection, Matrix)> {
        let matrix = self.resources.matrix(Stack { parts: &[&op.parts[0]], paired: false })?;
        let (x, norm) = self.normed(op.x, op.norm.as_ref())?;
        Ok((Projection { slabs: matrix.slabs, bias: matrix.bias, scales: matrix.scales, x, out, norm }, matrix))
    }
}
