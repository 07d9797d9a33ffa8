//! The flags for what runs beside the main model: drafts and an image projector.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use super::model::{ModelArgs, cache_type};
use crate::engine::{DraftOptions, MTP, NGRAM, SIMPLE, Synthetic};
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::hub::Companion;
use crate::hub::stores::LocalModel;
use crate::models::{Projector, TokenLimits};
use crate::program::CacheType;
use crate::quant::DType;

const NONE: &str = "none";
const KINDS: [&str; 7] = [NONE, NGRAM, SIMPLE, MTP, "draft-eagle3", "draft-dflash", "draft-dflash2"];

/// llama-server's n-gram methods all come to the one that there is here.
fn kind(name: &str) -> Result<&'static str> {
    let name = match name.trim() {
        "draft" => SIMPLE,
        "ngram" | "ngram-map-k" | "ngram-map-k4v" | "ngram-mod" | "ngram-cache" => NGRAM,
        other => other,
    };
    KINDS.into_iter().find(|&kind| kind == name).context(|| format!("the kinds of draft are {}", KINDS.join(", ")))
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Drafts and images")]
pub struct CompanionArgs {
    /// Where drafts come from: ngram-simple (the context), draft-simple (a small model), a head (draft-mtp, draft-eagle3,
    /// draft-dflash, draft-dflash2), or none [default: the context, and the file of -md or else the model's own head]
    #[arg(long, env = "LLAMA_ARG_SPEC_TYPE", value_delimiter = ',', value_parser = kind, value_name = "KIND,...")]
    spec_type: Vec<&'static str>,
    /// Add ngram-simple to the kinds
    #[arg(long)]
    spec_default: bool,
    /// A draft head for the model, or a small model with the same vocabulary
    #[arg(long, visible_alias = "md", alias = "model-draft", env = "LLAMA_ARG_SPEC_DRAFT_MODEL", value_name = "FILE")]
    spec_draft_model: Option<PathBuf>,
    /// A repository to take the draft model from
    #[arg(long, visible_alias = "hfd", aliases = ["hfrd", "hf-repo-draft"], env = "LLAMA_ARG_SPEC_DRAFT_HF_REPO")]
    #[arg(value_name = "OWNER/NAME[:QUANT]")]
    spec_draft_hf: Option<String>,
    /// Draft this many tokens unless they are all but sure to fail [default: as many as pay, by measured times]
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], env = "LLAMA_ARG_SPEC_DRAFT_N_MAX", value_name = "N")]
    spec_draft_n_max: Option<usize>,
    /// The shortest draft that is checked
    #[arg(long, aliases = ["draft-min", "draft-n-min"], env = "LLAMA_ARG_SPEC_DRAFT_N_MIN", value_name = "N")]
    #[arg(default_value_t = 0)]
    spec_draft_n_min: usize,
    /// A draft model stops before a token to which it gives a lower probability
    #[arg(long, alias = "draft-p-min", env = "LLAMA_ARG_SPEC_DRAFT_P_MIN", default_value_t = 0.0, value_name = "P")]
    spec_draft_p_min: f32,
    /// For benchmarks: accept drafts by chance, so that a step with a full draft gives this many tokens on average
    #[arg(long, env = "LLAMA_ARG_SPEC_SYNTH_LEN", conflicts_with = "spec_synth_rates", value_name = "L")]
    spec_synth_len: Option<f64>,
    /// For benchmarks: accept drafts by chance, at least 1, 2, ... tokens of them with these probabilities
    #[arg(long, env = "LLAMA_ARG_SPEC_SYNTH_RATES", value_delimiter = ',', value_name = "P,...")]
    spec_synth_rates: Option<Vec<f64>>,
    /// How the draft model's keys are stored: f16, bf16, q8_0 or q4_0
    #[arg(long, visible_alias = "ctkd", alias = "cache-type-k-draft", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K")]
    #[arg(default_value = "f16", value_parser = cache_type, value_name = "TYPE")]
    spec_draft_type_k: DType,
    /// How the draft model's values are stored: f16, bf16, q8_0 or q4_0
    #[arg(long, visible_alias = "ctvd", alias = "cache-type-v-draft", env = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V")]
    #[arg(default_value = "f16", value_parser = cache_type, value_name = "TYPE")]
    spec_draft_type_v: DType,
    /// The model's image projector [default: that of the -hf repository]
    #[arg(long, visible_alias = "mm", env = "LLAMA_ARG_MMPROJ", value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Whether to take the projector of the -hf repository
    #[arg(long, env = "LLAMA_ARG_MMPROJ_AUTO", value_parser = BoolishValueParser::new(), hide = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    mmproj_auto: Option<bool>,
    /// Use no projector
    #[arg(long, alias = "no-mmproj-auto", overrides_with = "mmproj_auto")]
    no_mmproj: bool,
    /// The fewest tokens that an image is scaled to, where its size decides them [default: the model's]
    #[arg(long, env = "LLAMA_ARG_IMAGE_MIN_TOKENS", value_name = "N", allow_negative_numbers = true)]
    image_min_tokens: Option<i32>,
    /// The most tokens that an image is scaled to [default: 4096 for Qwen, 280 for Gemma 4]
    #[arg(long, env = "LLAMA_ARG_IMAGE_MAX_TOKENS", value_name = "N", allow_negative_numbers = true)]
    image_max_tokens: Option<i32>,
}

