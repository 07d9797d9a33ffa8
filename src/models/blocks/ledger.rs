//! What a model has read of its file. A tensor that is left over, or a key that may change the mathematics, means that
//! the file describes something else than what would run.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;

use crate::error::{Result, bail};
use crate::gguf::{FromValue, Gguf, Value};

/// Keys that only repeat what the tensors show, or that set up a kind of layer which a model may not have.
const HARMLESS_KEYS: &[&str] = &[
    "attention.head_count",
    "attention.head_count_kv",
    "attention.head_dim",
    "attention.key_length",
    "attention.key_length_swa",
    "attention.value_length",
    "attention.value_length_swa",
    "attention.value_length_mla",
    "attention.q_lora_rank",
    "attention.layer_types",
    "attention.qk_norm",
    "attention.gating_type",
    "attention.sliding_window_pattern",
    "attention.layer_norm_epsilon",
    "decoder_sparse_step",
    "dense_layers",
    "embedding_length_out",
    "expert_count",
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_gating_func",
    "expert_weights_norm",
    "expert_weights_scale",
    "expert_latent_length",
    "expert_shared_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "full_attention_interval",
    "hash_layer_count",
    "image_token_index",
    "leading_dense_block_count",
    "moe_every_n_layers",
    "moe_latent_size",
    "n_deepstack_layers",
    "pooling_type",
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.dimension_sections",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.mrope_interleaved",
    "rope.partial_rotary_factor",
    "rope.swa.partial_rotary_factor",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.mscale",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_log_multiplier",
    "spatial_merge_size",
    "tensor_data_layout",
];
const HARMLESS_KEY_PREFIXES: &[&str] = &["vocab_size", "classifier.", "dense_", "vision.", "audio.", "mm."];

/// A key that nobody has read is refused if it has one of these words. Any other gets a warning.
const MATHEMATICAL_WORDS: &[&str] = &[
    "activation",
    "adapters",
    "attention",
    "attn",
    "clamp",
    "connection",
    "decision",
    "epsilon",
    "expert",
    "experts",
    "logit",
    "loop",
    "loops",
    "norm",
    "residual",
    "rope",
    "scale",
    "shortconv",
    "ssm",
];

/// Draft heads, towers, and heads that embed or rank.
const BESIDE_MODEL: &[&str] = &["mtp.", "v.", "mm.", "a.", "model.vision_tower.", "cls.", "dense_2.", "dense_3."];
/// Scales for activations and caches in 8 bits or fewer, and a table that follows from the keys.
const HARMLESS_ENDINGS: &[&str] = &[".input_scale", ".k_scale", ".v_scale", ".attn_rot_embd"];

/// `heads` are the layers that belong to draft heads.
pub fn is_beside_model(name: &str, heads: &Range<usize>) -> bool {
    let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
    layer.is_some_and(|layer| heads.contains(&layer))
        || BESIDE_MODEL.iter().any(|start| name.starts_with(start))
        || HARMLESS_ENDINGS.iter().any(|end| name.ends_with(end))
}

/// An encoder of sound may share the file.
pub fn is_beside_tower(name: &str) -> bool {
    name.starts_with("a.") || name.starts_with("mm.a.")
}

/// Whether a setting is switched off, or is a factor of one.
fn is_neutral(key: &str, value: &Value) -> bool {
    let is_factor = (key.ends_with("scale") || key.ends_with("factor")) && !key.contains("temperature");
    let numbers = Vec::<f32>::from_value(value);
    numbers.is_some_and(|numbers| numbers.iter().all(|&number| number == 0.0 || (is_factor && number == 1.0)))
        || *value == Value::Bool(false)
        || (key.ends_with("scaling.type") && ["none", "default"].iter().any(|&kind| *value == kind.into()))
}

/// The full names of keys and tensors.
#[derive(Default)]
pub struct Ledger(RefCell<HashSet<String>>);

impl Ledger {
    pub fn note(&self, name: String) {
        self.0.borrow_mut().insert(name);
    }

    pub fn check_tensors(&self, gguf: &Gguf, is_harmless: impl Fn(&str) -> bool) -> Result<()> {
        const REMEDY: &str = "the file is of a variant that is not supported, or is damaged";
        let read = self.0.borrow();
        let names = gguf.tensors().iter().map(|tensor| tensor.name.as_str());
        let unused: Vec<&str> = names.filter(|name| !read.contains(*name) && !is_harmless(name)).collect();
        match unused[..] {
            [] => Ok(()),
            [name] => bail!("tensor {name} has no place in this architecture: {REMEDY}"),
            [name, ..] => {
                bail!("tensor {name} and {} more have no place in this architecture: {REMEDY}", unused.len() - 1)
            }
        }
    }

    pub fn check_keys(&self, gguf: &Gguf, architecture: &str) -> Result<()> {
        let read = self.0.borrow();
        for (full, value) in gguf.metadata().filter(|(key, _)| !read.contains(*key)) {
            let Some(key) = full.strip_prefix(architecture).and_then(|rest| rest.strip_prefix('.')) else { continue };
            let is_harmless = HARMLESS_KEYS.contains(&key)
                || HARMLESS_KEY_PREFIXES.iter().any(|start| key.starts_with(start))
                || key.ends_with("_token_id");
            if is_harmless || is_neutral(key, value) {
                continue;
            }
            if key.split(['.', '_']).any(|word| MATHEMATICAL_WORDS.contains(&word)) {
                bail!(
                    "{full} is {value}, which is not supported in this architecture: \
                     if the model is right without it, give --override-kv {full}=int:0"
                );
            }
            tracing::warn!("the model's setting {full} is not known, and is ignored");
        }
        Ok(())
    }
}
