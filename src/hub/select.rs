//! Which files of a repository a spec means.

use std::cmp::Reverse;

use crate::error::{Result, ensure};

/// Tried in order when a spec names no quant.
pub const PREFERRED: [&str; 3] = ["Q4_K_M", "Q8_0", "Q4_0"];

/// A GGUF file that goes with a model: its image projector, or a head that drafts for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Companion {
    Projector,
    Mtp,
    Dflash,
    Eagle3,
    Dspark,
}

impl Companion {
    pub const ALL: [Self; 5] = [Self::Projector, Self::Mtp, Self::Dflash, Self::Eagle3, Self::Dspark];

    /// As files and llama-server's API have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Projector => "mmproj",
            Self::Mtp => "mtp",
            Self::Dflash => "dflash",
            Self::Eagle3 => "eagle3",
            Self::Dspark => "dspark",
        }
    }

    /// What a file is for certain. A head's name starts with its kind, or its folder is named after it.
    pub fn of(path: &str) -> Option<Self> {
        let path = path.to_lowercase();
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
        let is_kind = |kind: &Self| match kind {
            Self::Projector => name.contains(kind.name()),
            _ => words(name).next() == Some(kind.name()) || folder.split('/').any(|part| part == kind.name()),
        };
        Self::ALL.into_iter().find(is_kind).filter(|_| name.ends_with(".gguf"))
    }

    /// The kind that a file's name has anywhere. It may be a head, or a model with its head built in.
    fn mentioned_in(path: &str) -> Option<Self> {
        let name = file_name(path).to_lowercase();
        Self::ALL.into_iter().find(|kind| words(&name).any(|word| word == kind.name()))
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '.'])
}

/// The bits of a word such as `Q4_K_M`, `IQ2_XS`, `MXFP4` or `BF16`.
fn bits(word: &str) -> Option<u32> {
    let word = word.to_lowercase();
    let rest = ["iq", "tq", "q", "bf", "fp", "f", "mxfp", "nvfp"].iter().find_map(|start| word.strip_prefix(start))?;
    rest.split('_').next()?.parse().ok()
}

/// The quant in a file's name, or else in its folder's.
pub fn quant_of(path: &str) -> Option<String> {
    path.rsplit(['-', '.', '/']).find(|word| bits(word).is_some()).map(str::to_uppercase)
}

/// `OWNER/NAME[:QUANT]`, in which the quant may also be a file's name.
pub struct Spec<'a> {
    pub repo: &'a str,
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
        Ok(Self { repo, quant: Some(quant).filter(|quant| !matches!(*quant, "" | "latest")) })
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
        // A model that was quantised with an importance matrix may say so beside its quant.
        let is_matrix = file_name(path).to_lowercase().contains("imatrix") && quant_of(file_name(path)).is_none();
        is_first_part(path) && Companion::of(path).is_none() && !is_matrix
    };
    let mut models: Vec<&str> = paths.iter().copied().filter(is_model).collect();
    if models.iter().any(|path| Companion::mentioned_in(path).is_none()) {
        models.retain(|path| Companion::mentioned_in(path).is_none());
    }
    // The plainest name wins among several of one quant.
    models.sort_by_key(|path| (path.len(), *path));
    models
}

pub fn is_first_part(path: &str) -> bool {
    path.to_lowercase().ends_with(".gguf") && parts(path)[0] == path
}

/// The companion for the model with this quant: the one nearest to its folder, and of those a projector at F16, or a
/// head with the model's quant or else the closest one.
pub fn companion<'a>(kind: Companion, paths: &[&'a str], quant: Option<&str>) -> Option<&'a str> {
    companion_of(kind, paths, choose(paths, quant).unwrap_or_default())
}

pub fn companion_of<'a>(kind: Companion, paths: &[&'a str], model: &str) -> Option<&'a str> {
    let models = models(paths);
    let is_kind = |path: &&str| {
        is_first_part(path)
            && !models.contains(path)
            && Companion::of(path).or(Companion::mentioned_in(path)) == Some(kind)
    };
    let wanted = if kind == Companion::Projector { Some("F16".into()) } else { quant_of(model) };
    let bits_of = |quant: &Option<String>| quant.as_deref().and_then(bits).unwrap_or(0);
    let distance = |path: &&'a str| {
        let folder = &path[..path.len() - file_name(path).len()];
        let nearness = model.starts_with(folder).then_some(folder.len());
        let own = quant_of(path);
        (Reverse(nearness), own != wanted, bits_of(&own).abs_diff(bits_of(&wanted)), path.len(), *path)
    };
    paths.iter().copied().filter(is_kind).min_by_key(distance)
}

/// The model among `paths` with this quant, or the preferred one. Any GGUF file can be named by its path.
pub fn choose<'a>(paths: &[&'a str], quant: Option<&str>) -> Option<&'a str> {
    let models = models(paths);
    let with = |quant: &str| models.iter().copied().find(|path| has_quant(path, quant));
    match quant {
        Some(quant) => paths.iter().copied().find(|path| *path == quant && is_first_part(path)).or_else(|| with(quant)),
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
