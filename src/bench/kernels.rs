//! Each kernel alone, at the shapes of 8B-class models.
//!
//! A program holds several copies of one op, each with its own inputs and weights or cache, so that they come from memory
//! and not from the device's last cache. The device times the whole run of copies.

use super::{Work, median};
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, Limits};
use crate::check::random::{Random, TOKENS};
use crate::error::Result;
use crate::program::*;
use crate::quant::DType;
use crate::{Token, placement};

const WIDTH: usize = 4096;
const HIDDEN: usize = 14_336;
/// Enough copies of a small op that the timer's own cost is lost in them.
const MAX_COPIES: usize = 32;

/// Adds the inputs of one copy of an op to a program, and gives back that copy.
type Build = dyn Fn(&mut Random) -> OpKind;

pub struct Kernel {
    pub name: String,
    sequences: usize,
    /// The rows of each sequence, and the cells before them.
    rows: usize,
    depth: usize,
    cache_type: CacheType,
    build: Box<Build>,
}

#[derive(serde::Serialize)]
pub struct Timing {
    pub name: String,
    pub seconds: f64,
    #[serde(flatten)]
    pub work: Work,
}

impl Kernel {
    /// `inputs` are the widths of the views that `op` is given.
    fn new<const N: usize>(
        name: impl std::fmt::Display,
        rows: usize,
        inputs: [usize; N],
        op: impl Fn(&mut Random, [View; N]) -> OpKind + 'static,
    ) -> Self {
        let build = move |r: &mut Random| {
            let views = inputs.map(|width| r.input(width));
            op(r, views)
        };
        let name = format!("{name}, rows {rows}");
        Self { name, sequences: 1, rows, depth: 1, cache_type: CacheType::F16, build: Box::new(build) }
    }

    /// The program, its step, and which of its ops are the copies.
    pub fn program(&self, copies: usize) -> (Program, Step, Limits, [usize; 2]) {
        let mut random = Random::new(0);
        let ops: Vec<OpKind> = (0..copies).map(|_| (self.build)(&mut random)).collect();
        let first = ops.into_iter().map(|op| random.ops.push(op).buffer.0).min().unwrap_or(0);
        // Ops at a program's end would run on the output rows only, and there are none.
        random.input(1);
        let program = random.ops.finish();
        let (mut sequences, mut step) =
            (Sequences::new(&program.cache, self.sequences, self.depth + self.rows, 0), Step::default());
        for sequence in 0..self.sequences {
            let tokens: Vec<_> = (0..self.rows).map(|row| Token(((sequence + row) % TOKENS) as u32)).collect();
            sequences.rewind(sequence, self.depth);
            sequences.extend(&mut step, sequence, &tokens, 0);
        }
        let limits = sequences.limits(step.tokens.len(), 1, self.cache_type);
        (program, step, limits, [first, first + copies])
    }

    /// The median time of one copy, with enough copies to touch `rotation` bytes.
    pub fn measure(&self, device: &dyn Device, rotation: usize, repetitions: u32) -> Result<Timing> {
        let mut built = self.program(1);
        let work = Work::of(&built.0.ops[built.3[0]], &built.0, &built.1, self.cache_type);
        // A copy may own much more than a step touches, as a stack of experts does.
        let owned = placement::footprint(&built.0, &built.2) as usize;
        let copies = ((rotation as f64 / work.bytes).ceil() as usize).min(8 * rotation / owned).clamp(1, MAX_COPIES);
        if copies > 1 {
            built = self.program(copies);
        }
        let (program, step, limits, cuts) = built;
        let mut backend = placement::load(device, &program, &limits)?;
        fill_pools(&mut *backend, &program, &limits)?;
        let run = |_| Ok(backend.profile(&step, &cuts)?[0].as_secs_f64() / copies as f64);
        let mut samples = (0..=repetitions).map(run).collect::<Result<Vec<_>>>()?;
        Ok(Timing { name: self.name.clone(), seconds: median(samples.split_off(1)), work })
    }
}

