//! Brings a model and its companions to what the hub has now.

use std::path::PathBuf;

use super::client::{Client, Revision};
use super::convert::{self, FileType};
use super::repository::Repository;
use super::select::{self, Companion, Spec};
use super::{Hub, UNWATCHED, Watch, headers};
use crate::error::{Result, bail};

/// How much of a file is searched for its architecture, which writers put first.
const HEADER_BYTES: u64 = 64 << 10;

enum Weights {
    /// Its only or first part.
    Gguf(String),
    Safetensors(FileType),
}

/// The files that a model needs of a repository's latest revision.
pub struct Pull {
    hub: Hub,
    repo: String,
    quant: Option<String>,
    revision: Revision,
    weights: Weights,
    companions: Vec<String>,
}

impl Pull {
    /// Asks the hub, even one that is `offline`. Of `companions`, those that the repository has are taken.
    pub fn plan(hub: &Hub, spec: &str, companions: &[Companion]) -> Result<Self> {
        let Spec { repo, quant } = Spec::parse(spec)?;
        let revision = Client::new(hub, repo, UNWATCHED).list()?;
        let paths = revision.paths();
        let models = select::models(&paths);
        let is_convertible = paths.iter().any(|path| path.ends_with(".safetensors")) && paths.contains(&"config.json");
        let named = quant.unwrap_or_default();
        let weights = match (select::choose(&paths, quant), FileType::for_quant(quant)) {
            (Some(first), _) => Weights::Gguf(first.into()),
            (None, Some(file_type)) if is_convertible => Weights::Safetensors(file_type),
            _ if !models.is_empty() => {
                bail!("{repo}:{named} resolves no file to download: choose from {}", models.join(", "))
            }
            _ if is_convertible => {
                bail!("{repo} has only safetensors, which convert to F16, Q8_0 or Q4_0, not {named}")
            }
            _ => bail!("{repo} has no GGUF or safetensors model: use a GGUF repository"),
        };
        let companions =
            companions.iter().filter_map(|&kind| select::companion(kind, &paths, quant)).map(String::from).collect();
        Ok(Self { hub: hub.clone(), repo: repo.into(), quant: quant.map(String::from), revision, weights, companions })
    }

    fn repository(&self) -> Repository<'_> {
        Repository::new(&self.hub, &self.repo)
    }

    /// Returns the model's path. Files that have not changed are not downloaded again.
    pub fn run(&self, watch: Watch) -> Result<PathBuf> {
        let repository = self.repository();
        let client = Client::new(&self.hub, &self.repo, watch);
        let path = match &self.weights {
            Weights::Gguf(first) => self.fetch_gguf(&client, first)?,
            Weights::Safetensors(file_type) => self.convert(&client, *file_type)?,
        };
        for companion in &self.companions {
            repository.fetch(&client, &self.revision, companion)?;
        }
        repository.forget_lacks();
        Ok(path)
    }

    /// As [`Self::run`], but the file that the hub would give stays at the revision that is cached.
    pub(super) fn run_unless_cached(&self) -> Result<PathBuf> {
        let cached = match &self.weights {
            Weights::Gguf(first) => self.repository().model(Some(first)),
            Weights::Safetensors(_) => self.repository().converted(self.quant.as_deref()),
        };
        match (cached, &self.hub.headers, &self.weights) {
            (Some(path), ..) => Ok(path),
            (None, None, _) => self.run(UNWATCHED),
            (None, Some(folder), Weights::Gguf(first)) => {
                let client = Client::new(&self.hub, &self.repo, UNWATCHED);
                headers::fetch(&client, &self.revision, first, &folder.join(&self.repo))
            }
            (None, Some(_), Weights::Safetensors(_)) => {
                bail!("{} has no GGUF header to read: segno pull converts its safetensors", self.repo)
            }
        }
    }

    /// Deletes what a run that was stopped has left of files that are not whole.
    pub fn discard_partial_files(&self) {
        self.repository().discard_partial_files(&self.revision);
    }

    fn fetch_gguf(&self, client: &Client, first: &str) -> Result<PathBuf> {
        let repository = self.repository();
        let parts = select::parts(first);
        for part in &parts {
            self.revision.entry(part)?;
        }
        self.check_architecture(client, first)?;
        for part in &parts {
            repository.fetch(client, &self.revision, part)?;
        }
        Ok(repository.snapshot(&self.revision).join(first))
    }

    /// Refuses a model that could not be run. Whatever else is wrong is for the download or the loader to say.
    fn check_architecture(&self, client: &Client, first: &str) -> Result<()> {
        if self.hub.takes_any_architecture || Companion::of(first).is_some() || self.repository().file(first).is_some()
        {
            return Ok(());
        }
        let header = client.beginning(&self.revision, self.revision.entry(first)?, HEADER_BYTES).unwrap_or_default();
        let checked =
            crate::gguf::architecture(&header).map_or(Ok(()), |name| crate::models::check_architecture(&name));
        checked.map_err(|error| error.during(format_args!("{}/{first} is not downloaded", self.repo)))
    }

    fn convert(&self, client: &Client, file_type: FileType) -> Result<PathBuf> {
        let repository = self.repository();
        let snapshot = repository.snapshot(&self.revision);
        let fetch = |path: &str| repository.fetch(client, &self.revision, path);
        let check = || convert::Config::read(&snapshot).map_err(|error| error.during(&self.repo));
        // A model that cannot be converted is refused before its weights are fetched.
        fetch(convert::INPUTS[0])?;
        check()?;
        let mut inputs: Vec<String> = convert::INPUTS.map(String::from).into();
        inputs.retain(|input| self.revision.entry(input).is_ok());
        for input in &inputs {
            fetch(input)?;
        }
        check()?;
        inputs.extend(convert::shards(&snapshot)?);
        let ids = inputs.iter().map(|input| self.revision.entry(input).map(|entry| self.revision.blob_name(entry)));
        let source = ids.collect::<Result<Vec<_>>>()?.join("\n");
        if let Some(path) = repository.converted_from(file_type, &source) {
            return Ok(path);
        }
        for input in &inputs {
            fetch(input)?;
        }
        repository.convert(&snapshot, file_type, &source)
    }
}
