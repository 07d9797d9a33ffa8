//! The reference models, rewritten as other converters write them, and with other RoPE settings.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use tempfile::NamedTempFile;

use super::Model;
use crate::backend::cpu::Cpu;
use crate::check::model::{Feed, Recorded, Trial};
use crate::gguf::{Gguf, Tensor, Value, Writer};
use crate::quant::DType;
use crate::testing::{fixture, references};

struct Variant {
    keys: Vec<(String, Value)>,
    tensors: Vec<Tensor>,
    record: Recorded,
}

impl Variant {
    fn of(model: &str) -> Self {
        Self::at(&fixture(&format!("{model}.gguf")))
    }

    /// One of those that `.ci/references` makes.
    fn of_family(model: &str) -> Option<Self> {
        Some(Self::at(&references("families")?.join(format!("{model}.gguf"))))
    }

    fn at(path: &Path) -> Self {
        let gguf = Gguf::open(path).unwrap();
        let keys = gguf.metadata().map(|(key, value)| (key.into(), value.clone())).collect();
        Self { keys, tensors: gguf.tensors().to_vec(), record: Recorded::beside(path).unwrap() }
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

    /// Gives the file another architecture.
    fn renamed(mut self, architecture: &str) -> Self {
        let Value::String(own) = self.keys[0].1.clone() else { panic!("the architecture comes first") };
        for (key, _) in &mut self.keys {
            *key = key.strip_prefix(&format!("{own}.")).map_or(key.clone(), |rest| format!("{architecture}.{rest}"));
        }
        self.set("general.architecture", architecture)
    }

    /// Replaces a part of the names of keys and tensors, of which there is at least one.
    fn respelled(mut self, from: &str, to: &str) -> Self {
        let names =
            self.keys.iter_mut().map(|(key, _)| key).chain(self.tensors.iter_mut().map(|tensor| &mut tensor.name));
        let names: Vec<_> = names.filter(|name| name.contains(from)).collect();
        assert!(!names.is_empty(), "{from}");
        for name in names {
            *name = name.replace(from, to);
        }
        self
    }

    fn with_tensor(mut self, name: &str, dims: &[usize], values: &[f32]) -> Self {
        let data = bytemuck::cast_slice(values).to_vec().into();
        self.tensors.push(Tensor { name: name.into(), dtype: DType::F32, dims: dims.into(), data });
        self
    }

    fn take(&mut self, name: &str) -> Tensor {
        self.tensors.extract_if(.., |tensor| tensor.name == name).next().unwrap()
    }

    fn refusal(&self) -> String {
        Model::new(&Gguf::open(self.write().path()).unwrap()).err().expect("the file is refused").to_string()
    }

    #[track_caller]
    fn assert_matches_record(&self) {
        let file = self.write();
        let Recorded { tokens, positions, .. } = &self.record;
        let mut trial = Trial::new(&Cpu::new(Some(1)).unwrap(), file.path(), tokens.len(), positions.len()).unwrap();
        self.record.run(&mut trial, Feed::Whole).unwrap();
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
fn mistral3_has_its_whole_context() {
    let variant = Variant::of("llama").renamed("mistral3").set("mistral3.attention.temperature_scale", 0.1f32);
    let variant = variant.set("mistral3.rope.scaling.original_context_length", 1024u32);
    let variant = variant.set("mistral3.context_length", 49_152u32);
    variant.assert_same_as("llama");
    assert_eq!(Model::new(&Gguf::open(variant.write().path()).unwrap()).unwrap().trained_context, 49_152);
}

#[test]
fn early_deepseek_files_have_one_matrix_for_keys_and_values() {
    let Some(mut variant) = Variant::of_family("deepseek2-glm4.7-flash") else { return };
    for layer in 0..3 {
        let [keys, values] = ["k", "v"].map(|half| variant.take(&format!("blk.{layer}.attn_{half}_b.weight")));
        let [unrotated, latent, _] = keys.dims[..] else { panic!() };
        let mut both = Vec::new();
        for (keys, values) in
            keys.floats().chunks(unrotated * latent).zip(values.floats().chunks(latent * values.dims[1]))
        {
            both.extend((0..unrotated * latent).map(|at| keys[at % latent * unrotated + at / latent]));
            both.extend(values);
        }
        variant = variant.with_tensor(&format!("blk.{layer}.attn_kv_b.weight"), &[latent, both.len() / latent], &both);
    }
    variant.without(&["key_length_mla", "value_length_mla", "expert_gating_func"]).assert_matches_record();
}

#[test]
fn separate_scales_multiply_their_matrices() {
    // Dense, biased and with experts, and fused and reordered.
    for model in ["llama", "gpt-oss", "qwen3next"] {
        let mut variant = Variant::of(model);
        let is_multiplied = |tensor: &&Tensor| {
            let is_matrix = tensor.dims.len() > 1 && tensor.dims[1] > 1 && tensor.name.ends_with(".weight");
            is_matrix && !["token_embd", "gate_inp", "conv1d"].iter().any(|word| tensor.name.contains(word))
        };
        let matrices: Vec<Tensor> = variant.tensors.iter().filter(is_multiplied).cloned().collect();
        for (index, tensor) in matrices.iter().enumerate() {
            let size = tensor.dims[0] * tensor.dims[1];
            let mut values = variant.take(&tensor.name).floats();
            let scales: Vec<f32> = (0..values.len() / size).map(|expert| 2.0 + ((index + expert) % 5) as f32).collect();
            for (matrix, scale) in values.chunks_mut(size).zip(&scales) {
                for value in matrix.iter_mut() {
                    *value /= scale;
                }
            }
            variant = variant.with_tensor(&tensor.name, &tensor.dims, &values);
            variant = variant.with_tensor(&tensor.name.replace(".weight", ".scale"), &[scales.len()], &scales);
        }
        variant.assert_matches_record();
    }
}

#[test]
fn ollamas_files_match_transformers() {
    let gemma3 = Variant::of("gemma3").without(&["rms_epsilon", "scaling.type", "scaling.factor"]);
    let gemma3 = gemma3
        .respelled("rope.freq_base_swa", "rope.local.freq_base")
        .respelled("rope.freq_base", "rope.global.freq_base");
    gemma3.set("gemma3.context_length", 131_072u32).assert_matches_record();
    let qwen35 =
        Variant::of("qwen35").respelled("ssm_dt.bias", "ssm_dt").respelled("dimension_sections", "mrope_section");
    let qwen35 =
        qwen35.set("qwen35.ssm.v_head_reordered", true).set("qwen35.attention.head_count_kv", vec![0u32, 0, 0, 2]);
    qwen35.without(&["recurrent_layers"]).with_tensor("mtp.fc.weight", &[1], &[1.0]).assert_matches_record();
    let gpt_oss =
        Variant::of("gpt-oss").renamed("gptoss").without(&["scaling.type"]).respelled("sinks.weight", "sinks");
    gpt_oss.respelled("attn_output", "attn_out").respelled("post_attention_norm", "ffn_norm").assert_matches_record();

    let Some(gemma4) = Variant::of_family("gemma4-moe") else { return };
    gemma4.respelled("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale").assert_matches_record();
    let mistral3 = Variant::of_family("mistral3").unwrap().respelled("yarn_log_multiplier", "mscale_all_dim");
    let mistral3 =
        mistral3.respelled("attention.temperature_scale", "rope.scaling_beta").respelled("yarn_beta", "beta");
    mistral3.set("mistral3.rope.scaling.mscale", 1.0f32).assert_matches_record();
}

#[test]
fn ollamas_gemma4_is_tokenized_by_its_merges() {
    let variant = Variant::of("gemma4").set("tokenizer.ggml.pre", "gemma4");
    assert_eq!(Gguf::open(variant.write().path()).unwrap().req::<String>("tokenizer.ggml.model").unwrap(), "gemma4");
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
fn what_the_model_would_not_use_is_refused_by_name() {
    let llama = || Variant::of("llama");
    for (variant, words) in [
        (llama().set("prism.hadamard.version", 1u32), "Hadamard"),
        (llama().with_tensor("blk.1.ffn_up.shift", &[1], &[1.0]), "tensor blk.1.ffn_up.shift has no place"),
        (llama().with_tensor("output_norm.bias", &[256], &[1.0; 256]), "output_norm.bias"),
        (llama().with_tensor("token_embd.scale", &[1], &[2.0]), "token_embd.scale"),
        (llama().set("llama.block_count", 1u32), "tensor blk.1."),
        (Variant::of("gpt-oss").respelled("blk.1.attn_output.bias", "blk.1.attn_o.bias"), "blk.1.attn_o.bias"),
        (Variant::of("gpt-oss").respelled("blk.1.attn_k.bias", "v.attn_k.bias"), "blk.1.attn_{q,k,v}"),
        (Variant::of("qwen3").respelled("blk.1.attn_k_norm", "v.attn_k_norm"), "blk.1.attn_k_norm.weight is missing"),
        (llama().set("llama.attention.clamp_kqv", 8.0f32), "llama.attention.clamp_kqv is 8.0"),
        (llama().set("llama.attention.sliding_window", 64u32), "llama.attention.sliding_window"),
        (llama().set("llama.logit_scale", 0.5f32), "llama.logit_scale"),
        (llama().set("llama.rope.scaling.alpha", 1000.0f32), "llama.rope.scaling.alpha"),
    ] {
        let message = variant.refusal();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn what_cannot_matter_is_passed_over() {
    let mut variant = Variant::of("llama").set("llama.attention.clamp_kqv", 0.0f32).set("llama.logit_scale", 1.0f32);
    for name in ["v.blk.0.attn_q.weight", "mm.0.weight", "blk.0.attn_k.k_scale", "blk.1.ffn_up.input_scale"] {
        variant = variant.with_tensor(name, &[1], &[0.5]);
    }
    variant.set("llama.vision.block_count", 1u32).set("llama.trained_by", "us").assert_same_as("llama");
}
