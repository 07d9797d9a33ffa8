//! Stores that are plain folders of GGUF files: `--models-dir`, and LM Studio's.

use std::fs;
use std::path::{Path, PathBuf};

use super::{LocalModel, Store, label};
use crate::error::{Context, Result};
use crate::hub::repository::{borrowed, files_below, names_in};
use crate::hub::select::{self, Companion};

/// The models below a folder that holds one model's quants, the preferred one first, each named by its label.
fn quants(folder: &Path, store: Store) -> Vec<LocalModel> {
    let mut paths = files_below(folder);
    paths.retain(|path| !path.starts_with('.'));
    let paths = borrowed(&paths);
    let mut models = select::models(&paths);
    let preferred = select::choose(&paths, None);
    models.sort_by_key(|model| Some(*model) != preferred);
    let describe = |first: &str| {
        let companion = |kind| Some((kind, folder.join(select::companion_of(kind, &paths, first)?)));
        let companions = Companion::ALL.into_iter().filter_map(companion).collect();
        LocalModel { name: label(&paths, first), store, companions, ..LocalModel::at(folder.join(first)) }
    };
    models.into_iter().map(describe).collect()
}

/// As llama-server names them: a file by its stem, and a folder by its name. More quants in a folder are `NAME:QUANT`.
pub fn in_folder(root: &Path) -> Result<Vec<LocalModel>> {
    fs::read_dir(root).context(|| format!("cannot use --models-dir {}", root.display()))?;
    let mut models = Vec::new();
    for name in names_in(root).into_iter().filter(|name| !name.starts_with('.')) {
        let path = root.join(&name);
        for (index, mut model) in quants(&path, Store::Folder).into_iter().enumerate() {
            model.name = format!("{name}:{}", model.name);
            if index == 0 {
                model.aliases.push(std::mem::replace(&mut model.name, name.clone()));
            }
            models.push(model);
        }
        if path.is_file() && !select::models(&[&name]).is_empty() {
            let stem = &name[..name.len() - ".gguf".len()];
            let stem = stem.rsplit_once("-00001-of-").map_or(stem, |(stem, _)| stem);
            models.push(LocalModel { name: stem.into(), store: Store::Folder, ..LocalModel::at(path) });
        }
    }
    Ok(models)
}

/// The folder that LM Studio's settings name, or else its usual ones.
fn lm_studio_folder() -> Option<PathBuf> {
    let user = dirs::home_dir()?;
    let pointed = fs::read_to_string(user.join(".lmstudio-home-pointer")).ok().map(|path| PathBuf::from(path.trim()));
    let mut homes = pointed.into_iter().chain([user.join(".lmstudio"), user.join(".cache/lm-studio")]);
    let home = homes.find(|home| home.is_dir())?;
    let settings = fs::read(home.join("settings.json")).unwrap_or_default();
    let settings: serde_json::Value = serde_json::from_slice(&settings).unwrap_or_default();
    Some(settings["downloadsFolder"].as_str().map_or(home.join("models"), PathBuf::from))
}

/// `PUBLISHER/Name-GGUF` is `name`, or `name@quant` if it has several. A second publisher's is `publisher/name`.
pub fn of_lm_studio() -> Vec<LocalModel> {
    let Some(root) = lm_studio_folder() else { return Vec::new() };
    let mut models = Vec::new();
    let mut keys = Vec::new();
    for publisher in names_in(&root) {
        for repository in names_in(&root.join(&publisher)) {
            let quants = quants(&root.join(&publisher).join(&repository), Store::LmStudio);
            let count = quants.len();
            let short = repository.to_lowercase().trim_end_matches("-gguf").to_owned();
            let long = format!("{}/{short}", publisher.to_lowercase());
            let key = if keys.contains(&short) { &long } else { &short };
            for (index, mut model) in quants.into_iter().enumerate() {
                let with_quant = format!("{key}@{}", model.name.to_lowercase());
                model.name = if count == 1 { key.clone() } else { with_quant.clone() };
                model.aliases = if index == 0 { vec![with_quant, key.clone(), long.clone()] } else { Vec::new() };
                model.aliases.retain(|alias| *alias != model.name);
                model.aliases.dedup();
                models.push(model);
            }
            keys.extend((count > 0).then_some(short));
        }
    }
    models
}
