//! BERT, RoBERTa and XLM-RoBERTa, with the pooling of sentence-transformers or the classifier of a cross-encoder.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::weights::{Checkpoint, Tensor, width_fits};
use super::{FileType, read_json};
use crate::error::{Context, Result, bail, ensure};
use crate::gguf::Writer;
use crate::quant::DType;

pub const MODEL_TYPES: [&str; 4] = ["bert", "roberta", "xlm-roberta", "camembert"];

/// The values of `bert.pooling_type`.
const MEAN: u32 = 1;
const CLS: u32 = 2;
const LAST: u32 = 3;
const RANK: u32 = 4;

/// Buffers, and the heads of pre-training.
const UNUSED: [&str; 5] = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.", "lm_head."];

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    max_position_embeddings: u32,
    type_vocab_size: u32,
    layer_norm_eps: Option<f32>,
    /// RoBERTa's positions start after its padding token's id.
    #[serde(skip)]
    first_position: u32,
    #[serde(skip)]
    pooling: u32,
    /// A classifier's.
    #[serde(skip)]
    labels: Vec<String>,
}

impl Config {
    pub fn read(folder: &Path, json: &Json) -> Result<Self> {
        for (key, known) in [("hidden_act", "gelu"), ("position_embedding_type", "absolute")] {
            let stated = json[key].as_str().unwrap_or(known);
            ensure!(stated == known, "{key} {stated:?} cannot be converted: a bert file implies {known}");
        }
        ensure!(json["is_decoder"] != true, "a BERT that is a decoder cannot be converted");
        let mut config = Self::deserialize(json).context(|| "config.json does not describe a BERT model")?;
        if json["model_type"] != "bert" {
            config.first_position = (json["pad_token_id"].as_u64().unwrap_or(1) as u32).saturating_add(1);
        }
        ensure!(config.first_position < config.max_position_embeddings, "config.json leaves the model no positions");
        if json["architectures"][0].as_str().is_some_and(|name| name.ends_with("ForSequenceClassification")) {
            let count = json["id2label"].as_object().map_or(2, |labels| labels.len());
            let label = |id: usize| json["id2label"][id.to_string()].as_str().map_or(id.to_string(), String::from);
            config.labels = (0..count).map(label).collect();
            config.pooling = RANK;
        } else {
            config.pooling = pooling(folder)?;
        }
        Ok(config)
    }

    pub fn describe(&self, writer: &mut Writer) {
        for (key, value) in [
            ("context_length", self.max_position_embeddings - self.first_position),
            ("block_count", self.num_hidden_layers),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("pooling_type", self.pooling),
        ] {
            writer.set(&format!("bert.{key}"), value);
        }
        writer.set("bert.attention.layer_norm_epsilon", self.layer_norm_eps.unwrap_or(1e-12));
        writer.set("bert.attention.causal", false);
        writer.set("tokenizer.ggml.token_type_count", self.type_vocab_size);
        if !self.labels.is_empty() {
            writer.set("bert.classifier.output_labels", self.labels.clone());
        }
    }

