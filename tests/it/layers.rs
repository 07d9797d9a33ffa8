//! Imports point one way, and a library stays in the folders that it is for.

use std::collections::BTreeMap;
use std::path::Path;

/// A module may use only those in the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["server", "library", "bench"],
    &["fleet"],
    &["engine"],
    &["media"],
    &["placement"],
    &["check", "storage"],
    &["sched", "backend", "sample", "hub", "synth"],
    &["cache", "models", "text"],
    &["program"],
    &["gguf"],
    &["quant"],
    &["error", "folders"],
];

const LIBRARIES: &[(&str, &[&str])] = &[
    ("tokio::", &["server", "cli"]),
    ("hyper::", &["server"]),
    ("cudarc::", &["backend/cuda"]),
    ("wgpu::", &["backend/wgpu", "backend/select.rs"]),
];

/// Each file's path under src/, and its code without comments or tests.
fn sources(folder: &Path, prefix: &str) -> Vec<(String, String)> {
    let read = |entry: std::fs::DirEntry| {
        let path = entry.path();
        let name = format!("{prefix}{}", entry.file_name().display());
        let is_test = ["tests", "testing", "published.rs", "fuzz"].iter().any(|word| name.contains(word));
        if path.is_dir() {
            return sources(&path, &format!("{name}/"));
        }
        let text = std::fs::read_to_string(path).unwrap();
        let code = text.split("mod tests {").next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
        Vec::from_iter((name.ends_with(".rs") && !is_test).then(|| (name, code.collect::<Vec<_>>().join("\n"))))
    };
    std::fs::read_dir(folder).unwrap().flatten().flat_map(read).collect()
}

/// The first name of each path that follows `root`, braces included.
fn used<'a>(code: &'a str, root: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for rest in code.split(root).skip(1) {
        let mut depth = 0;
        for (at, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            if at == 0 || (depth == 1 && character == ',') {
                let path = rest[at..].trim_start_matches(['{', ',', ' ', '\n']);
                names.extend(path.split(|c: char| !c.is_alphanumeric() && c != '_').next());
            }
            if depth == 0 {
                break;
            }
        }
    }
    names
}

#[test]
fn imports_point_one_way() {
    assert_eq!(used("use crate::{a::{b, c}, d}; crate::e::f()", "crate::"), ["a", "d", "e"]);
    let row = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let mut faults = Vec::new();
    for (path, code) in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "") {
        let module = path.split(['/', '.']).next().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let own = row(module).unwrap_or_else(|| panic!("{module} has no place in LAYERS"));
        let upwards = used(&code, "crate::")
            .into_iter()
            .filter(|&other| other != module && row(other).is_some_and(|row| row <= own));
        let strays = LIBRARIES
            .iter()
            .filter(|(name, homes)| code.contains(name) && !homes.iter().any(|home| path.starts_with(home)));
        faults.extend(upwards.chain(strays.map(|(name, _)| *name)).map(|other| format!("{path} uses {other}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// What a folder's `mod.rs` defines is for all of its files. Among those, none may lead back to itself.
#[test]
fn files_of_a_folder_import_each_other_in_no_circle() {
    let mut imports: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (path, code) in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "") {
        let module = path.trim_end_matches(".rs").trim_end_matches("/mod");
        let Some((folder, _)) = module.rsplit_once('/') else { continue };
        let full = format!("crate::{}::", folder.replace('/', "::"));
        let siblings = [used(&code, "super::"), used(&code, &full)].concat();
        imports.insert(
            module.into(),
            siblings.iter().map(|name| format!("{folder}/{name}")).filter(|other| other != module).collect(),
        );
    }
    // A file that imports none of those that are left is in no circle.
    while let Some(free) = imports.keys().find(|&file| imports[file].iter().all(|other| !imports.contains_key(other))) {
        imports.remove(&free.clone());
    }
    assert!(imports.is_empty(), "these files are in a circle, or lead to one: {:#?}", imports.keys());
}
