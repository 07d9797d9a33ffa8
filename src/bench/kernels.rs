//! Each kernel alone, at the shapes of 8B-class models.
//!
//! A program holds several copies of one op, each with its own inputs and weights or cache, so that they come from memory
//! and not from the device's last cache. The device times the whole run of copies.

use super::Work;
use super::statistics::median;
use crate::backend::sequences::Sequences;
use crate::backend::{Ceilings, Device, Limits};
use crate::check::cases::plain;
use crate::check::random::{Random, TOKENS, fill_pools};
use crate::check::self_test::{self, Size};
use crate::error::Result;
use crate::program::*;
use crate::quant::DType;
use crate::{Token, placement};

const WIDTH: usize = 4096;
const HIDDEN: usize = 14_336;
/// Heads, their size, that of the state, and groups.
const DELTA_NET: [usize; 4] = [32, 128, 128, 16];
/// Enough copies of a small op that the timer's own cost is lost in them.
const MAX_COPIES: usize = 32;

/// Adds the inputs of one copy of an op to a program, and gives back that copy.
type Build = dyn Fn(&mut Random) -> OpKind;

pub struct Kernel {
    pub name: String,
    pub sequences: usize,
    /// The rows of each sequence, and the cells before them.
    pub rows: usize,
    pub depth: usize,
    pub cache_type: CacheType,
    build: Box<Build>,
}

#[derive(serde::Serialize)]
pub struct Timing {
    pub name: String,
    /// The median of `samples`.
    pub seconds: f64,
    pub samples: Vec<f64>,
    #[serde(flatten)]
    pub work: Work,
    /// Whether it multiplies by quantised weights.
    pub quantised: bool,
}

impl Timing {
    /// Of the bandwidth, and of the arithmetic of its kind.
    pub fn shares(&self, ceilings: &Ceilings) -> [f64; 2] {
        let peak = if self.quantised { ceilings.operations_per_second } else { ceilings.float_operations_per_second };
        [self.work.bytes / self.seconds / ceilings.bytes_per_second, self.work.operations / self.seconds / peak]
    }
}

impl Kernel {
    /// `inputs` are the widths of the views that `op` is given.
    pub fn new<const N: usize>(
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
        self.program_after_reading(0, copies)
    }

    /// The same, with a product over `bytes` of weights between the inputs and the copies, to empty the caches.
    fn program_after_reading(&self, bytes: usize, copies: usize) -> (Program, Step, Limits, [usize; 2]) {
        let mut random = Random::new(0);
        let ops: Vec<OpKind> = (0..copies).map(|_| (self.build)(&mut random)).collect();
        if bytes > 0 {
            let all = random.input(WIDTH);
            let x = random.ops.push(OpKind::GatherRows(all));
            let rows = bytes.div_ceil(4 * WIDTH);
            let weight = random.named(DType::F32, rows, WIDTH, vec![vec![0x3C; 4 * rows * WIDTH].into()]);
            random.ops.push(OpKind::Matmul(plain(x, vec![Linear::new(weight)])));
        }
        let outputs: Vec<View> = ops.into_iter().map(|op| random.ops.push(op)).collect();
        let first = outputs[0].buffer.0;
        // An output that nothing reads would lend its memory to the next, which would then find it in a cache.
        for output in outputs {
            random.ops.push(OpKind::GatherRows(output));
        }
        // The program's own result is as small as it can be.
        random.input(1);
        let program = random.ops.finish();
        let (mut sequences, mut step) =
            (Sequences::new(&program.cache, self.sequences, self.depth + self.rows, 0), Step::default());
        for sequence in 0..self.sequences {
            let tokens: Vec<_> = (0..self.rows).map(|row| Token(((sequence + row) % TOKENS) as u32)).collect();
            sequences.rewind(sequence, self.depth);
            sequences.extend(&mut step, sequence, &tokens, usize::from(bytes > 0 && sequence == 0));
        }
        let limits = sequences.limits(step.tokens.len(), 1, self.cache_type);
        (program, step, limits, [first, first + copies])
    }