/// Pages that were never written might all be one page of zeros. These bytes are modest numbers in every cache type.
fn fill_pools(backend: &mut dyn Backend, program: &Program, limits: &Limits) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    for (group, &pages) in limits.pages.iter().enumerate() {
        let bytes: Vec<u8> =
            (0..program.cache.page_bytes(group, limits.cache_type)).map(|_| rng.u8(0x10..0x20)).collect();
        (0..pages as u32).try_for_each(|page| backend.write_pages(group, &[PageId(page)], &bytes))?;
    }
    Ok(())
}

pub fn all() -> Vec<Kernel> {
    use DType::*;
    let popular = [F16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4];
    let mut kernels: Vec<_> = DType::ALL.iter().map(|&dtype| matmul(dtype, 1, [HIDDEN, WIDTH], false)).collect();
    for rows in [8, 512] {
        kernels.extend(popular.map(|dtype| matmul(dtype, rows, [HIDDEN, WIDTH], false)));
    }
    kernels.push(matmul(Q4_K, 64, [HIDDEN, WIDTH], false));
    for rows in [1, 8, 64, 512] {
        let shapes = [([WIDTH, WIDTH], false), ([WIDTH, HIDDEN], false), ([HIDDEN, WIDTH], true)];
        kernels.extend(shapes.map(|(shape, gated)| matmul(Q4_K, rows, shape, gated)));
        kernels.push(experts(rows));
    }
    kernels.push(Kernel::new("matmul Q4_K 5120x4096 beside Q6_K 1024x4096, norm", 1, [WIDTH], |r, [x]| {
        let parts = [(Q4_K, 5120), (Q6_K, 1024)].map(|(dtype, rows)| r.linear(dtype, 1, rows, WIDTH, false)).into();
        OpKind::Matmul(Matmul { x, norm: Some(r.rms(WIDTH)), parts, glu: None, scale: 1.0, residual: None })
    }));
    let q8 = CacheType { k: Q8_0, v: Q8_0 };
    kernels.extend([1, 8].map(|sequences| attend([32, 8, 128], sequences, 1, 1000, CacheType::F16)));
    kernels.extend([CacheType::F16, q8].map(|types| attend([32, 8, 128], 1, 1, 32_000, types)));
    kernels.extend([[32, 8, 64], [16, 4, 256]].map(|heads| attend(heads, 1, 1, 32_000, CacheType::F16)));
    kernels.extend([0, 8000].map(|depth| attend([32, 8, 128], 1, 512, depth, CacheType::F16)));
    for rows in [1, 512] {
        kernels.extend(small_ops(rows));
        kernels.extend([scan("mamba", rows), scan("mamba2", rows), scan("deltanet", rows)]);
    }
    kernels.push(scan("deltanet", 8192));
    kernels
}

fn matmul(dtype: DType, rows: usize, [outputs, inputs]: [usize; 2], gated: bool) -> Kernel {
    let name = format!("matmul {dtype} {outputs}x{inputs}{}", if gated { " twice, norm, GLU" } else { "" });
    Kernel::new(name, rows, [inputs], move |r, [x]| {
        let parts = (0..=u8::from(gated)).map(|_| r.linear(dtype, 1, outputs, inputs, false)).collect();
        let (norm, glu) = (gated.then(|| r.rms(inputs)), gated.then_some(Glu::Silu));
        OpKind::Matmul(Matmul { x, norm, parts, glu, scale: 1.0, residual: None })
    })
}

fn experts(rows: usize) -> Kernel {
    Kernel::new("experts Q4_K 8 of 128, 768x2048", rows, [2048, 128], |r, [x, logits]| {
        let route = r.ops.push(OpKind::Route(Route { logits, top_k: 8, expert_scale: None }));
        let [gate, up, down] =
            [[768, 2048], [768, 2048], [2048, 768]].map(|[m, n]| r.linear(DType::Q4_K, 128, m, n, false));
        OpKind::Experts(Experts { x, route, gate, up, down, glu: Glu::Silu, scale: 1.0, residual: None })
    })
}

fn attend(
    [heads, kv_heads, dim]: [usize; 3],
    sequences: usize,
    rows: usize,
    depth: usize,
    cache_type: CacheType,
) -> Kernel {
    let name = format!("attend {heads}/{kv_heads}x{dim} {}, {sequences} at depth {depth}", cache_type.k);
    let kernel = Kernel::new(name, rows, [heads * dim], move |r, [q]| {
        let layer = r.ops.kv_layer(None, kv_heads, dim);
        OpKind::Attend(Attend { q, heads, layer, scale: 0.1, soft_cap: None, sinks: None, gate: None })
    });
    Kernel { sequences, depth, cache_type, ..kernel }
}

