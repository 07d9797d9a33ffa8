//! Cases of rotation and attention.

use super::*;

#[derive(Clone, Copy)]
struct Heads {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    rotated: usize,
    pairing: Pairing,
    window: Option<usize>,
    /// Norms, a temperature, a soft cap, sinks and a gate.
    extras: bool,
    /// Whether the pairs take their positions from all the axes.
    axes: bool,
    latent: bool,
}

impl Heads {
    fn new(heads: usize, kv_heads: usize, dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            dim,
            rotated: dim,
            pairing: Pairing::Halves,
            window: None,
            extras: false,
            axes: false,
            latent: false,
        }
    }

    fn rope(self) -> Rope {
        let pairs = 0..self.rotated / 2;
        let frequencies = pairs.clone().map(|pair| 1e4_f32.powf(-2.0 * pair as f32 / self.rotated as f32)).collect();
        let axes = self.axes.then(|| pairs.map(|pair| (pair % AXES) as f32).collect());
        Rope { frequencies, axes, magnitude: 1.2, pairing: self.pairing }
    }

    /// The op, and the gate that lies between Q's heads.
    fn rope_store(self, r: &mut Random) -> (RopeStore, Option<(View, usize)>) {
        let Self { heads, kv_heads, dim, extras, .. } = self;
        // Another layer comes first, so that this one does not start its page.
        r.ops.kv_layer(self.window, 1, 32);
        let layer = r.ops.add_layer(self.window, KvLayer { latent: self.latent, ..KvLayer::new(kv_heads, dim) });
        let q_stride = if extras { 2 * dim } else { dim };
        let widths = [heads * q_stride, kv_heads * dim, kv_heads * dim];
        let [q, k, v] = if extras { r.inset(widths.iter().sum()) } else { r.input(widths.iter().sum()) }.split(widths);
        let [q_norm, k_norm, v_norm] = [(); 3].map(|()| extras.then(|| r.rms(dim)));
        let rope = self.rope();
        let store = Some(Store { k, v, k_norm, v_norm });
        let temperature = extras.then_some(Temperature { slope: 0.05, period: 16 });
        let gate = extras.then(|| (q.columns(dim, q.width - dim), q_stride));
        (RopeStore { q, q_stride, heads, q_norm, rope, temperature, layer, store }, gate)
    }
}

fn attend(label: &str, steps: &[&[usize]], shape: Heads) -> Case {
    let Heads { heads, kv_heads, dim, extras, .. } = shape;
    Case::new(format!("attend {heads}/{kv_heads}x{dim} {label}"), HALF, steps, move |r| {
        let (rope_store, gate) = shape.rope_store(r);
        let layer = rope_store.layer;
        let q = r.ops.push(OpKind::RopeStore(rope_store));
        let soft_cap = extras.then_some(3.0);
        let sinks = extras.then(|| r.vector(heads, -1.0, 3.0));
        OpKind::Attend(Attend { soft_cap, sinks, gate, ..Attend::new(q, heads, layer, (dim as f32).sqrt().recip()) })
    })
}

fn self_attend(shape: Heads, reach: Option<usize>, steps: &[&[usize]]) -> Case {
    let Heads { heads, kv_heads, dim, extras, .. } = shape;
    let label = reach.map_or(String::new(), |reach| format!(", reach {reach}"));
    Case::new(format!("self_attend {heads}/{kv_heads}x{dim}{label}"), HALF, steps, move |r| {
        let widths = [heads * dim, kv_heads * dim, kv_heads * dim];
        let [q, k, v] = r.input(widths.iter().sum()).split(widths);
        let [q_norm, k_norm] = [(); 2].map(|()| extras.then(|| r.rms(dim)));
        let keys = Store { k, v, k_norm, v_norm: None };
        let scale = (dim as f32).sqrt().recip();
        OpKind::SelfAttend(SelfAttend { q, keys, q_norm, rope: shape.rope(), head_dim: dim, scale, reach })
    })
}

/// A second attention to the same layer, which runs on the output rows alone.
fn on_outputs(shape: Heads) -> Case {
    let Heads { heads, kv_heads, dim, .. } = shape;
    Case::new(format!("attend {heads}/{kv_heads}x{dim} on the output rows"), HALF, RAGGED, move |r| {
        let (first, _) = shape.rope_store(r);
        let layer = first.layer;
        let q = r.ops.push(OpKind::RopeStore(first.clone()));
        let q = r.ops.push(OpKind::RopeStore(RopeStore { q, store: None, ..first }));
        OpKind::Attend(Attend { reach: Some(0), ..Attend::new(q, heads, layer, (dim as f32).sqrt().recip()) })
    })
}

/// Scores that lie tens apart, so that the running maximum keeps moving.
fn peaked() -> Case {
    Case::new("attend 2/1x64 peaked", INT8, &[&[200, 3], &[1, 1], &[1]], |r| {
        let (op, _) = Heads::new(2, 1, 64).rope_store(r);
        let layer = op.layer;
        let q = r.ops.push(OpKind::RopeStore(op));
        OpKind::Attend(Attend::new(q, 2, layer, 1.0))
    })
}