    /// Runs the op against the reference, as the self-test would.
    pub fn check(&self, device: &dyn Device) -> Result<()> {
        let (program, _, _, [op, _]) = self.program(1);
        let op = &program.ops[op].kind;
        let size = crate::check::self_test_size(device)?.unwrap_or(Size::Full);
        for case in self_test::cases(device, &program, self.cache_type, size) {
            if case.name.starts_with(op.name()) {
                case.run(device)?;
            }
        }
        // What a rotation stores shows only in the attention after it.
        if let OpKind::RopeStore(_) = op {
            for case in crate::check::all().iter().filter(|case| case.name.starts_with("attend 6/2x64")) {
                case.run(device, 1)?;
            }
        }
        Ok(())
    }

    /// The time of one copy on each device, with enough copies to touch `rotation` bytes. The devices take turns.
    pub fn measure(&self, devices: &[&dyn Device], rotation: usize, repetitions: u32) -> Result<Vec<Timing>> {
        let (program, step, limits, [op, _]) = self.program(1);
        let op = &program.ops[op];
        let work = Work::of(op, &program, &step, self.cache_type);
        let is_product = !matches!(op.kind, OpKind::Embed(_));
        let quantised = is_product && op.kind.weights().iter().any(|weight| !weight.dtype.is_float());
        // A copy may own much more than a step touches, as a stack of experts does.
        let owned = placement::footprint(&program, &limits) as usize;
        let copies = ((rotation as f64 / work.bytes).ceil() as usize).min(8 * rotation / owned).clamp(1, MAX_COPIES);
        // Otherwise most of its bytes are inputs that were only just written, or are too few to displace each other.
        let streams_weights = is_product && !op.kind.weights().is_empty() && copies < MAX_COPIES;
        drop(program);
        let (program, step, limits, cuts) =
            self.program_after_reading(if streams_weights { 0 } else { rotation }, copies);
        let mut runs = Vec::new();
        for &device in devices {
            let mut backend = placement::load(device, &program, &limits)?;
            // Pages that were never written might all be one page of zeros.
            fill_pools(&mut *backend, &program, &limits, 1)?;
            backend.profile(&step, &cuts)?;
            runs.push((backend, Vec::new()));
        }
        for _ in 0..repetitions {
            for (backend, samples) in &mut runs {
                samples.push(backend.profile(&step, &cuts)?[0].as_secs_f64() / copies as f64);
            }
        }
        let timing = |samples: Vec<f64>| Timing {
            name: self.name.clone(),
            seconds: median(samples.clone()),
            samples,
            work,
            quantised,
        };
        Ok(runs.into_iter().map(|(_, samples)| timing(samples)).collect())
    }
}

pub fn all() -> Vec<Kernel> {
    use DType::*;
    let popular = [F16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4];
    let mut kernels: Vec<_> = DType::ALL.iter().map(|&dtype| matmul(dtype, 1, [HIDDEN, WIDTH], false)).collect();
    for rows in [8, 512] {
        kernels.extend(popular.map(|dtype| matmul(dtype, rows, [HIDDEN, WIDTH], false)));
    }
    kernels.push(matmul(Q4_K, 64, [HIDDEN, WIDTH], false));
    for rows in [1, 8, 16, 64, 512] {
        let shapes = [([WIDTH, WIDTH], false), ([WIDTH, HIDDEN], false), ([HIDDEN, WIDTH], true)];
        kernels.extend(shapes.map(|(shape, gated)| matmul(Q4_K, rows, shape, gated)));
        kernels.push(experts(Q4_K, rows, [8, 128], [768, 2048]));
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
        kernels.extend([scan("mamba", rows, [8192, 1, 16, 1]), scan("mamba2", rows, [128, 64, 128, 8])]);
        kernels.push(scan("deltanet", rows, DELTA_NET));
    }
    kernels.push(scan("deltanet", 8192, DELTA_NET));
    kernels
}

