//! Every shader through Dawn's compiler, which holds it to rules that naga lets pass, such as that of uniformity.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use super::super::{Gpu, Variants, Wgpu};
use super::open;
use crate::backend::Device;
use crate::backend::sequences::Sequences;
use crate::testing::skip;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The source of every pipeline that the ops of `segno check` have, with all variants and with none.
fn sources(device: &Wgpu) -> BTreeSet<String> {
    let listed = Arc::new(Mutex::new(BTreeSet::new()));
    let programs: Vec<_> = crate::check::all().iter().filter_map(|case| case.program()).collect();
    // Cooperative matrices are wgpu's own extension.
    let all = Variants { cooperative: false, ..Variants::possible(wgpu::Features::all()) };
    for variants in [all, Variants::default()] {
        let mut gpu = Gpu::clone(&device.gpu);
        gpu.variants = variants;
        gpu.listed = Some(listed.clone());
        let device = Wgpu { gpu: Arc::new(gpu), ..device.clone() };
        for (program, cache_type) in &programs {
            let limits = Sequences::new(&program.cache, 1, 16, 0).limits(16, 16, *cache_type);
            device.load(program, &limits).unwrap();
        }
    }
    let mut sources = listed.lock().unwrap().clone();
    sources.insert(std::fs::read_to_string(Path::new(ROOT).join("shaders/ceilings.wgsl")).unwrap());
    sources
}

/// Dawn's messages, if it refuses any of the sources.
fn compile<'a>(dawn: &Path, sources: impl IntoIterator<Item = &'a String>) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    for (index, source) in sources.into_iter().enumerate() {
        std::fs::write(folder.path().join(format!("{index}.wgsl")), source).unwrap();
    }
    let script = Path::new(ROOT).join("src/backend/wgpu/tests/dawn.mjs");
    let output = Command::new("node").args([&script, dawn, folder.path()]).output().unwrap();
    let messages = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(()) } else { Err(messages) }
}

#[test]
fn dawn_accepts_every_shader() {
    let Some(dawn) = std::env::var_os("SEGNO_TEST_DAWN").map(PathBuf::from) else {
        return skip("SEGNO_TEST_DAWN does not name the folder of the npm package webgpu");
    };
    let Some(device) = open(None, u64::MAX) else { return };
    let sources = sources(&device);
    for folder in ["shaders", "shaders/blocks"] {
        let paths = std::fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.is_file() && !path.ends_with("gemm_cooperative.wgsl")) {
            let text = std::fs::read_to_string(&path).unwrap().replace("_X", "_a");
            assert!(sources.iter().any(|source| source.contains(&text)), "no pipeline has {path:?}");
        }
    }
    println!("{} sources", sources.len());
    compile(&dawn, &sources).unwrap_or_else(|messages| panic!("{messages}"));

    let load = "workgroupUniformLoad(&chosen)";
    let planted = sources.iter().find(|source| source.contains(load)).unwrap().replace(load, "chosen");
    assert!(compile(&dawn, [&planted]).unwrap_err().contains("uniform control flow"));
}
