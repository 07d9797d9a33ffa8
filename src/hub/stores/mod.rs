//! The models that a user has, wherever they are. Nothing here writes.

mod folders;
mod go_template;
mod ollama;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use self::{folders::in_folder, ollama::Modelfile};
use super::Hub;
use super::convert::FileType;
use super::repository::{Repository, borrowed};
use super::select::{self, Companion};
use crate::error::Result;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Store {
    /// Flags or a preset name it.
    #[default]
    Named,
    /// The Hugging Face cache, or segno's own.
    Cache,
    /// `--models-dir`
    Folder,
    Ollama,
    LmStudio,
}

impl Store {
    /// As `source` in `/models`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Named => "preset",
            Self::Cache => "cache",
            Self::Folder => "models_dir",
            Self::Ollama => "ollama",
            Self::LmStudio => "lm_studio",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LocalModel {
    pub name: String,
    /// More names that it answers to, unless another model has them.
    pub aliases: Vec<String>,
    pub store: Store,
    /// Its only or first part.
    pub path: PathBuf,
    pub companions: Vec<(Companion, PathBuf)>,
    pub adapters: Vec<PathBuf>,
    pub modelfile: Modelfile,
}

impl LocalModel {
    pub fn at(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn companion(&self, kind: Companion) -> Option<PathBuf> {
        self.companions.iter().find(|(own, _)| *own == kind).map(|(_, path)| path.clone())
    }

    /// Of all its parts.
    pub fn bytes(&self) -> u64 {
        let parts = select::parts(&self.path.to_string_lossy());
        parts.iter().filter_map(|part| Path::new(part).metadata().ok()).map(|file| file.len()).sum()
    }

    pub fn modified(&self) -> SystemTime {
        self.path.metadata().and_then(|file| file.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    }
}

/// The one that `wanted` means, of things that each have a name and aliases. A name comes before an alias, and an exact
/// spelling before one in another case, or with or without Ollama's `:latest`.
pub fn by_name<'a, T>(
    all: impl Iterator<Item = &'a T> + Clone,
    wanted: &str,
    names: impl Fn(&T) -> (&String, &[String]),
) -> Option<&'a T> {
    let bare = |name: &str| name.strip_suffix(":latest").unwrap_or(name).to_lowercase();
    let find = |is_wanted: &dyn Fn(&String) -> bool| {
        let named = all.clone().find(|one| is_wanted(names(one).0));
        named.or_else(|| all.clone().find(|one| names(one).1.iter().any(is_wanted)))
    };
    find(&|name| name == wanted).or_else(|| find(&|name| bare(name) == bare(wanted)))
}

/// Those of `folder`, of the caches, of Ollama and of LM Studio. Of two with one name, the earlier is kept.
pub fn all(hub: &Hub, folder: Option<&Path>) -> Result<Vec<LocalModel>> {
    let mut models = folder.map(in_folder).transpose()?.unwrap_or_default();
    for model in cached(hub).into_iter().chain(ollama::models()).chain(folders::of_lm_studio()) {
        if models.iter().all(|known| known.name != model.name) {
            models.push(model);
        }
    }
    Ok(models)
}

/// As `OWNER/NAME:QUANT`, or with a file's path where the quant would mean another file.
pub fn cached(hub: &Hub) -> Vec<LocalModel> {
    let mut models = Vec::new();
    for repo in Repository::names(hub) {
        let repository = Repository::new(hub, &repo);
        let paths = repository.gguf_paths();
        let paths = borrowed(&paths);
        let default = hub.cached(&repo);
        let mut add = |quant: &str, path: PathBuf, companions| {
            let aliases = Vec::from_iter((default.as_ref() == Some(&path)).then(|| repo.clone()));
            let name = format!("{repo}:{quant}");
            models.push(LocalModel { name, aliases, store: Store::Cache, companions, ..LocalModel::at(path) });
        };
        for first in select::models(&paths) {
            let Some(path) = repository.file(first) else { continue };
            let companion = |kind| Some((kind, repository.file(select::companion_of(kind, &paths, first)?)?));
            add(&label(&paths, first), path, Companion::ALL.into_iter().filter_map(companion).collect());
        }
        for file_type in <FileType as clap::ValueEnum>::value_variants() {
            let quant = file_type.dtype().to_string();
            if let Some(path) = repository.converted(Some(&quant))
                && select::choose(&paths, Some(&quant)).is_none()
            {
                add(&quant, path, Vec::new());
            }
        }
    }
    models
}

/// What tells a model from the others among `paths`: its quant, or else its path.
fn label(paths: &[&str], model: &str) -> String {
    select::quant_of(model).filter(|quant| select::choose(paths, Some(quant)) == Some(model)).unwrap_or(model.into())
}
