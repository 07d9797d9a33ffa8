//! Ollama's converter has its own names for some architectures, keys and tensors, and leaves out what its engine assumes.
//! Here such a file becomes what llama.cpp's converter would have written. Any other file stays as it is.

use super::value::Array;
use super::{Gguf, Metadata, Value};
use crate::error::Result;

/// Each pair is Ollama's name, then llama.cpp's.
type Renames = &'static [(&'static str, &'static str)];

const ARCHITECTURES: Renames =
    &[("gptoss", "gpt-oss"), ("glm4moelite", "deepseek2"), ("qwen25vl", "qwen2vl"), ("olmo3", "olmo2")];

/// Of any architecture, after its prefix.
const KEYS: Renames = &[
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.swa.freq_base", "rope.freq_base_swa"),
    ("rope.swa.dimension_count", "rope.dimension_count_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
    ("rope.mrope_section", "rope.dimension_sections"),
    ("mrope_sections", "rope.dimension_sections"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// Of any architecture. A name may be any run of whole words between dots.
const TENSORS: Renames = &[
    ("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"),
    ("ffn_latent_in", "ffn_latent_down"),
    ("ffn_latent_out", "ffn_latent_up"),
    ("attn_g", "attn_gate"),
];

const TOWER_TENSORS: Renames = &[
    ("patch_embedding", "patch_embd"),
    ("patch_embed", "patch_embd"),
    ("patch_embd_0", "patch_embd"),
    ("patch_embd_1.weight", "patch_embd.weight.1"),
    ("position_embedding", "position_embd"),
    ("pos_embed", "position_embd"),
    ("post_layernorm", "post_ln"),
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn_output", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("mm_input_projection", "input_projection"),
    ("mm_soft_emb_norm", "soft_emb_norm"),
    ("merger.norm", "post_ln"),
    ("merger.ln_q", "post_ln"),
    ("v.merger.linear_fc1", "mm.0"),
    ("v.merger.linear_fc2", "mm.2"),
    ("v.merger.mlp", "mm"),
    ("linear_fc1", "fc1"),
    ("linear_fc2", "fc2"),
];

/// The layers of the Gemma 3 models that stretch their positions: 4B, 12B and 27B.
const STRETCHED_GEMMA3: [usize; 3] = [34, 48, 62];

impl Metadata {
    fn remove(&mut self, key: &str) -> Option<Value> {
        let index = self.0.iter().position(|(name, _)| name == key)?;
        Some(self.0.remove(index).1)
    }

    fn assume(&mut self, key: &str, value: impl Into<Value>) {
        if self.get(key).is_none() {
            self.set(key, value.into());
        }
    }

    /// A value that the file has under the new name stays.
    fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.remove(from) {
            self.assume(to, value);
        }
    }

    fn rename_architecture(&mut self, from: &str, to: &str) {
        self.set("general.architecture", to.into());
        for (key, _) in &mut self.0 {
            if let Some(rest) = key.strip_prefix(from).filter(|rest| rest.starts_with('.')) {
                *key = format!("{to}{rest}");
            }
        }
    }

    /// Ollama says `default` where its engine knows the rule from the architecture.
    fn assume_splitting(&mut self, rule: &str) {
        let is_stated = matches!(self.get("tokenizer.ggml.pre"), Some(Value::String(stated)) if stated != "default");
        if !is_stated && self.get("tokenizer.ggml.model") == Some(&"gpt2".into()) {
            self.set("tokenizer.ggml.pre", rule.into());
        }
    }
}

/// What llama.cpp's converter calls an architecture.
pub(super) fn usual_architecture(name: &str) -> &str {
    ARCHITECTURES.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, usual)| usual)
}

impl Gguf {
    /// Tensors cannot be found by name until they are indexed again.
    pub(super) fn translate_from_ollama(&mut self) -> Result<()> {
        let Ok(Some(stated)) = self.opt::<String>("general.architecture") else { return Ok(()) };
        let architecture = match usual_architecture(&stated) {
            "gemma3" if self.has_tensor("dense.0.weight") => "gemma-embedding",
            usual => usual,
        };
        self.metadata.rename_architecture(&stated, architecture);
        let key = |name: &str| format!("{architecture}.{name}");
        let has_own_bases = ["rope.global.freq_base", "rope.local.freq_base"].map(|name| self.metadata.get(&key(name)));
        let has_own_bases = has_own_bases.iter().any(Option::is_some);
        for (from, to) in KEYS {
            self.metadata.rename(&key(from), &key(to));
        }
        self.rename_tensors(TENSORS);
        for tensor in self.tensors.iter_mut().filter(|tensor| tensor.name.starts_with("blk.")) {
            match tensor.name.rsplit('.').next() {
                Some("ssm_dt") => tensor.name += ".bias",
                Some("attn_sinks") => tensor.name += ".weight",
                _ => {}
            }
        }

        let has_tower = self.metadata.get(&key("vision.block_count")).is_some();
        match stated.as_str() {
            "gemma3" if architecture == "gemma-embedding" => {
                self.rename_tensors(&[("dense.0", "dense_2"), ("dense.1", "dense_3"), ("norm", "output_norm")]);
            }
            "gemma3" if has_own_bases || has_tower => self.complete_gemma3()?,
            "gemma4" if self.metadata.get("tokenizer.ggml.pre") == Some(&"gemma4".into()) => {
                self.metadata.set("tokenizer.ggml.model", "gemma4".into());
            }
            "gptoss" => {
                self.metadata.assume(&key("rope.scaling.type"), "yarn");
                self.metadata.assume_splitting("gpt-4o");
                self.rename_tensors(&[("attn_out", "attn_output"), ("ffn_norm", "post_attention_norm")]);
            }
            "glm4moelite" => {
                self.metadata.assume(&key("expert_weights_norm"), true);
                self.metadata.assume_splitting("glm4");
            }
            "olmo3" => self.metadata.rename(&key("rope.scaling.attn_factor"), &key("rope.scaling.yarn_attn_factor")),
            "lfm2" | "lfm2moe" => {
                self.metadata.assume_splitting("lfm2");
                self.rename_tensors(&[("output_norm", "token_embd_norm")]);
            }
            "mistral3" => self.metadata.assume_splitting("tekken"),
            "qwen25vl" => self.metadata.assume_splitting("qwen2"),
            "qwen3vl" | "qwen3vlmoe" if has_tower => {
                let layers = self.opt::<Vec<u32>>(&key("vision.deepstack_visual_indexes"))?.unwrap_or_default();
                self.metadata.assume(&key("n_deepstack_layers"), layers.len() as u32);
                self.metadata.assume(&key("rope.dimension_sections"), vec![24_u32, 20, 20]);
                self.metadata.assume_splitting("qwen2");
            }
            _ => {}
        }
        Ok(())
    }

