//! The reference models, rewritten as other converters write them, and with other RoPE settings.

use std::fs;

use serde::Deserialize;
use tempfile::NamedTempFile;

use super::Model;
use crate::backend::cpu::Cpu;
use crate::check::model::{Feed, Recorded, Trial};
use crate::gguf::{Gguf, Tensor, Value, Writer};
use crate::testing::fixture;

struct Variant {
    keys: Vec<(String, Value)>,
    tensors: Vec<Tensor>,
    record: Recorded,
}

impl Variant {
    fn of(model: &str) -> Self {
        let path = fixture(&format!("{model}.gguf"));
        let gguf = Gguf::open(&path).unwrap();
        let keys = gguf.metadata().map(|(key, value)| (key.into(), value.clone())).collect();
        Self { keys, tensors: gguf.tensors().to_vec(), record: Recorded::beside(&path).unwrap() }
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys.push((key.into(), value.into()));
        self
    }

    fn without(mut self, suffixes: &[&str]) -> Self {
        for suffix in suffixes {
            assert_eq!(self.keys.extract_if(.., |(key, _)| key.ends_with(suffix)).count(), 1, "{suffix}");
        }
        self
    }

    /// Gives a llama file another architecture.
    fn renamed(mut self, architecture: &str) -> Self {
        for (key, _) in &mut self.keys {
            *key = key.strip_prefix("llama.").map_or(key.clone(), |rest| format!("{architecture}.{rest}"));
        }
        self.set("general.architecture", architecture)
    }

    fn write(&self) -> NamedTempFile {
        let file = NamedTempFile::with_suffix(" modèle.gguf").unwrap();
        let mut writer = Writer::new();
        for (key, value) in self.keys.iter() {
            writer.set(key, value.clone());
        }
        for tensor in self.tensors.iter() {
            writer.declare(&tensor.name, tensor.dtype, &tensor.dims).unwrap();
        }
        writer.save(file.path(), |data| self.tensors.iter().try_for_each(|tensor| data.write(&tensor.data))).unwrap();
        file
    }

    fn logprobs(&self) -> Vec<Vec<f32>> {
        let file = self.write();
        let Recorded { tokens, positions, .. } = &self.record;
        let mut trial = Trial::new(&Cpu::new(Some(1)).unwrap(), file.path(), tokens.len(), positions.len()).unwrap();
        trial.logprobs(tokens, positions, Feed::Whole).unwrap()
    }

    #[track_caller]
    fn assert_same_as(&self, model: &str) {
        assert!(self.logprobs() == Self::of(model).logprobs());
    }
}

#[test]
fn absent_keys_take_their_defaults() {
    Variant::of("llama").without(&["key_length", "value_length", "dimension_count"]).assert_same_as("llama");
    Variant::of("gemma3").without(&["freq_base_swa", "scaling.type"]).assert_same_as("gemma3");
    Variant::of("gpt-oss").without(&["yarn_truncate", "beta_fast", "beta_slow"]).assert_same_as("gpt-oss");
    Variant::of("qwen35").without(&["recurrent_layers", "full_attention_interval"]).assert_same_as("qwen35");
}

#[test]
fn a_size_may_be_given_for_each_layer_and_a_pattern_as_a_list_or_a_period() {
    const PATTERN: &str = "gemma3.attention.sliding_window_pattern";
    let sizes = Variant::of("gemma3").set("gemma3.attention.head_count", vec![4u32; 6]);
    sizes.set("gemma3.attention.head_count_kv", vec![2i32; 6]).assert_same_as("gemma3");
    Variant::of("gemma3").set(PATTERN, vec![true, true, true, true, true, false]).assert_same_as("gemma3");
    let by_period = Variant::of("gemma3").set(PATTERN, 2u32).logprobs();
    assert!(by_period == Variant::of("gemma3").set(PATTERN, [true, false].repeat(3)).logprobs());
    assert!(by_period != Variant::of("gemma3").logprobs());
}

