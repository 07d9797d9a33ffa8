//! A model that a server offers, whether it is loaded or not.

use std::sync::OnceLock;
use std::time::Duration;

use super::load::Neighbours;
use super::summary::Summary;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::hub::stores::{LocalModel, Store};
use crate::models::Model;

pub type Loader<S> = Box<dyn Fn(&Listing<S>, &dyn Neighbours) -> Result<S> + Send + Sync>;

/// All that tells one listing from another.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Definition {
    pub name: String,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    pub store: Store,
    /// What `-hf` would call it.
    pub repository: Option<String>,
    /// Those that a preset gives it, and those for all models.
    pub flags: Vec<String>,
    /// It answers to its name, and is in no list.
    pub is_hidden: bool,
    pub loads_at_start: bool,
    /// How long it stays loaded without a request.
    pub idle_limit: Option<Duration>,
}

pub struct Listing<S> {
    pub definition: Definition,
    /// Those of a model that is not downloaded yet are set by its loader.
    pub files: OnceLock<LocalModel>,
    pub(super) loader: Loader<S>,
    summary: OnceLock<Summary>,
}

impl<S> Listing<S> {
    pub fn new(definition: Definition, files: Option<LocalModel>, loader: Loader<S>) -> Self {
        Self { definition, files: files.map(OnceLock::from).unwrap_or_default(), loader, summary: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        &self.definition.name
    }

    /// The first call reads the file's header. Nothing is known of a file that is absent or damaged.
    pub fn summary(&self) -> Summary {
        let read = || {
            let gguf = Gguf::open(&self.files.get()?.path).ok()?;
            Some(self.summary.get_or_init(|| Summary::new(&gguf, Model::new(&gguf).ok().as_ref())))
        };
        self.summary.get().or_else(read).cloned().unwrap_or_default()
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.definition == other.definition && self.files.get() == other.files.get()
    }
}