fn small_ops(rows: usize) -> [Kernel; 9] {
    let embed = Kernel::new("embed Q4_K 4096", rows, [], |r, []| {
        OpKind::Embed(Embed { table: r.linear(DType::Q4_K, 1, TOKENS, WIDTH, false).weight, scale: 1.0 })
    });
    let norm = Kernel::new("norm 4096", rows, [WIDTH; 2], |r, [x, residual]| {
        OpKind::Norm(Norm { x, rms: r.rms(WIDTH), group: WIDTH, gate: None, residual: Some(residual), scale: 1.0 })
    });
    let rope = Kernel::new("rope_store 32/8x128", rows, [WIDTH, 1024, 1024], |r, [q, k, v]| {
        let rope = Rope { frequencies: r.vector(64, 0.0, 1.0), magnitude: 1.0, pairing: Pairing::Halves };
        let (layer, store) = (r.ops.kv_layer(None, 8, 128), Some(Store { k, v, k_norm: None, v_norm: None }));
        OpKind::RopeStore(RopeStore { q, q_stride: 128, heads: 32, q_norm: None, rope, layer, store })
    });
    let conv = Kernel::new("conv 8192x4", rows, [8192], |r, [x]| {
        let (weight, bias) = (r.vector(4 * x.width, -1.0, 1.0), r.vector(x.width, -1.0, 1.0));
        OpKind::Conv(Conv { x, taps: 4, weight, bias, state: r.ops.state(3 * x.width) })
    });
    let route = Kernel::new("route 10 of 512", rows, [512], |_, [logits]| {
        OpKind::Route(Route { logits, top_k: 10, expert_scale: None })
    });
    let glu = Kernel::new("elementwise GLU 4096", rows, [WIDTH; 2], |_, [gate, up]| {
        OpKind::Elementwise(Elementwise::Glu { glu: Glu::Gelu, gate, up })
    });
    let gated_add = Kernel::new("elementwise gated add 4096", rows, [WIDTH, WIDTH, 1], |_, [base, x, gate]| {
        OpKind::Elementwise(Elementwise::GatedAdd { base, x, gate })
    });
    let concat = Kernel::new("elementwise concat 2x4096", rows, [WIDTH; 2], |_, [left, right]| {
        OpKind::Elementwise(Elementwise::Concat { left, right })
    });
    let soft_cap = Kernel::new("elementwise soft cap 4096", rows, [WIDTH], |_, [x]| {
        OpKind::Elementwise(Elementwise::SoftCap { x, cap: 30.0 })
    });
    [embed, norm, rope, conv, route, glu, gated_add, concat, soft_cap]
}

fn scan(name: &'static str, rows: usize) -> Kernel {
    let [heads, head_dim, state_dim, groups] = match name {
        "mamba" => [8192, 1, 16, 1],
        "mamba2" => [128, 64, 128, 8],
        _ => [32, 128, 128, 16],
    };
    let inputs = [heads * head_dim, groups * state_dim, groups * state_dim, heads];
    Kernel::new(format!("scan {name} {heads}x{head_dim}x{state_dim}"), rows, inputs, move |r, [x, b, c, dt]| {
        let (kind, rates) = match name {
            "mamba" => (ScanKind::Mamba { skip: r.vector(heads, 0.0, 1.0), gate: x }, heads * state_dim),
            "mamba2" => (ScanKind::Mamba2 { skip: r.vector(heads, 0.0, 1.0) }, heads),
            _ => (ScanKind::DeltaNet { beta: dt, eps: 1e-6 }, heads),
        };
        let (a, dt_bias, state) =
            (r.vector(rates, -0.5, -0.01), r.vector(heads, -1.0, 0.0), r.ops.state(x.width * state_dim));
        OpKind::Scan(Scan {
            kind,
            x,
            b,
            c,
            dt,
            dt_bias,
            a,
            heads,
            head_dim,
            state_dim,
            groups,
            tiled_groups: false,
            state,
        })
    })
}
