//! The flags of the commands that start an engine, and the start itself.

mod adapters;
mod embedding;

use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use self::adapters::AdapterArgs;
use self::embedding::EmbeddingArgs;
use super::companions::CompanionArgs;
use super::model::ModelArgs;
use super::overrides::OverrideArgs;
use crate::error::Result;
use crate::fleet::{self, LoadPlan, LoadedModel, Neighbours};
use crate::gguf::Gguf;
use crate::hub::stores::LocalModel;
use crate::placement::Options;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Context and cache")]
pub struct EngineArgs {
    /// Tokens that all sequences share; 0 means the model's own length, or as much of it as fits
    #[arg(short, long, env = "LLAMA_ARG_CTX_SIZE", default_value_t = 0, value_name = "N")]
    ctx_size: usize,
    /// The shortest context that fitting may choose
    #[arg(long, visible_alias = "fitc", env = "LLAMA_ARG_FIT_CTX", value_name = "N")]
    #[arg(default_value_t = Options::default().least_context)]
    fit_ctx: usize,
    /// Slots, each with an equal share of the context; -1 means four that may each use all of it
    #[arg(long, visible_alias = "np", env = "LLAMA_ARG_N_PARALLEL", default_value_t = -1, value_name = "N")]
    #[arg(allow_negative_numbers = true)]
    parallel: i32,
    /// Let each slot use the whole context
    #[arg(long, visible_alias = "kvu", env = "LLAMA_ARG_KV_UNIFIED", value_parser = BoolishValueParser::new())]
    kv_unified: bool,
    /// Give each slot an equal share of the context
    #[arg(long, alias = "no-kvu", overrides_with = "kv_unified")]
    no_kv_unified: bool,
    /// RAM for state that leaves the device; 0 keeps only what the slots hold, -1 sets no limit
    /// [default: 8192, or a quarter of what is free]
    #[arg(
        long,
        visible_alias = "cram",
        env = "LLAMA_ARG_CACHE_RAM",
        value_name = "MiB",
        allow_negative_numbers = true
    )]
    cache_ram: Option<i64>,
    /// Keep the cache in this folder too, across restarts
    #[arg(long, env = "LLAMA_ARG_CACHE_DISK", value_name = "DIR")]
    cache_disk: Option<PathBuf>,
    /// The most that the server keeps in --cache-disk
    #[arg(long, env = "LLAMA_ARG_CACHE_DISK_SIZE", default_value_t = Options::default().disk_bytes >> 20)]
    #[arg(value_name = "MiB", value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    cache_disk_size: u64,
    /// Keep every cell of sliding-window layers
    #[arg(long, env = "LLAMA_ARG_SWA_FULL", value_parser = BoolishValueParser::new())]
    swa_full: bool,
    /// The share of a prompt that a slot must hold to be chosen for it; 0 chooses by least recent use alone
    #[arg(long, visible_alias = "sps", default_value_t = Options::default().similarity, value_name = "SHARE")]
    slot_prompt_similarity: f32,
    /// On a GPU, give a reply the same bits under any batching and caching, as the CPU does; prompts take far longer
    #[arg(long, env = "LLAMA_ARG_DETERMINISTIC", value_parser = BoolishValueParser::new())]
    deterministic: bool,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    pub embedding: EmbeddingArgs,
    #[command(flatten)]
    adapters: AdapterArgs,
    #[command(flatten)]
    companions: CompanionArgs,
}

impl EngineArgs {
    pub fn options(&self) -> Options {
        let defaults = Options::default();
        let slots = usize::try_from(self.parallel).ok();
        Options {
            context: (self.ctx_size > 0).then_some(self.ctx_size),
            slots: slots.unwrap_or(defaults.slots),
            unified: (slots.is_none() || self.kv_unified) && !self.no_kv_unified,
            least_context: self.fit_ctx,
            step_rows: self.model.step_rows(),
            long_step_rows: self.model.long_step_rows(),
            cache_type: self.model.cache_type(),
            ram_bytes: self.cache_ram.map(|mib| u64::try_from(mib).map_or(u64::MAX, |mib| mib.saturating_mul(1 << 20))),
            disk: self.cache_disk.clone(),
            disk_bytes: self.cache_disk_size << 20,
            swa_full: self.swa_full,
            deterministic: self.deterministic,
            similarity: self.slot_prompt_similarity,
            draft_cache_type: self.companions.draft_cache_type(),
            ..defaults
        }
    }

    /// Chooses the device and loads a model that has been found, beside those that are loaded already. `options` are
    /// [`Self::options`], perhaps with changes.
    pub fn start_among(
        &self,
        files: &LocalModel,
        options: Options,
        others: Option<&dyn Neighbours>,
    ) -> Result<LoadedModel> {
        let (gguf, plan) = self.plan(files, options)?;
        let loaded = fleet::load_among(gguf, &plan, others)?;
        tracing::info!("{}", loaded.summary(&files.path.to_string_lossy()));
        Ok(loaded)
    }

    /// Opens a model that has been found, and says how the flags want it loaded.
    pub fn plan(&self, files: &LocalModel, options: Options) -> Result<(Gguf, LoadPlan)> {
        let gguf = self.model.open(&files.path)?;
        let mut plan = LoadPlan {
            projector: self.companions.projector_path(&self.model, files, &gguf)?,
            image_tokens: self.companions.image_tokens(),
            draft: self.companions.draft_path(&self.model)?,
            head: self.companions.head_path(&self.model, files),
            drafts: self.companions.drafts(),
            embeddings: self.embedding.embeddings,
            pooling: self.embedding.pooling(),
            adapters: self
                .adapters
                .files()
                .into_iter()
                .chain(files.adapters.iter().map(|path| (path.clone(), 1.0)))
                .collect(),
            device: self.model.device.clone(),
            offload: self.model.offload(),
            threads: self.model.threads(),
            options,
        };
        self.overrides.apply(&gguf, &mut plan.device, &mut plan.offload)?;
        Ok((gguf, plan))
    }
}
