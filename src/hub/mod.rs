//! Finds the models that a user has, and gets others from a Hugging Face hub, converting what is not a GGUF file.

mod client;
pub mod convert;
mod headers;
mod pull;
mod repository;
mod select;
pub mod stores;
#[cfg(test)]
mod tests;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::{
    client::Client,
    repository::Repository,
    select::{Spec, is_safe_path},
    stores::LocalModel,
};
pub use self::{client::hex, pull::Pull, repository::repository_of_snapshot, select::Companion};
use crate::error::{Context, Error, ErrorKind, Result};

/// A repository with this file holds presets in place of a model.
const PRESET_FILE: &str = "preset.ini";

#[derive(Debug, Clone)]
pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    /// segno's own, which has conversions, and what earlier releases downloaded.
    pub cache: PathBuf,
    /// The Hugging Face cache, which other programs use too.
    pub shared_cache: PathBuf,
    pub offline: bool,
    /// Whether a GGUF file is downloaded even if no family has its architecture.
    pub takes_any_architecture: bool,
    /// With this, nothing is downloaded: a file that is not cached gets a stand-in there, with only its header.
    pub headers: Option<PathBuf>,
    retry_delay: Duration,
}

/// Is told of a file's name, the bytes that are there and its size. The download goes on while it returns true.
pub type Watch<'a> = &'a dyn Fn(&str, u64, u64) -> bool;

pub const UNWATCHED: Watch = &|_, _, _| true;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Where llama.cpp looks, in its order. It is under `.cache` on every system.
fn shared_cache() -> Option<PathBuf> {
    let places = [
        ("LLAMA_CACHE", ""),
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ];
    let named = places.into_iter().find_map(|(name, below)| Some(Path::new(&variable(name)?).join(below)));
    named.or_else(|| Some(dirs::home_dir()?.join(".cache/huggingface/hub")))
}

impl Hub {
    pub fn from_env(offline: bool) -> Result<Self> {
        let cache = crate::folders::cache().context(|| "there is no home folder to keep models in: set SEGNO_CACHE")?;
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").or(variable("MODEL_ENDPOINT")).unwrap_or("https://huggingface.co".into()),
            token: variable("HF_TOKEN"),
            shared_cache: shared_cache().unwrap_or_else(|| cache.clone()),
            cache,
            offline,
            takes_any_architecture: false,
            headers: None,
            retry_delay: Duration::from_secs(1),
        })
    }

    /// The path of the GGUF file, or of its first part, for `OWNER/NAME[:QUANT]`. A cached model is used without
    /// asking the hub, so it never changes under its user.
    pub fn resolve(&self, spec: &str) -> Result<PathBuf> {
        let parsed = Spec::parse(spec)?;
        let repository = Repository::new(self, parsed.repo);
        // Without a quant, another cached one is not the default that the hub may have.
        let exact = repository.model(parsed.quant.or(Some(select::PREFERRED[0])));
        if let Some(path) = exact.or_else(|| repository.converted(parsed.quant)) {
            return Ok(path);
        }
        let planned = if self.offline {
            let quant = parsed.quant.map(|quant| format!(":{quant}")).unwrap_or_default();
            let cache = self.shared_cache.display();
            let message = format!("{}{quant} is not in {cache}: run once without --offline", parsed.repo);
            Err(Error::new(ErrorKind::Unavailable, message))
        } else {
            Pull::plan(self, spec, &[])
        };
        match planned {
            Err(error) if error.kind() == ErrorKind::Unavailable => match repository.model(parsed.quant) {
                Some(path) => Ok(path),
                None => repository.convert_cached(parsed.quant).unwrap_or(Err(error)),
            },
            planned => planned?.run_unless_cached(),
        }
    }

    /// What [`Self::resolve`] gives without the network and without converting.
    pub fn cached(&self, spec: &str) -> Option<PathBuf> {
        let spec = Spec::parse(spec).ok()?;
        let repository = Repository::new(self, spec.repo);
        repository.model(spec.quant).or_else(|| repository.converted(spec.quant))
    }

    /// A repository's image projector or draft head, if it has one that goes with the model. Like a model, the answer
    /// is asked for only once.
    pub fn companion(&self, spec: &str, kind: Companion) -> Result<Option<PathBuf>> {
        let spec = Spec::parse(spec)?;
        let repository = Repository::new(self, spec.repo);
        let cached = repository.companion(kind, spec.quant);
        if cached.is_some() || self.offline || repository.is_known_to_lack(kind) {
            return Ok(cached);
        }
        let client = Client::new(self, spec.repo, UNWATCHED);
        let revision = match client.list() {
            // The model may be another program's download, for which this one has no token.
            Err(error) => {
                tracing::warn!("going on without the repository's {} file: {error}", kind.name());
                return Ok(None);
            }
            Ok(revision) => revision,
        };
        match select::companion(kind, &revision.paths(), spec.quant) {
            Some(path) => match &self.headers {
                Some(folder) => headers::fetch(&client, &revision, path, &folder.join(spec.repo)).map(Some),
                None => repository.fetch(&client, &revision, path).map(Some),
            },
            None => {
                repository.note_lack(kind);
                Ok(None)
            }
        }
    }

    /// What the cache has of a model, with its companions.
    pub fn local(&self, spec: &str) -> Option<LocalModel> {
        let path = self.cached(spec)?;
        let spec = Spec::parse(spec).ok()?;
        let repository = Repository::new(self, spec.repo);
        let companion = |kind| Some((kind, repository.companion(kind, spec.quant)?));
        Some(LocalModel {
            companions: Companion::ALL.into_iter().filter_map(companion).collect(),
            ..LocalModel::at(path)
        })
    }

    /// The file of a repository that holds presets. The hub is not asked about one whose model is cached.
    pub fn preset(&self, spec: &str) -> Result<Option<PathBuf>> {
        let parsed = Spec::parse(spec)?;
        let repository = Repository::new(self, parsed.repo);
        let cached = repository.file(PRESET_FILE);
        if cached.is_some() || self.offline || parsed.quant.is_some() || self.cached(spec).is_some() {
            return Ok(cached);
        }
        let client = Client::new(self, parsed.repo, UNWATCHED);
        // Whatever is wrong is for `resolve` to say, or to get round.
        let revision = client.list().ok().filter(|revision| revision.paths().contains(&PRESET_FILE));
        revision.map(|revision| repository.fetch(&client, &revision, PRESET_FILE)).transpose()
    }

    /// Deletes a model under the name that [`stores::cached`] gives it, and with a repository's last one its
    /// companions. Returns the bytes that are freed.
    pub fn remove(&self, name: &str) -> Result<u64> {
        let spec = Spec::parse(name)?;
        Repository::new(self, spec.repo).remove_model(spec.quant.context(|| format!("{name} names no quant"))?)
    }

    /// Deletes one companion, for all the quants that share it.
    pub fn remove_companion(&self, name: &str, kind: Companion) -> Result<u64> {
        let spec = Spec::parse(name)?;
        Repository::new(self, spec.repo).remove_companion(kind, spec.quant)
    }
}

/// A bar on standard error, which shows only on a terminal.
fn progress_bar(what: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(bytes).with_message(what).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
