//! Llama and Mistral: config.json as GGUF keys, and where each tensor goes.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value as Json;

use super::FileType;
use super::weights::{Checkpoint, Tensor, width_fits};
use crate::{
    error::{Context, Result, bail, ensure},
    gguf::Writer,
    quant::DType,
};

pub const MODEL_TYPES: [&str; 2] = ["llama", "mistral"];
const MAX_HEAD_SIZE: u32 = 4096;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    pub tie_word_embeddings: Option<bool>,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    #[serde(skip)]
    scaling: Option<Scaling>,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    Linear { factor: f32 },
    Yarn { factor: f32, original_max_position_embeddings: Option<u32> },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: f64 },
}

impl Config {
    pub fn read(json: &Json) -> Result<Self> {
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "the activation {activation:?} cannot be converted: a llama file implies silu");
        let mut config = Self::deserialize(json).context(|| "config.json does not describe a llama model")?;

        // transformers 5 moved the base and the scaling into `rope_parameters`, and 4.43 renamed `type`.
        if let Some(rope) = ["rope_scaling", "rope_parameters"].iter().find_map(|key| json[key].as_object()) {
            let mut rope = rope.clone();
            let kind = rope.get("type").cloned().unwrap_or("default".into());
            rope.entry("rope_type").or_insert(kind);
            config.rope_theta =
                rope.get("rope_theta").and_then(Json::as_f64).map(|base| base as f32).or(config.rope_theta);
            config.scaling = serde_json::from_value(rope.into()).context(|| "this RoPE scaling cannot be converted")?;
        }
        ensure!(
            config.hidden_size > 0
                && config.kv_heads() > 0
                && config.num_attention_heads >= config.kv_heads()
                && config.num_attention_heads.is_multiple_of(config.kv_heads())
                && (2..=MAX_HEAD_SIZE).contains(&config.head_size())
                && config.head_size().is_multiple_of(2),
            "config.json has impossible head counts or sizes"
        );
        Ok(config)
    }

    pub fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope_base(&self) -> f32 {
        self.rope_theta.unwrap_or(10_000.0)
    }

    pub fn describe(&self, writer: &mut Writer) {
        let context = self.max_position_embeddings.unwrap_or(2048);
        for (key, value) in [
            ("vocab_size", self.vocab_size),
            ("context_length", context),
            ("block_count", self.num_hidden_layers),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.kv_heads()),
            ("attention.key_length", self.head_size()),
            ("attention.value_length", self.head_size()),
            ("rope.dimension_count", self.head_size()),
        ] {
            writer.set(&format!("llama.{key}"), value);
        }
        writer.set("llama.attention.layer_norm_rms_epsilon", self.rms_norm_eps.unwrap_or(1e-6));
        writer.set("llama.rope.freq_base", self.rope_base());
        let (kind, factor) = match self.scaling {
            Some(Scaling::Linear { factor }) => ("linear", factor),
            Some(Scaling::Yarn { factor, original_max_position_embeddings: original }) => {
                writer.set("llama.rope.scaling.original_context_length", original.unwrap_or(context));
                ("yarn", factor)
            }
            _ => return,
        };
        writer.set("llama.rope.scaling.type", kind);
        writer.set("llama.rope.scaling.factor", factor);
    }

    /// The tensors to write, each checked against the shape that the configuration implies.
    pub fn plan<'a>(&self, checkpoint: &'a Checkpoint, file_type: FileType) -> Result<Vec<Tensor<'a>>> {
        let mut found = checkpoint.tensors()?;
        found.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let [vocab, width, ffn, head] =
            [self.vocab_size, self.hidden_size, self.intermediate_size, self.head_size()].map(|n| n as usize);
        let [queries, keys] = [self.num_attention_heads, self.kv_heads()].map(|heads| heads as usize * head);
        let tied = self.tie_word_embeddings == Some(true) || !found.contains_key("lm_head.weight");
        let matrix = file_type.dtype();
        // Errors in the output projection go straight into the logits, so it keeps 8 bits.
        let output = if file_type == FileType::Q4_0 { DType::Q8_0 } else { matrix };

        let mut plan = Vec::new();
        let mut take = |from: &str, to: &str, shape: &[usize], dtype: DType, rotated_head| -> Result<()> {
            let weight = found.remove(&format!("{from}.weight"));
            let weight = weight.context(|| format!("the weights lack {from}.weight: download every shard"))?;
            let dtype = if width_fits(shape, dtype) { dtype } else { DType::F16 };
            plan.push(Tensor::new(format!("{to}.weight"), &weight, shape, dtype, rotated_head)?);
            if let Some(bias) = found.remove(&format!("{from}.bias")) {
                plan.push(Tensor::new(format!("{to}.bias"), &bias, &shape[..1], DType::F32, rotated_head)?);
            }
            Ok(())
        };
        take("model.embed_tokens", "token_embd", &[vocab, width], if tied { output } else { matrix }, None)?;
        for layer in 0..self.num_hidden_layers {
            for (from, to, shape, rotated_head) in [
                ("input_layernorm", "attn_norm", &[width][..], None),
                ("self_attn.q_proj", "attn_q", &[queries, width], Some(head)),
                ("self_attn.k_proj", "attn_k", &[keys, width], Some(head)),
                ("self_attn.v_proj", "attn_v", &[keys, width], None),
                ("self_attn.o_proj", "attn_output", &[width, queries], None),
                ("post_attention_layernorm", "ffn_norm", &[width], None),
                ("mlp.gate_proj", "ffn_gate", &[ffn, width], None),
                ("mlp.up_proj", "ffn_up", &[ffn, width], None),
                ("mlp.down_proj", "ffn_down", &[width, ffn], None),
            ] {
                let dtype = if shape.len() == 1 { DType::F32 } else { matrix };
                take(
                    &format!("model.layers.{layer}.{from}"),
                    &format!("blk.{layer}.{to}"),
                    shape,
                    dtype,
                    rotated_head,
                )?;
            }
        }
        take("model.norm", "output_norm", &[width], DType::F32, None)?;
        if !tied {
            take("lm_head", "output", &[vocab, width], output, None)?;
        }
        match found.keys().find(|name| *name != "lm_head.weight") {
            Some(name) => bail!("the tensor {name:?} has no place in a llama model: use a GGUF file of this model"),
            None => Ok(plan),
        }
    }

    /// Llama 3's scaling, which a GGUF file holds as a divisor for each frequency: slow ones are divided by the
    /// factor, fast ones are kept, and those between are blended.
    pub fn rope_divisors(&self) -> Option<Vec<f32>> {
        let Some(Scaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_max_position_embeddings }) =
            self.scaling
        else {
            return None;
        };
        let divisor = |i: u32| {
            let frequency = f64::from(self.rope_base()).powf(-f64::from(i) / f64::from(self.head_size()));
            let turns = original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip() as f32
        };
        Some((0..self.head_size()).step_by(2).map(divisor).collect())
    }
}
