//! The flags that say which model is meant.

use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::hub::Hub;

#[derive(Debug, clap::Args)]
pub struct SourceArgs {
    /// A GGUF file, or any part of a split one
    #[arg(short, long, env = "LLAMA_ARG_MODEL", value_name = "FILE")]
    pub model: Option<PathBuf>,
    /// A Hugging Face repository to download from, or to find in the cache
    #[arg(long, visible_alias = "hf", alias = "hfr", env = "LLAMA_ARG_HF_REPO", value_name = "OWNER/NAME[:QUANT]")]
    pub hf_repo: Option<String>,
    /// A file of that repository, in place of a quant
    #[arg(long, alias = "hff", env = "LLAMA_ARG_HF_FILE", value_name = "FILE", requires = "hf_repo")]
    hf_file: Option<String>,
    /// The access token for a gated or private repository [default: $HF_TOKEN]
    #[arg(long, alias = "hft", value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only the cache, never the network
    #[arg(long, env = "LLAMA_ARG_OFFLINE", value_parser = clap::builder::BoolishValueParser::new())]
    offline: bool,
}

impl SourceArgs {
    /// Takes a plain argument: a repository if it has that form and no file has that name, and otherwise a file.
    pub fn choose(&mut self, name: &Path) {
        let is_repository = |text: &&str| {
            let repository = text.split(':').next().unwrap_or_default();
            let is_path = text.starts_with(['.', '/', '~']) || repository.to_lowercase().ends_with(".gguf");
            repository.matches('/').count() == 1 && !is_path && !name.exists()
        };
        self.hf_repo = name.to_str().filter(is_repository).map(String::from);
        self.model = Some(name.into());
    }

    pub fn repository(&self) -> Option<&str> {
        self.hf_repo.as_deref()
    }

    pub fn hub(&self) -> Result<Hub> {
        let mut hub = Hub::from_env(self.offline)?;
        hub.token = self.hf_token.clone().or(hub.token);
        Ok(hub)
    }

    pub fn path(&self) -> Result<PathBuf> {
        let Some(spec) = &self.hf_repo else {
            return self.model.clone().context(|| "no model is named: give -m FILE or -hf REPO");
        };
        let repo = spec.split_once(':').map_or(spec.as_str(), |(repo, _)| repo);
        self.hub()?.resolve(&self.hf_file.as_ref().map_or(spec.clone(), |file| format!("{repo}:{file}")))
    }
}