#[test]
fn alignment_order_and_extra_tensors_change_nothing() {
    let mut variant = Variant::of("qwen35").set("general.alignment", 4096u32);
    variant.tensors.push(Tensor { name: "blk.4.nextn.eh_proj.weight".into(), ..variant.tensors[0].clone() });
    variant.tensors.reverse();
    variant.set("qwen35.block_count", 5u32).set("qwen35.nextn_predict_layers", 1u32).assert_same_as("qwen35");
}

#[test]
fn llama_experts_may_be_stacked_or_have_a_tensor_each() {
    // Copies of the dense block, whose weights in any mixture sum to one.
    for stacked in [true, false] {
        let mut variant = Variant::of("llama").set("llama.expert_count", 3u32).set("llama.expert_used_count", 2u32);
        let dense = |tensor: &mut Tensor| tensor.name.contains("ffn_") && tensor.dims.len() == 2;
        for tensor in variant.tensors.extract_if(.., dense).collect::<Vec<_>>() {
            let named = |suffix: &str| tensor.name.replace(".weight", &format!("{suffix}.weight"));
            if tensor.name.contains("gate") {
                let dims = vec![256, 3];
                let data = tensor.data.slice(0..3 * tensor.dtype.row_bytes(256));
                variant.tensors.push(Tensor { name: named("_inp"), dims, data, ..tensor });
            }
            if stacked {
                let dims = [&tensor.dims[..], &[3]].concat();
                let data = tensor.data.repeat(3).into();
                variant.tensors.push(Tensor { name: named("_exps"), dims, data, ..tensor });
            } else {
                let expert = |expert| Tensor { name: named(&format!(".{expert}")), ..tensor.clone() };
                variant.tensors.extend((0..3).map(expert));
            }
        }
        let found = variant.logprobs().concat();
        let dense = Variant::of("llama").logprobs().concat();
        assert!(found.iter().zip(dense).all(|(found, dense)| (found - dense).abs() < 5e-3), "stacked: {stacked}");
    }
}

#[test]
fn mistral3_is_llama_within_the_context_where_its_temperature_is_one() {
    let variant = Variant::of("llama").renamed("mistral3").set("mistral3.attention.temperature_scale", 0.1f32);
    let variant = variant.set("mistral3.rope.scaling.original_context_length", 1024u32);
    variant.assert_same_as("llama");
    assert_eq!(Model::new(&Gguf::open(variant.write().path()).unwrap()).unwrap().trained_context, 1024);
}

/// What llama.cpp f5e6915c2 gives after llama.json's tokens, on llama.gguf with other keys.
#[derive(Deserialize)]
struct RopeCase {
    architecture: String,
    keys: serde_json::Map<String, serde_json::Value>,
    top: Vec<(usize, f32)>,
}

#[test]
fn rope_settings_give_what_llama_cpp_gives() {
    let cases: Vec<RopeCase> = serde_json::from_slice(&fs::read(fixture("llama-rope.json")).unwrap()).unwrap();
    for RopeCase { architecture, keys, top } in cases {
        let variant = keys.iter().fold(Variant::of("llama").renamed(&architecture), |variant, (key, value)| {
            let number = || value.as_i64().map_or(Value::F64(value.as_f64().unwrap()), Value::I64);
            variant.set(&format!("{architecture}.rope.{key}"), value.as_str().map_or_else(number, Value::from))
        });
        let found = variant.logprobs().pop().unwrap();
        for (token, expected) in top {
            let close = (found[token] - expected).abs() <= variant.record.tolerance;
            assert!(close, "{keys:?}: {} for {expected}", found[token]);
        }
    }
}

#[test]
fn weights_that_need_an_unknown_step_are_refused() {
    let folded = Variant::of("llama").set("prism.hadamard.version", 1u32);
    let mut scaled = Variant::of("llama");
    let norm = scaled.tensors.iter().find(|tensor| tensor.name == "output_norm.weight").unwrap().clone();
    scaled.tensors.push(Tensor { name: "blk.1.ffn_up.scale".into(), ..norm });
    for (variant, words) in [(folded, "Hadamard"), (scaled, "blk.1.ffn_up.weight has a separate scale")] {
        let error = Model::new(&Gguf::open(variant.write().path()).unwrap()).err().unwrap();
        assert!(error.to_string().contains(words), "{error}");
    }
}
