//! Gets a model from a Hugging Face hub into a local cache, converting it if it is not a GGUF file.
//!
//! A repository's files lie under `CACHE/OWNER/NAME` at their own paths, and conversions in `converted-vN` beside
//! them. A file has its name only once it is whole, so the folder itself is the index.

mod client;
pub mod convert;
mod select;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::{
    client::{Client, Entry},
    convert::FileType,
    select::{Spec, is_safe_path},
};
use crate::error::{Context, Error, ErrorKind, Result, bail};

/// An empty file in the folder of a repository that has no projector.
const NO_PROJECTOR: &str = ".no-projector";

pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    retry_delay: Duration,
}

impl Hub {
    pub fn from_env(offline: bool) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|v| !v.is_empty());
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").or(variable("MODEL_ENDPOINT")).unwrap_or("https://huggingface.co".into()),
            token: variable("HF_TOKEN"),
            cache: crate::folders::cache().context(|| "there is no home folder to keep models in: set SEGNO_CACHE")?,
            offline,
            retry_delay: Duration::from_secs(1),
        })
    }

    /// The path of the GGUF file, or of its first part, for `OWNER/NAME[:QUANT]`. A cached model is used without
    /// asking the hub, so it never changes under its user.
    pub fn resolve(&self, spec: &str) -> Result<PathBuf> {
        let spec = Spec::parse(spec)?;
        let folder = self.cache.join(spec.repo);
        // Without a quant, another cached one is not the default that the hub may have.
        let exact = || cached(&folder, &spec, spec.quant.or(Some(select::PREFERRED[0])));
        if let Some(path) = exact() {
            return Ok(path);
        }
        let client = Client::new(self, spec.repo);
        let listed = if self.offline {
            let quant = spec.quant.map(|quant| format!(":{quant}")).unwrap_or_default();
            let message =
                format!("{}{quant} is not in {}: run once without --offline", spec.repo, self.cache.display());
            Err(Error::new(ErrorKind::Unavailable, message))
        } else {
            client.list()
        };
        let entries = match listed {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                return without_hub(&folder, &spec).unwrap_or(Err(error));
            }
            listed => listed?,
        };

        let _lock = lock(&folder)?;
        if let Some(path) = exact() {
            return Ok(path);
        }
        let paths: Vec<&str> = entries.iter().map(|entry| entry.path.as_str()).collect();
        let models = select::models(&paths);
        if let Some(first) = select::choose(&models, spec.quant) {
            if !is_whole(&folder, first) {
                let parts = select::parts(first).iter().map(|part| find(&entries, part)).collect::<Result<Vec<_>>>()?;
                parts.into_iter().try_for_each(|part| client.download(part, &folder))?;
            }
            return Ok(folder.join(first));
        }

        let repo = spec.repo;
        let quant = spec.quant.unwrap_or_default();
        let convertible = paths.iter().any(|path| path.ends_with(".safetensors")) && paths.contains(&"config.json");
        let (file_type, output) = match conversion(&folder, &spec) {
            Some(conversion) if convertible => conversion,
            _ if !models.is_empty() => bail!("{repo} has no {quant} file: choose from {}", models.join(", ")),
            _ if convertible => bail!("{repo} has only safetensors, which convert to F16, Q8_0 or Q4_0, not {quant}"),
            _ => bail!("{repo} has no GGUF or safetensors model: use a GGUF repository"),
        };
        // A model that cannot be converted is refused before its weights are fetched.
        client.download(find(&entries, "config.json")?, &folder)?;
        convert::Config::read(&folder).map_err(|error| error.during(repo))?;
        for entry in convert::INPUTS[1..].iter().filter_map(|name| find(&entries, name).ok()) {
            client.download(entry, &folder)?;
        }
        convert::Config::read(&folder).map_err(|error| error.during(repo))?;
        for shard in convert::shards(&folder)? {
            client.download(find(&entries, &shard)?, &folder)?;
        }
        convert_into(&folder, &spec, file_type, output)
    }

    /// A repository's image projector, if it has one. Like a model, the answer is asked for only once.
    pub fn projector(&self, spec: &str) -> Result<Option<PathBuf>> {
        let spec = Spec::parse(spec)?;
        let folder = self.cache.join(spec.repo);
        let mut files = Vec::new();
        list_files(&folder, "", &mut files);
        let cached = select::projector(files.iter().map(String::as_str));
        if cached.is_some() || self.offline || folder.join(NO_PROJECTOR).exists() {
            return Ok(cached.map(|path| folder.join(path)));
        }
        let client = Client::new(self, spec.repo);
        let entries = match client.list() {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!("going on without a projector: {error}");
                return Ok(None);
            }
            listed => listed?,
        };
        let _lock = lock(&folder)?;
        let Some(path) = select::projector(entries.iter().map(|entry| entry.path.as_str())) else {
            return File::create(folder.join(NO_PROJECTOR)).map(|_| None).map_err(Error::system);
        };
        client.download(find(&entries, path)?, &folder).map(|()| Some(folder.join(path)))
    }
}

