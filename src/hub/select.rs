//! Which files of a repository a spec means.

use crate::error::{Result, ensure};

/// Tried in order when a spec names no quant.
pub const PREFERRED: [&str; 3] = ["Q4_K_M", "Q8_0", "Q4_0"];
/// GGUF files that accompany a model and are not one.
const COMPANIONS: [&str; 5] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-"];

/// `OWNER/NAME[:QUANT]`, in which the quant may also be a file's name.
pub struct Spec<'a> {
    pub repo: &'a str,
    pub name: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> Spec<'a> {
    pub fn parse(spec: &'a str) -> Result<Self> {
        let bare =
            ["https://", "huggingface.co/", "hf.co/"].iter().fold(spec.trim(), |s, p| s.strip_prefix(p).unwrap_or(s));
        let (repo, quant) = bare.split_once(':').unwrap_or((bare, ""));
        let repo = repo.trim_end_matches('/');
        let (owner, name) = repo.split_once('/').unwrap_or_default();
        let plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        ensure!(
            plain(owner) && plain(name) && is_safe_path(owner) && is_safe_path(name),
            "{spec:?} is not a repository: write OWNER/NAME or OWNER/NAME:QUANT"
        );
        Ok(Self { repo, name, quant: Some(quant).filter(|quant| !matches!(*quant, "" | "latest")) })
    }
}

/// Whether a path from the network stays inside the folder that it is joined to, on any system.
pub fn is_safe_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
        && !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
}

/// The GGUF models among `paths`, each as its only or first part.
pub fn models<'a>(paths: &[&'a str]) -> Vec<&'a str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        let companion = name.contains(COMPANIONS[0]) || COMPANIONS.iter().any(|start| name.starts_with(start));
        name.ends_with(".gguf") && !companion && parts(path)[0] == *path
    };
    let mut models: Vec<&str> = paths.iter().copied().filter(is_model).collect();
    // The plainest name wins among several of one quant.
    models.sort_by_key(|path| (path.len(), *path));
    models
}

/// The image projector among `paths`: at F16 if there is a choice.
pub fn projector<'a>(paths: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let all = paths.filter(|path| path.ends_with(".gguf") && path.to_lowercase().contains(COMPANIONS[0]));
    all.min_by_key(|path| (!has_quant(path, "F16"), path.len(), *path))
}

/// The model with this quant, or the preferred one.
pub fn choose<'a>(models: &[&'a str], quant: Option<&str>) -> Option<&'a str> {
    let with = |quant: &str| models.iter().copied().find(|path| has_quant(path, quant));
    match quant {
        Some(quant) => models.iter().copied().find(|path| *path == quant).or_else(|| with(quant)),
        None => PREFERRED.into_iter().find_map(with).or(models.first().copied()),
    }
}

/// `F16` is not in `x-BF16.gguf`, nor `Q4_K` in `x-Q4_K_M.gguf`.
fn has_quant(path: &str, quant: &str) -> bool {
    let path = path.to_lowercase();
    let quant = quant.to_lowercase();
    path.match_indices(&quant).any(|(at, _)| {
        let before = &path[..at];
        let after = &path[at + quant.len()..];
        !before.ends_with(char::is_alphanumeric) && (after.is_empty() || after.starts_with(['.', '-', '/']))
    })
}

/// Every part of the model that `path` belongs to, in order.
pub fn parts(path: &str) -> Vec<String> {
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let split = || {
        let (start, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = start.rsplit_once('-')?;
        number(index)?;
        Some((1..=number(count)?).map(|index| format!("{stem}-{index:05}-of-{count}.gguf")).collect())
    };
    split().unwrap_or_else(|| vec![path.into()])
}