pub fn all() -> Vec<Case> {
    let base = Heads::new(6, 2, 64);
    let far = |label: &str, shape: Heads, store: bool| {
        let build = move |r: &mut Random| {
            let (op, _) = shape.rope_store(r);
            OpKind::RopeStore(RopeStore { store: op.store.filter(|_| store), ..op })
        };
        Case { first_position: 500_000, ..Case::new(format!("rope_store {label}"), HALF, ROWS, build) }
    };
    let quantised = |k, v| Case {
        cache_type: CacheType { k, v },
        tolerance: INT8,
        ..attend(&format!("cache {k} {v}"), RAGGED, Heads { window: Some(50), ..base })
    };
    vec![
        far("adjacent", Heads { pairing: Pairing::Adjacent, ..base }, true),
        far("partial, norms, Q only", Heads { rotated: 16, extras: true, ..base }, false),
        attend("adjacent", RAGGED, Heads { pairing: Pairing::Adjacent, ..base }),
        attend("no rotation", SHORT, Heads { rotated: 0, ..Heads::new(3, 3, 80) }),
        attend("partial", SHORT, Heads { rotated: 32, pairing: Pairing::Adjacent, ..Heads::new(2, 1, 96) }),
        attend("ragged", RAGGED, Heads::new(7, 1, 128)),
        attend("norms, cap, sinks, gate", RAGGED, Heads { extras: true, rotated: 16, window: Some(33), ..base }),
        attend("window of 1", SHORT, Heads { window: Some(1), ..Heads::new(2, 1, 32) }),
        attend("window of 7", RAGGED, Heads { window: Some(7), ..Heads::new(2, 2, 16) }),
        attend("gate", SHORT, Heads { extras: true, rotated: 64, ..Heads::new(6, 1, 256) }),
        attend("wide", SHORT, Heads::new(8, 1, 512)),
        attend("many heads", SHORT, Heads::new(20, 1, 64)),
        attend("long", LONG, Heads::new(2, 1, 64)),
        attend("long", LONG, Heads::new(1, 1, 256)),
        attend("long window, sinks", LONG, Heads { window: Some(270), extras: true, ..Heads::new(1, 1, 64) }),
        Case { bidirectional: true, ..attend("bidirectional", RAGGED, Heads { window: Some(40), ..base }) },
        Case { bidirectional: true, ..attend("bidirectional", LONG, Heads::new(1, 1, 80)) },
        Case {
            cache_type: CacheType { k: DType::Q8_0, v: DType::Q8_0 },
            tolerance: INT8,
            ..attend("cache Q8_0, drafts", &[&[130], &[8, 7]], Heads::new(5, 1, 160))
        },
        Case {
            cache_type: CacheType { k: DType::Q8_0, v: DType::Q8_0 },
            tolerance: INT8,
            ..attend("cache Q8_0, split", &[&[150], &[1, 1]], Heads::new(2, 1, 256))
        },
        attend("split, many heads", &[&[135], &[1, 1]], Heads::new(9, 1, 64)),
        peaked(),
        on_outputs(Heads { window: Some(33), ..base }),
        on_outputs(Heads::new(2, 1, 80)),
        far("three axes", Heads { axes: true, ..base }, true),
        attend("three axes", SHORT, Heads { axes: true, pairing: Pairing::Adjacent, ..base }),
        attend("latent", RAGGED, Heads { latent: true, rotated: 16, ..Heads::new(4, 1, 96) }),
        attend("latent", SHORT, Heads { latent: true, rotated: 64, ..Heads::new(3, 1, 576) }),
        Case {
            cache_type: CacheType { k: DType::Q8_0, v: DType::F16 },
            tolerance: INT8,
            ..attend("latent, cache Q8_0", SHORT, Heads { latent: true, rotated: 32, ..Heads::new(2, 1, 64) })
        },
        self_attend(Heads { rotated: 0, ..Heads::new(3, 3, 32) }, None, RAGGED),
        self_attend(Heads { extras: true, ..base }, Some(4), RAGGED),
        self_attend(Heads::new(1, 1, 64), Some(64), &[&[200, 3]]),
        quantised(DType::Q8_0, DType::Q8_0),
        quantised(DType::Q8_0, DType::F16),
        quantised(DType::F16, DType::Q8_0),
        quantised(DType::Q4_0, DType::BF16),
        quantised(DType::BF16, DType::Q4_0),
        Case {
            cache_type: CacheType { k: DType::Q4_0, v: DType::Q4_0 },
            tolerance: INT8,
            ..attend("cache Q4_0, split", &[&[150], &[1, 1]], Heads::new(2, 1, 128))
        },
        Case {
            cache_type: CacheType { k: DType::Q4_0, v: DType::F16 },
            tolerance: INT8,
            ..attend("latent, cache Q4_0", SHORT, Heads { latent: true, rotated: 32, ..Heads::new(2, 1, 96) })
        },
    ]
}