/// The best that the cache can do alone: another cached quant if none was named, or a conversion of cached weights.
fn without_hub(folder: &Path, spec: &Spec) -> Option<Result<PathBuf>> {
    if let Some(path) = cached(folder, spec, spec.quant) {
        return Some(Ok(path));
    }
    let (file_type, output) = conversion(folder, spec)?;
    // The weights are fetched last, so with them the folder is complete.
    let complete = convert::shards(folder).ok()?.iter().all(|shard| folder.join(shard).is_file());
    complete.then(|| lock(folder).and_then(|_lock| convert_into(folder, spec, file_type, output)))
}

fn convert_into(folder: &Path, spec: &Spec, file_type: FileType, output: PathBuf) -> Result<PathBuf> {
    if !output.is_file() {
        tracing::info!("converting {} to {}", spec.repo, file_type.dtype());
        fs::create_dir_all(folder.join(converted_folder())).map_err(Error::system)?;
        convert::convert(folder, spec.name, file_type, &output)?;
    }
    Ok(output)
}

fn find<'a>(entries: &'a [Entry], path: &str) -> Result<&'a Entry> {
    let entry = entries.iter().find(|entry| entry.path == path);
    entry.context(|| format!("the repository lacks {path}: use another one or another quant"))
}

fn converted_folder() -> String {
    format!("converted-v{}", convert::VERSION)
}

/// The type that a spec converts to, and where the result is kept.
fn conversion(folder: &Path, spec: &Spec) -> Option<(FileType, PathBuf)> {
    let file_type = spec.quant.map_or(Some(FileType::Q8_0), |quant| FileType::from_str(quant, true).ok())?;
    Some((file_type, folder.join(converted_folder()).join(format!("{}-{}.gguf", spec.name, file_type.dtype()))))
}

/// The downloaded model with this quant, or with any; otherwise the spec's conversion.
fn cached(folder: &Path, spec: &Spec, quant: Option<&str>) -> Option<PathBuf> {
    let mut files = Vec::new();
    list_files(folder, "", &mut files);
    let mut models = select::models(&files.iter().map(String::as_str).collect::<Vec<_>>());
    models.retain(|first| is_whole(folder, first));
    let downloaded = select::choose(&models, quant).map(|first| folder.join(first));
    downloaded.or_else(|| conversion(folder, spec).map(|(_, path)| path).filter(|path| path.is_file()))
}

fn is_whole(folder: &Path, first: &str) -> bool {
    select::parts(first).iter().all(|part| folder.join(part).is_file())
}

fn list_files(folder: &Path, prefix: &str, files: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.push(path);
        } else if !path.starts_with("converted-v") {
            list_files(&entry.path(), &format!("{path}/"), files);
        }
    }
}

/// Waits until no other thread or process is filling the folder. The lock ends with the returned file.
fn lock(folder: &Path) -> Result<File> {
    let take = || {
        fs::create_dir_all(folder)?;
        let file = File::create(folder.join(".lock"))?;
        if file.try_lock().is_err() {
            tracing::info!("waiting for another download into {}", folder.display());
            file.lock()?;
        }
        std::io::Result::Ok(file)
    };
    take().map_err(|cause| Error::system(format_args!("cannot use {} ({cause}): set SEGNO_CACHE", folder.display())))
}

/// A bar on standard error, which shows only on a terminal.
fn progress_bar(what: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(bytes).with_message(what).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