impl CompanionArgs {
    pub fn drafts(&self) -> DraftOptions {
        let named = self.spec_type.iter().copied().filter(|&kind| kind != NONE);
        DraftOptions {
            kinds: (!self.spec_type.is_empty()).then(|| named.chain(self.spec_default.then_some(NGRAM)).collect()),
            most: self.spec_draft_n_max,
            least: self.spec_draft_n_min,
            least_probability: self.spec_draft_p_min,
            synthetic: self
                .spec_synth_len
                .map(Synthetic::Length)
                .or(self.spec_synth_rates.clone().map(Synthetic::Rates)),
        }
    }

    pub fn draft_cache_type(&self) -> CacheType {
        CacheType { k: self.spec_draft_type_k, v: self.spec_draft_type_v }
    }

    pub fn draft_path(&self, model: &ModelArgs) -> Result<Option<PathBuf>> {
        if self.spec_type == [NONE] {
            return Ok(None);
        }
        let fetched = self.spec_draft_hf.as_ref().map(|spec| model.hub()?.resolve(spec)).transpose()?;
        let path = fetched.or(self.spec_draft_model.clone());
        if let Some(kind) = self.drafts().named_model().filter(|&kind| kind != MTP) {
            ensure!(path.is_some(), "--spec-type {kind} needs a model: give -md FILE");
        }
        Ok(path)
    }

    /// As in llama-server, 0 and -1 leave the model's.
    pub fn image_tokens(&self) -> TokenLimits {
        let stated = |tokens: Option<i32>| usize::try_from(tokens?).ok().filter(|&tokens| tokens > 0);
        TokenLimits { least: stated(self.image_min_tokens), most: stated(self.image_max_tokens) }
    }

    /// The draft head that comes with a model, unless drafts are off or come from another model.
    pub fn head_path(&self, args: &ModelArgs, files: &LocalModel) -> Option<PathBuf> {
        if self.spec_draft_model.is_some() || self.spec_draft_hf.is_some() || !self.drafts().allows(MTP) {
            return None;
        }
        let head = companion(Companion::Mtp, args, files);
        head.inspect_err(|error| tracing::warn!("going on without the draft head: {error}")).ok()?
    }

    /// A model that has its tower inside is its own projector. One that comes with a model is taken only if its kind is known.
    pub fn projector_path(&self, args: &ModelArgs, files: &LocalModel, model: &Gguf) -> Result<Option<PathBuf>> {
        match &self.mmproj {
            _ if self.no_mmproj => Ok(None),
            None if self.mmproj_auto != Some(false) && model.embedded_tower()?.is_some() => {
                Ok(Some(model.files()[0].path.clone()))
            }
            None if self.mmproj_auto != Some(false) && Projector::exists_for(model) => {
                companion(Companion::Projector, args, files)
            }
            named => Ok(named.clone()),
        }
    }
}

/// One that was found with the model, or else that of the -hf repository.
fn companion(kind: Companion, args: &ModelArgs, files: &LocalModel) -> Result<Option<PathBuf>> {
    match (files.companion(kind), args.source.spec()) {
        (None, Some(spec)) => args.hub()?.companion(&spec, kind),
        (found, _) => Ok(found),
    }
}
