//! Cases of products, and of experts with their routers.

use super::*;

pub fn plain(x: View, parts: Vec<Linear>) -> Matmul {
    Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual: None }
}

pub fn matmul(dtype: DType) -> Case {
    Case::new(format!("matmul {dtype}"), tolerance(dtype), ROWS, move |r| {
        OpKind::Matmul(plain(r.input(awkward(dtype)), vec![r.linear(dtype, 1, 77, awkward(dtype), false)]))
    })
}

pub fn fused_matmuls() -> Vec<Case> {
    use DType::*;
    let mut cases = Vec::new();
    for types in [[F16, F16, F32, BF16], [Q4_K, Q6_K, Q8_0, F32], [Q4_0; 4], [NVFP4, NVFP4, Q2_0, NVFP4]] {
        let name = format!("matmul norm, four parts from {}, bias, residual", types[0]);
        cases.push(Case::new(name, tolerance(types[0]), ROWS, move |r| {
            let parts = types.iter().zip([64, 35, 16, 1]).map(|(&dtype, rows)| r.linear(dtype, 1, rows, 512, true));
            let parts = parts.collect();
            let norm = Some(r.rms(512));
            let residual = Some(r.inset(116));
            OpKind::Matmul(Matmul { norm, residual, scale: 0.7, ..plain(r.inset(512), parts) })
        }));
    }
    for first in [Q4_K, Q5_K] {
        cases.push(Case::new(format!("matmul {first} beside Q6_K"), INT8, &ROWS[..2], move |r| {
            let parts = [(first, 64), (first, 19), (Q6_K, 21)].map(|(dtype, rows)| r.linear(dtype, 1, rows, 768, true));
            let norm = Some(r.rms(768));
            let residual = Some(r.inset(104));
            OpKind::Matmul(Matmul { norm, residual, ..plain(r.inset(768), parts.into()) })
        }));
    }
    for (glu, gate, up) in [
        (Glu::Silu, Q8_0, Q8_0),
        (Glu::Silu, NVFP4, NVFP4),
        (Glu::Gelu, F16, F16),
        (CLAMPED, F32, F32),
        (Glu::Silu, Q5_K, IQ4_XS),
        (LIMITED, Q4_0, Q4_0),
    ] {
        cases.push(Case::new(format!("matmul glu {gate} {up}"), tolerance(gate), ROWS, move |r| {
            let parts = [gate, up].map(|dtype| r.linear(dtype, 1, 83, 256, glu == CLAMPED)).into();
            let norm = Some(r.rms(256));
            let residual = (gate != up).then(|| r.inset(83));
            OpKind::Matmul(Matmul { norm, residual, glu: Some(glu), ..plain(r.input(256), parts) })
        }));
    }
    let shapes: [(_, _, _, &[&[usize]]); 8] = [
        (F16, 9, 20_000, &[&[1]]),
        (F16, 9, 2048, &[&[6], &[13]]),
        (Q4_0, 15_400, 32, &[&[66]]),
        (Q4_K, 20, 14_336, &[&[1], &[7], &[18]]),
        (Q6_K, 500, 256, &[&[66]]),
        (MXFP4, 20, 2880, &[&[1], &[18]]),
        (Q8_0, 262_144, 32, &[&[1]]),
        (Q4_0, 290, 64, &[&[150, 131]]),
    ];
    for (dtype, rows, cols, steps) in shapes {
        cases.push(Case::new(format!("matmul {dtype} {rows}x{cols}"), tolerance(dtype), steps, move |r| {
            OpKind::Matmul(plain(r.input(cols), vec![r.linear(dtype, 1, rows, cols, false)]))
        }));
    }
    cases
}

