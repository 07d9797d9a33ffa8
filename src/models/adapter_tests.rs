//! Adapters that are applied row by row, against the same adapters merged into the weights.

use std::collections::BTreeMap;

use super::{Extras, Model};
use crate::Token;
use crate::backend::Device;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::gguf::{Gguf, Tensor, Value, Writer};
use crate::program::{CacheType, Program, Step};
use crate::quant::DType;
use crate::testing::fixture;

const ALPHA: f32 = 4.0;

/// For each matrix, its `A` and its `B`.
type Pairs = BTreeMap<String, [Tensor; 2]>;

fn tensor(name: String, dims: &[usize], values: &[f32]) -> Tensor {
    Tensor { name, dtype: DType::F32, dims: dims.into(), data: bytemuck::cast_slice(values).to_vec().into() }
}

fn file<'a>(keys: impl IntoIterator<Item = (&'a str, Value)>, tensors: &[Tensor]) -> Gguf {
    let mut writer = Writer::new();
    for (key, value) in keys {
        writer.set(key, value);
    }
    for tensor in tensors {
        writer.declare(&tensor.name, tensor.dtype, &tensor.dims).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    writer.save(file.path(), |data| tensors.iter().try_for_each(|tensor| data.write(&tensor.data))).unwrap();
    Gguf::open(file.path()).unwrap()
}

fn pair(base: &Tensor, rank: usize, rng: &mut fastrand::Rng) -> [Tensor; 2] {
    let [cols, rows] = [base.dims[0], base.dims[1]];
    let shapes =
        if base.name == "token_embd.weight" { [[rank, rows], [rank, cols]] } else { [[cols, rank], [rank, rows]] };
    let mut half = |suffix: &str, dims: [usize; 2]| {
        let values: Vec<f32> = (0..dims[0] * dims[1]).map(|_| 0.1 * (rng.f32() - 0.5)).collect();
        tensor(format!("{}.{suffix}", base.name), &dims, &values)
    };
    [half("lora_a", shapes[0]), half("lora_b", shapes[1])]
}

/// Adapts most matrices, each with a rank of its own. A tied embedding cannot be merged, since the head would change.
fn random_pairs(model: &Gguf, seed: u64) -> Pairs {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut pairs = Pairs::new();
    for base in model.tensors().iter().filter(|base| base.dims.len() == 2 && base.dtype == DType::F16) {
        let is_tied = base.name == "token_embd.weight" && model.tensor("output.weight").is_none();
        if !is_tied && !base.name.starts_with("per_layer_token") && rng.u8(..4) > 0 {
            pairs.insert(base.name.clone(), pair(base, rng.usize(1..8), &mut rng));
        }
    }
    pairs
}

fn adapter(architecture: &str, tensors: &[Tensor]) -> (String, Gguf) {
    let keys = [
        ("general.architecture", architecture.into()),
        ("adapter.type", "lora".into()),
        ("adapter.lora.alpha", ALPHA.into()),
    ];
    ("mine.gguf".into(), file(keys, tensors))
}

fn merged(model: &Gguf, adapters: &[Pairs], scales: &[f32]) -> Gguf {
    let merge = |base: &Tensor| {
        let mut values = base.floats();
        for (pairs, scale) in adapters.iter().zip(scales) {
            let Some([a, b]) = pairs.get(&base.name) else { continue };
            let rank = b.dims[0];
            let cols = base.dims[0];
            let [a, b] = [a, b].map(Tensor::floats);
            for (index, value) in values.iter_mut().enumerate() {
                let row = index / cols;
                let col = index % cols;
                let term = |r: usize| match &base.name[..] {
                    "token_embd.weight" => a[row * rank + r] * b[col * rank + r],
                    _ => b[row * rank + r] * a[r * cols + col],
                };
                *value += scale * ALPHA / rank as f32 * (0..rank).map(term).sum::<f32>();
            }
        }
        if base.dtype == DType::F16 { tensor(base.name.clone(), &base.dims, &values) } else { base.clone() }
    };
    let tensors: Vec<_> = model.tensors().iter().map(merge).collect();
    file(model.metadata().map(|(key, value)| (key, value.clone())), &tensors)
}

/// The same prompt once for each of `scales`, in one step.
fn logits(program: &Program, scales: &[[f32; 2]]) -> Vec<f32> {
    let mut sequences = Sequences::new(&program.cache, scales.len(), 5, 0);
    let mut step = Step::default();
    for sequence in 0..scales.len() {
        sequences.extend(&mut step, sequence, &[300, 411, 7, 592, 333].map(Token), 1);
    }
    if program.inputs().count() > 0 {
        step.set_adapters(scales.iter().map(|scales| &scales[..]));
    }
    let limits = sequences.limits(step.tokens.len(), scales.len(), CacheType::F16);
    Reference::new().load(program, &limits).unwrap().run(&step).unwrap().to_vec()
}

fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
fn rows_with_different_scales_equal_their_merged_models() {
    let scales = [[0.0, 0.0], [1.0, 0.0], [0.5, -1.5]];
    for name in ["llama", "qwen3", "gemma3", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "qwen35"] {
        let model = Gguf::open(&fixture(&format!("{name}.gguf"))).unwrap();
        let architecture: String = model.req("general.architecture").unwrap();
        let pairs = [1, 2].map(|seed| random_pairs(&model, seed));
        let adapters = pairs
            .each_ref()
            .map(|pairs| adapter(&architecture, &pairs.values().flatten().cloned().collect::<Vec<_>>()));
        let adapted = Model::with(&model, &Extras { adapters: &adapters, ..Extras::default() }).unwrap().program;
        let expected =
            scales.map(|scales| logits(&Model::new(&merged(&model, &pairs, &scales)).unwrap().program, &[scales]));
        assert!(largest_difference(&expected[0], &expected[1]) > 0.2, "{name}: the adapter does too little");
        let found = logits(&adapted, &scales);
        let difference = largest_difference(&found, &expected.concat());
        assert!(difference < 0.02, "{name}: {difference}");
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let open = |name: &str| Gguf::open(&fixture(name)).unwrap();
    let model = open("llama.gguf");
    let rng = &mut fastrand::Rng::with_seed(1);
    let base = model.tensor("blk.0.attn_q.weight").unwrap();
    let good = pair(base, 2, rng);
    let narrower = Tensor { dims: vec![32, base.dims[1]], ..base.clone() };
    let deeper = Tensor { name: "blk.9.attn_q.weight".into(), ..base.clone() };
    let refusals = [
        (adapter("qwen3", &good), "is for \"qwen3\" models"),
        (adapter("llama", &pair(&narrower, 2, rng)), "made for this model"),
        (adapter("llama", &pair(&deeper, 2, rng)), "has no tensor blk.9"),
        (adapter("llama", &good[..1]), "has no partner"),
        (adapter("llama", std::slice::from_ref(base)), "not part of a low-rank pair"),
        (("mine.gguf".into(), open("llama.gguf")), "not a LoRA adapter"),
    ];
    for (adapter, words) in refusals {
        let error =
            Model::with(&model, &Extras { adapters: &[adapter], ..Extras::default() }).err().unwrap().to_string();
        assert!(error.contains(words) && error.contains("mine.gguf"), "{error}");
    }
}