    /// The tensors to write, each checked against the shape that the configuration implies.
    pub fn plan<'a>(&self, checkpoint: &'a Checkpoint, file_type: FileType) -> Result<Vec<Tensor<'a>>> {
        let renamed = checkpoint.tensors()?.into_iter().map(|(name, tensor)| (usual_name(&name), tensor));
        let mut found: std::collections::BTreeMap<_, _> = renamed.collect();
        let classifier = if found.contains_key("classifier.dense.weight") {
            ["classifier.dense", "classifier.out_proj"]
        } else {
            ["pooler.dense", "classifier"]
        };
        let width = self.hidden_size as usize;
        let ffn = self.intermediate_size as usize;
        let matrix = file_type.dtype();

        let mut plan = Vec::new();
        let mut take = |from: &str, to: &str, shape: &[usize], dtype: DType| -> Result<()> {
            let weight = found.remove(&format!("{from}.weight"));
            let weight = weight.context(|| format!("the weights lack {from}.weight: download every shard"))?;
            let dtype = if width_fits(shape, dtype) { dtype } else { DType::F16 };
            let skipped = if to == "position_embd" { self.first_position as usize } else { 0 };
            plan.push(Tensor::new(format!("{to}.weight"), &weight, shape, dtype, None)?.without_rows(skipped));
            if let Some(bias) = found.remove(&format!("{from}.bias")) {
                plan.push(Tensor::new(format!("{to}.bias"), &bias, &shape[..1], DType::F32, None)?);
            }
            Ok(())
        };
        for (from, to, rows, dtype) in [
            ("word_embeddings", "token_embd", self.vocab_size, matrix),
            ("position_embeddings", "position_embd", self.max_position_embeddings, DType::F32),
            ("token_type_embeddings", "token_types", self.type_vocab_size, DType::F32),
        ] {
            take(&format!("embeddings.{from}"), to, &[rows as usize, width], dtype)?;
        }
        take("embeddings.LayerNorm", "token_embd_norm", &[width], DType::F32)?;
        for layer in 0..self.num_hidden_layers {
            for (from, to, shape) in [
                ("attention.self.query", "attn_q", &[width, width][..]),
                ("attention.self.key", "attn_k", &[width, width]),
                ("attention.self.value", "attn_v", &[width, width]),
                ("attention.output.dense", "attn_output", &[width, width]),
                ("attention.output.LayerNorm", "attn_output_norm", &[width]),
                ("intermediate.dense", "ffn_up", &[ffn, width]),
                ("output.dense", "ffn_down", &[width, ffn]),
                ("output.LayerNorm", "layer_output_norm", &[width]),
            ] {
                let dtype = if shape.len() == 1 { DType::F32 } else { matrix };
                take(&format!("encoder.layer.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, dtype)?;
            }
        }
        if self.pooling == RANK {
            take(classifier[0], "cls", &[width, width], DType::F32)?;
            take(classifier[1], "cls.output", &[self.labels.len(), width], DType::F32)?;
        }
        match found.keys().find(|name| !UNUSED.iter().any(|unused| name.starts_with(unused))) {
            Some(name) => bail!("the tensor {name:?} has no place in a bert model: use a GGUF file of this model"),
            None => Ok(plan),
        }
    }
}

/// A model with a head keeps the encoder under a prefix, and early ones call a norm's weights gamma and beta.
fn usual_name(name: &str) -> String {
    let bare = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
    bare.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

/// Without modules.json, sentence-transformers takes the mean.
fn pooling(folder: &Path) -> Result<u32> {
    let mut pooling = MEAN;
    for module in read_json(folder, "modules.json")?.as_array().into_iter().flatten() {
        let kind = module["type"].as_str().unwrap_or_default();
        match kind.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => {
                let path = format!("{}/config.json", module["path"].as_str().unwrap_or_default());
                ensure!(crate::hub::is_safe_path(&path), "modules.json names {path:?}, outside its folder");
                pooling = pooling_mode(&read_json(folder, &path)?).map_err(|error| error.during(&path))?;
            }
            _ => bail!("the module {kind:?} cannot be converted: the known ones are Pooling and Normalize"),
        }
    }
    Ok(pooling)
}

fn pooling_mode(settings: &Json) -> Result<u32> {
    let members = settings.as_object().context(|| "it is missing")?;
    let switched_on = members.iter().filter(|(_, value)| **value == true).map(|(key, _)| key);
    let mut modes: Vec<&str> = switched_on.filter_map(|key| key.strip_prefix("pooling_mode_")).collect();
    modes.extend(settings["pooling_mode"].as_str());
    match modes[..] {
        ["mean" | "mean_tokens"] => Ok(MEAN),
        ["cls" | "cls_token"] => Ok(CLS),
        ["lasttoken"] => Ok(LAST),
        _ => bail!("the pooling {modes:?} cannot be converted: the known kinds are mean, cls and lasttoken"),
    }
}