/// More than a tile of 128 tokens, for the types that have kernels for those.
pub fn prefills() -> Vec<Case> {
    use DType::*;
    let case = |(index, dtype): (usize, DType)| {
        let glu = (index % 2 == 1).then_some(Glu::Silu);
        // Two rounded products meet in a GLU.
        let tolerance = tolerance(dtype) * if glu.is_some() { 2.0 } else { 1.0 };
        Case::new(format!("prefill {dtype}"), tolerance, &[&[139]], move |r| {
            let columns = awkward(dtype).min(512);
            let parts = (0..=index % 2).map(|_| r.linear(dtype, 1, 43, columns, true)).collect();
            let norm = Some(r.rms(columns));
            let residual = Some(r.inset(43));
            OpKind::Matmul(Matmul { norm, glu, residual, scale: 0.7, ..plain(r.inset(columns), parts) })
        })
    };
    [F16, BF16, Q4_0, Q5_0, Q8_0, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS].into_iter().enumerate().map(case).collect()
}

pub fn routes() -> Vec<Case> {
    let case = |(count, top_k, ties): (usize, usize, bool)| {
        Case::new(format!("route {top_k} of {count}"), 1e-5, ROWS, move |r| {
            let logits = if ties { r.table(count, |rng, _| f32::from(rng.i8(-2..2))) } else { r.inset(count) };
            OpKind::Route(Route {
                expert_scale: ties.then(|| r.vector(count, 0.5, 2.0)),
                ..Route::softmax(logits, top_k)
            })
        })
    };
    let whole = Case::new("route 8 of 64, whole softmax", 1e-5, ROWS, |r| {
        OpKind::Route(Route { router: Router::WholeSoftmax, ..Route::softmax(r.inset(64), 8) })
    });
    let sigmoid = |([top_k, count], [kept_groups, groups], normalised): ([usize; 2], [usize; 2], bool)| {
        let name = format!("route {top_k} of {count}, sigmoid, {kept_groups} of {groups} groups");
        Case::new(name, 1e-5, ROWS, move |r| {
            let router = SigmoidRouter { bias: r.vector(count, -0.3, 0.3), groups, kept_groups, normalised };
            let expert_scale = Some(r.vector(count, 0.5, 2.5));
            OpKind::Route(Route { logits: r.inset(count), top_k, expert_scale, router: Router::Sigmoid(router) })
        })
    };
    let roots = |is_given: bool| {
        let name = format!("route 6 of 256, root of softplus{}", if is_given { ", given" } else { "" });
        Case::new(name, 1e-5, ROWS, move |r| {
            let given = is_given.then(|| r.indices(6, 256));
            let router = Router::RootSoftplus { bias: r.vector(256, -0.3, 0.3), given };
            OpKind::Route(Route { router, ..Route::softmax(r.inset(256), 6) })
        })
    };
    let softmaxes = [(8, 2, false), (37, 5, true), (3, 3, false), (512, 10, false), (MAX_EXPERTS, MAX_TOP_K, true)];
    let sigmoids = [([4, 37], [1, 1], false), ([8, 256], [4, 8], true), ([3, 12], [2, 6], true)];
    softmaxes
        .map(case)
        .into_iter()
        .chain([whole])
        .chain(sigmoids.map(sigmoid))
        .chain([false, true].map(roots))
        .collect()
}

pub fn experts(dtype: DType, count: usize, top_k: usize) -> Case {
    // Two products in a row, each with its own rounding.
    let tolerance = 2.0 * tolerance(dtype);
    Case::new(format!("experts {dtype} {top_k} of {count}"), tolerance, &[&[1], &[1, 2], &[9], &[35]], move |r| {
        let (width, hidden) = match dtype.block_len() {
            1 => (50, 70),
            256 => (256, 256),
            block => (2 * block, 3 * block),
        };
        let logits = r.input(count);
        let route = r.ops.push(OpKind::Route(Route::softmax(logits, top_k)));
        let biased = matches!(dtype, DType::MXFP4 | DType::NVFP4 | DType::F32);
        let [gate, up] = [(); 2].map(|()| r.linear(dtype, count, hidden, width, biased));
        let down = r.linear(dtype, count, 45, hidden, biased);
        let glu = if biased { CLAMPED } else { Glu::Silu };
        let residual = biased.then(|| r.inset(45));
        OpKind::Experts(Experts {
            x: r.input(width),
            route,
            unit: ExpertUnit::Gated(gate, glu),
            up,
            down,
            scale: 0.6,
            residual,
        })
    })
}

