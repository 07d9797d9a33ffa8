//! Cases of sparse attention, and of the ops that make and choose its blocks.

use super::*;

/// Past a block of 128 cells, in prefill and in decode, with more rows than are scored at once.
const BLOCKS: &[&[usize]] = &[&[3], &[135, 2], &[1, 1], &[117, 0, 30], &[1, 5, 1], &[1]];

fn rope(pairs: usize, pairing: Pairing) -> Rope {
    let frequencies = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    Rope { frequencies, axes: None, magnitude: 1.1, pairing }
}

fn compress(width: usize, block: usize, overlaps: bool, has_scores: bool) -> Case {
    Case::new(format!("compress {width} by {block}"), EXACT, BLOCKS, move |r| {
        let x = r.inset(if overlaps { 2 * width } else { width });
        let scores = has_scores.then(|| r.inset(x.width));
        let bias = r.vector(block * x.width, -3.0, 3.0);
        r.ops.state(7);
        OpKind::Compress(Compress { x, scores, bias, block, overlaps, state: r.ops.state(2 * x.width) })
    })
}

/// In a new layer, which another comes before.
fn store_blocks(r: &mut Random, dim: usize, block: usize, rope: Rope, has_norm: bool) -> StoreBlocks {
    r.ops.kv_layer(None, 1, 32);
    let layer = r.ops.add_layer(None, KvLayer::latent(dim, block));
    StoreBlocks { x: r.inset(dim), norm: has_norm.then(|| r.rms(dim)), rope, layer }
}

/// Without a norm or a rotation, every device stores the same entries. There are few different ones, so scores tie.
fn select_blocks(heads: usize, dim: usize, block: usize, count: usize, steps: &[&[usize]]) -> Case {
    Case::new(format!("select_blocks {count} by {heads}x{dim}"), 1e-6, steps, move |r| {
        let store = store_blocks(r, dim, block, rope(0, Pairing::Halves), false);
        let layer = store.layer;
        r.ops.push(OpKind::StoreBlocks(store));
        let weights = (heads > 4).then(|| r.inset(heads));
        OpKind::SelectBlocks(SelectBlocks { q: r.inset(heads * dim), heads, weights, layer, count })
    })
}

/// `window` is for attention beside a compressed layer. Without `count`, every block is read.
fn attend(heads: usize, shape: KvLayer, block: usize, count: Option<usize>, window: Option<usize>) -> Case {
    let KvLayer { kv_heads, head_dim: dim, .. } = shape;
    let kind = if window.is_some() { "compressed" } else { "sparse" };
    Case::new(format!("attend {heads}/{kv_heads}x{dim} {kind} by {block}"), HALF, BLOCKS, move |r| {
        let compressed = window.map(|_| {
            let store = store_blocks(r, dim, block, rope(dim / 4, Pairing::Adjacent), true);
            let layer = store.layer;
            r.ops.push(OpKind::StoreBlocks(store));
            layer
        });
        let layer = r.ops.add_layer(window, shape);
        let [q, k, v] = r.input((heads + 2 * kv_heads) * dim).split([heads * dim, kv_heads * dim, kv_heads * dim]);
        let store = Some(Store { k, v, k_norm: None, v_norm: None });
        let rope = rope(8, Pairing::Halves);
        let rotation = RopeStore { q, q_stride: dim, heads, q_norm: None, rope, temperature: None, layer, store };
        let chosen = count.map(|count| r.indices(count, 60));
        let gate = window.is_none().then(|| (r.inset(heads * dim), dim));
        let sinks = window.map(|_| r.vector(heads, -1.0, 3.0));
        let plain = Attend::new(r.ops.push(OpKind::RopeStore(rotation)), heads, layer, (dim as f32).sqrt().recip());
        OpKind::Attend(Attend { gate, sinks, sparse: Some(Sparse { block, chosen, compressed }), ..plain })
    })
}

pub fn all() -> Vec<Case> {
    let stored = |(dim, block, pairs, pairing): (usize, usize, usize, Pairing)| {
        Case::new(format!("store_blocks {dim} by {block}"), EXACT, BLOCKS, move |r| {
            OpKind::StoreBlocks(store_blocks(r, dim, block, rope(pairs, pairing), true))
        })
    };
    let quantised = |case: Case, k, v| Case {
        name: format!("{} {k} {v}", case.name),
        tolerance: INT8,
        cache_type: CacheType { k, v },
        ..case
    };
    // From random pages, so deep that the lists are split.
    let deep = |case: Case| Case {
        name: format!("{} deep", case.name),
        steps: vec![vec![1], vec![2, 1], vec![5, 9]],
        depths: vec![2500, 700],
        ..case
    };
    vec![
        compress(75, 4, false, false),
        compress(144, 4, true, true),
        compress(32, 128, false, true),
        stored((80, 4, 16, Pairing::Halves)),
        stored((512, 128, 256, Pairing::Adjacent)),
        select_blocks(4, 128, 4, 9, BLOCKS),
        select_blocks(11, 48, 2, 40, BLOCKS),
        deep(select_blocks(64, 128, 4, 512, &[])),
        attend(6, KvLayer::new(2, 48), 4, Some(9), None),
        quantised(attend(2, KvLayer::new(1, 64), 2, Some(9), None), DType::Q8_0, DType::BF16),
        attend(2, KvLayer::latent(64, 1), 128, None, Some(40)),
        quantised(attend(2, KvLayer::latent(64, 1), 4, Some(12), Some(40)), DType::Q8_0, DType::Q8_0),
        deep(attend(24, KvLayer::new(2, 256), 4, Some(130), None)),
        deep(attend(20, KvLayer::latent(512, 1), 4, Some(200), Some(128))),
        quantised(deep(attend(3, KvLayer::latent(576, 1), 4, Some(70), None)), DType::Q4_0, DType::Q4_0),
    ]
}