    fn has_tensor(&self, name: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.name == name)
    }

    fn rename_tensors(&mut self, renames: &[(&str, &str)]) {
        for (from, to) in renames {
            let [from, to] = [from, to].map(|words| format!(".{words}."));
            for tensor in self.tensors.iter_mut().filter(|tensor| tensor.name.contains(&from[1..from.len() - 1])) {
                tensor.name = format!(".{}.", tensor.name).replace(&from, &to).trim_matches('.').to_owned();
            }
        }
    }

    fn complete_gemma3(&mut self) -> Result<()> {
        self.metadata.assume("gemma3.attention.layer_norm_rms_epsilon", 1e-6_f32);
        self.metadata.assume("gemma3.rope.freq_base", 1e6_f32);
        let is_long = self.req::<usize>("gemma3.context_length")? >= 131_072;
        if is_long || STRETCHED_GEMMA3.contains(&self.req("gemma3.block_count")?) {
            self.metadata.assume("gemma3.rope.scaling.factor", 8.0_f32);
        }
        // The vocabulary ends with a token for images, which has no embedding.
        let table = self.tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
        let rows = table.and_then(|table| table.dims.get(1)).copied().unwrap_or(usize::MAX);
        for (_, value) in self.metadata.0.iter_mut().filter(|(key, _)| key == "tokenizer.ggml.tokens") {
            if let Value::Array(Array::String(tokens)) = value {
                tokens.truncate(rows);
            }
        }
        Ok(())
    }

    /// The image encoder that Ollama keeps in a model's own file, as a projector's file would have it.
    pub fn embedded_tower(&self) -> Result<Option<Self>> {
        const HALVES: [f32; 3] = [0.5; 3];
        let architecture: String = self.req("general.architecture")?;
        let (kind, mean, deviation) = match architecture.as_str() {
            _ if !self.tensors.iter().any(|tensor| tensor.name.starts_with("v.blk.")) => return Ok(None),
            "gemma3" => ("gemma3", HALVES, HALVES),
            "gemma4" => ("gemma4v", [0.0; 3], [1.0; 3]),
            "qwen2vl" => (
                "qwen2.5vl_merger",
                [0.481_454_66, 0.457_827_5, 0.408_210_73],
                [0.268_629_54, 0.261_302_6, 0.275_777_1],
            ),
            "qwen3vl" | "qwen3vlmoe" | "qwen35" | "qwen35moe" => ("qwen3vl_merger", HALVES, HALVES),
            _ => return Ok(None),
        };
        let prefix = format!("{architecture}.vision.");
        let own =
            |(key, value): (&str, &Value)| Some((format!("clip.vision.{}", key.strip_prefix(&prefix)?), value.clone()));
        let mut metadata = Metadata(self.metadata().filter_map(own).collect());
        metadata.set("general.architecture", "clip".into());
        metadata.set("clip.projector_type", kind.into());
        metadata.assume("clip.vision.image_mean", mean.to_vec());
        metadata.assume("clip.vision.image_std", deviation.to_vec());
        metadata.assume("clip.vision.attention.layer_norm_epsilon", 1e-6_f32);
        metadata.rename("clip.vision.shortest_edge", "clip.vision.image_min_pixels");
        if kind == "qwen2.5vl_merger" {
            let whole = metadata.opt::<Vec<u32>>("clip.vision.fullatt_block_indexes")?.unwrap_or_default();
            metadata.assume("clip.vision.n_wa_pattern", whole.first().map_or(8, |first| first.saturating_add(1)));
        }
        let deep = metadata.opt::<Vec<u32>>("clip.vision.deepstack_visual_indexes")?.unwrap_or_default();

        let is_in_tower = |name: &str| name.starts_with("v.") || name.starts_with("mm.");
        let tensors = self.tensors.iter().filter(|tensor| is_in_tower(&tensor.name)).cloned().collect();
        let mut tower = Self { metadata, tensors, ..self.clone() };
        tower.rename_tensors(TOWER_TENSORS);
        for (index, layer) in deep.iter().enumerate() {
            tower.rename_tensors(&[(&format!("deepstack_merger.{index}"), &format!("deepstack.{layer}"))]);
        }
        tower.index_tensors()?;
        Ok(Some(tower))
    }
}