pub fn matmul(dtype: DType, rows: usize, [outputs, inputs]: [usize; 2], gated: bool) -> Kernel {
    let name = format!("matmul {dtype} {outputs}x{inputs}{}", if gated { " twice, norm, GLU" } else { "" });
    Kernel::new(name, rows, [inputs], move |r, [x]| {
        let parts = (0..=u8::from(gated)).map(|_| r.linear(dtype, 1, outputs, inputs, false)).collect();
        let norm = gated.then(|| r.rms(inputs));
        let glu = gated.then_some(Glu::Silu);
        OpKind::Matmul(Matmul { x, norm, parts, glu, scale: 1.0, residual: None })
    })
}

pub fn experts(dtype: DType, rows: usize, [top_k, count]: [usize; 2], [hidden, width]: [usize; 2]) -> Kernel {
    Kernel::new(
        format!("experts {dtype} {top_k} of {count}, {hidden}x{width}"),
        rows,
        [width, count],
        move |r, [x, logits]| {
            let route = r.ops.push(OpKind::Route(Route::softmax(logits, top_k)));
            let [gate, up] = [(); 2].map(|()| r.linear(dtype, count, hidden, width, false));
            let down = r.linear(dtype, count, width, hidden, false);
            OpKind::Experts(Experts {
                x,
                route,
                unit: ExpertUnit::Gated(gate, Glu::Silu),
                up,
                down,
                scale: 1.0,
                residual: None,
            })
        },
    )
}

pub fn attend(
    [heads, kv_heads, dim]: [usize; 3],
    sequences: usize,
    rows: usize,
    depth: usize,
    cache_type: CacheType,
) -> Kernel {
    let name = format!("attend {heads}/{kv_heads}x{dim} {}, {sequences} at depth {depth}", cache_type.k);
    let kernel = Kernel::new(name, rows, [heads * dim], move |r, [q]| {
        let layer = r.ops.kv_layer(None, kv_heads, dim);
        OpKind::Attend(Attend::new(q, heads, layer, 0.1))
    });
    Kernel { sequences, depth, cache_type, ..kernel }
}

fn small_ops(rows: usize) -> [Kernel; 9] {
    let embed = Kernel::new("embed Q4_K 4096", rows, [], |r, []| {
        OpKind::Embed(Embed::new(r.linear(DType::Q4_K, 1, TOKENS, WIDTH, false).weight, 1.0))
    });
    let norm = Kernel::new("norm 4096", rows, [WIDTH; 2], |r, [x, residual]| {
        OpKind::Norm(Norm { residual: Some(residual), ..Norm::new(x, r.rms(WIDTH)) })
    });
    let rope = Kernel::new("rope_store 32/8x128", rows, [WIDTH, 1024, 1024], |r, [q, k, v]| {
        let rope = Rope { frequencies: r.vector(64, 0.0, 1.0), axes: None, magnitude: 1.0, pairing: Pairing::Halves };
        let layer = r.ops.kv_layer(None, 8, 128);
        let store = Some(Store { k, v, k_norm: None, v_norm: None });
        OpKind::RopeStore(RopeStore {
            q,
            q_stride: 128,
            heads: 32,
            q_norm: None,
            rope,
            temperature: None,
            layer,
            store,
        })
    });
    let conv = Kernel::new("conv 8192x4", rows, [8192], |r, [x]| {
        let weight = r.vector(4 * x.width, -1.0, 1.0);
        let bias = r.vector(x.width, -1.0, 1.0);
        OpKind::Conv(Conv { x, taps: 4, weight, bias, activation: Activation::Silu, state: r.ops.state(3 * x.width) })
    });
    let route = Kernel::new("route 10 of 512", rows, [512], |_, [logits]| OpKind::Route(Route::softmax(logits, 10)));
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

pub fn scan(name: &'static str, rows: usize, [heads, head_dim, state_dim, groups]: [usize; 4]) -> Kernel {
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