/// A norm, an F32 router and experts, with a shared expert of this type and its gate where they are wanted.
fn block_of_experts(count: usize, shared: Option<DType>, has_gate: bool) -> Case {
    let beside = shared
        .map_or(String::new(), |dtype| format!(", shared {dtype}{}", if has_gate { " and its gate" } else { "" }));
    Case::new(format!("block of {count} experts{beside}"), 2.0 * INT8, &[&[1], &[1, 2], &[8], &[11]], move |r| {
        let mut residual = r.inset(256);
        let norm = Norm::new(residual, r.rms(256));
        let x = r.ops.push(OpKind::Norm(norm));
        let project = |r: &mut Random, rows: usize| {
            let parts = vec![r.linear(DType::F32, 1, rows, 256, has_gate)];
            r.ops.push(OpKind::Matmul(plain(x, parts)))
        };
        if let Some(dtype) = shared {
            let parts = [(); 2].map(|()| r.linear(dtype, 1, 96, 256, false)).into();
            let hidden = r.ops.push(OpKind::Matmul(Matmul { glu: Some(Glu::Silu), ..plain(x, parts) }));
            let down = plain(hidden, vec![r.linear(DType::Q8_0, 1, 256, 96, false)]);
            let base = residual;
            residual = r.ops.push(OpKind::Matmul(Matmul { residual: (!has_gate).then_some(base), ..down }));
            if has_gate {
                let gate = project(r, 1);
                residual = r.ops.elementwise(Elementwise::GatedAdd { base, x: residual, gate });
            }
        }
        let logits = project(r, count);
        let route = r.ops.push(OpKind::Route(Route::softmax(logits, count.min(9))));
        let [gate, up] = [(); 2].map(|()| r.linear(DType::Q4_0, count, 32, 256, false));
        let down = r.linear(DType::Q8_0, count, 256, 32, false);
        let unit = ExpertUnit::Gated(gate, Glu::Silu);
        OpKind::Experts(Experts { x, route, unit, up, down, scale: 4.0, residual: Some(residual) })
    })
}

pub fn blocks_of_experts() -> Vec<Case> {
    vec![
        block_of_experts(37, None, false),
        block_of_experts(3, Some(DType::Q4_K), true),
        block_of_experts(4, Some(DType::Q8_0), false),
        block_of_experts(2, Some(DType::Q5_1), true),
    ]
}

pub fn plain_experts(dtype: DType) -> Case {
    Case::new(
        format!("experts {dtype} without a gate"),
        2.0 * tolerance(dtype),
        &[&[1], &[1, 2], &[9], &[35]],
        move |r| {
            let logits = r.input(6);
            let route = r.ops.push(OpKind::Route(Route::softmax(logits, 2)));
            let up = r.linear(dtype, 6, 96, 64, false);
            let down = r.linear(dtype, 6, 45, 96, false);
            let unit = ExpertUnit::Plain(Activation::ReluSquared);
            OpKind::Experts(Experts { x: r.input(64), route, unit, up, down, scale: 1.0, residual: None })
        },
    )
}

pub fn head_matmuls() -> Vec<Case> {
    let case = |(dtype, heads, rows, cols, spare): (DType, usize, usize, usize, usize)| {
        let name = format!("head_matmul {dtype} {heads}x{rows}x{cols}");
        Case::new(name, tolerance(dtype), &[&[1], &[1, 2], &[14], &[70]], move |r| {
            let stack = r.linear(dtype, heads, rows, cols, false);
            OpKind::HeadMatmul(HeadMatmul { x: r.input(heads * (cols + spare)), first: spare / 2, stack })
        })
    };
    [(DType::F16, 5, 37, 50, 7), (DType::Q8_0, 3, 96, 64, 32), (DType::Q4_K, 2, 24, 512, 128)].map(case).into()
}
