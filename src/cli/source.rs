//! The flags that say which model is meant.

use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::hub::Hub;
use crate::hub::stores::{self, LocalModel, Store};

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
    /// Download a file even if its architecture is not known
    #[arg(long, hide = true)]
    hf_any_architecture: bool,
    #[arg(skip)]
    stored: Option<LocalModel>,
    #[arg(skip)]
    headers: Option<PathBuf>,
}

impl SourceArgs {
    /// Takes a plain argument: a file if there is one, or else a model of Ollama or LM Studio, or else a repository if it
    /// has that form.
    pub fn choose(&mut self, name: &Path) {
        let find = |name: &str| {
            let all = stores::all(&self.hub().ok()?, None).ok()?;
            let others = all.iter().filter(|model| model.store != Store::Cache);
            stores::by_name(others, name, |model| (&model.name, &model.aliases)).cloned()
        };
        self.stored = name.to_str().filter(|_| !name.exists()).and_then(find);
        let is_repository = |text: &&str| {
            let repository = text.split(':').next().unwrap_or_default();
            let is_path = text.starts_with(['.', '/', '~']) || repository.to_lowercase().ends_with(".gguf");
            repository.matches('/').count() == 1 && !is_path && !name.exists()
        };
        self.hf_repo = name.to_str().filter(is_repository).filter(|_| self.stored.is_none()).map(String::from);
        self.model = Some(name.into());
    }

    /// Has files that are not cached stood in for by their headers, in this folder.
    pub fn fetch_only_headers(&mut self, folder: &Path) {
        self.headers = Some(folder.into());
    }

    pub fn repository(&self) -> Option<&str> {
        self.hf_repo.as_deref()
    }

    pub fn hub(&self) -> Result<Hub> {
        let mut hub = Hub::from_env(self.offline)?;
        hub.token = self.hf_token.clone().or(hub.token);
        hub.takes_any_architecture = self.hf_any_architecture;
        hub.headers.clone_from(&self.headers);
        Ok(hub)
    }

    pub fn file(&self) -> Option<&Path> {
        self.model.as_deref()
    }

    /// The repository, with its quant or its file.
    pub fn spec(&self) -> Option<String> {
        let spec = self.hf_repo.as_ref()?;
        let repo = spec.split_once(':').map_or(spec.as_str(), |(repo, _)| repo);
        Some(self.hf_file.as_ref().map_or(spec.clone(), |file| format!("{repo}:{file}")))
    }

    pub fn path(&self) -> Result<PathBuf> {
        self.files().map(|files| files.path)
    }

    pub fn files(&self) -> Result<LocalModel> {
        match (&self.stored, self.spec()) {
            (Some(stored), _) => Ok(stored.clone()),
            (None, Some(spec)) => self.hub()?.resolve(&spec).map(LocalModel::at),
            (None, None) => {
                self.model.clone().map(LocalModel::at).context(|| "no model is named: give -m FILE or -hf REPO")
            }
        }
    }
}
