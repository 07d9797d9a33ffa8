//! Imports point one way, and a library stays in the folders that it is for.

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
        let (path, name) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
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

/// The first name of each path that follows `crate::`, braces included.
fn used(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let mut depth = 0;
        for (at, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            if at == 0 || (depth == 1 && character == ',') {
                let path = rest[at..].trim_start_matches(['{', ',', ' ', '\n']);
                names.extend(path.split(|c: char| !c.is_alphanumeric()).next());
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
    assert_eq!(used("use crate::{a::{b, c}, d}; crate::e::f()"), ["a", "d", "e"]);
    let row = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let mut faults = Vec::new();
    for (path, code) in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "") {
        let module = path.split(['/', '.']).next().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let own = row(module).unwrap_or_else(|| panic!("{module} has no place in LAYERS"));
        let upwards =
            used(&code).into_iter().filter(|&other| other != module && row(other).is_some_and(|row| row <= own));
        let strays = LIBRARIES
            .iter()
            .filter(|(name, homes)| code.contains(name) && !homes.iter().any(|home| path.starts_with(home)));
        faults.extend(upwards.chain(strays.map(|(name, _)| *name)).map(|other| format!("{path} uses {other}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
