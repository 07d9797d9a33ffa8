use super::*;
use crate::backend::select::DeviceId;
use crate::check::model::{Feed, Recorded, Trial, recorded_models};
use crate::program::{CacheType, Op, OpKind, PAGE_CELLS, Rows};
use crate::testing::{assert_models_match, fixture, references};

#[test]
fn every_model_matches_transformers_on_the_reference() {
    assert_models_match(&*DeviceId::Reference.open(None).unwrap());
}

#[test]
fn every_spoiled_twin_fails() {
    let cpu = DeviceId::Cpu.open(Some(1)).unwrap();
    for folder in ["families", "real-sizes"].into_iter().filter_map(references) {
        for path in recorded_models(&folder).unwrap() {
            let record = Recorded::beside(&path).unwrap();
            let twin = folder.join("faulty").join(path.file_name().unwrap());
            let mut trial = Trial::new(&*cpu, &twin, record.tokens.len(), record.positions.len()).unwrap();
            let error = record.run(&mut trial, Feed::Whole).expect_err(&twin.display().to_string());
            assert!(error.to_string().contains("log-probability"), "{twin:?}: {error}");
        }
    }
}

#[test]
fn every_architecture_has_a_model_to_test_and_a_row_in_the_manual() {
    let Some(families) = references("families") else { return };
    let paths = [families, fixture(""), fixture("encoders")].map(|folder| recorded_models(&folder).unwrap()).concat();
    let architecture = |path| Gguf::open(path).unwrap().req::<String>("general.architecture").unwrap();
    let tested: Vec<String> = paths.iter().map(|path| architecture(path.as_path())).collect();
    let manual = include_str!("../../docs/models.md");
    for (name, _) in FAMILIES.iter().chain(ENCODERS) {
        assert!(tested.iter().any(|known| known == name), "no model is of {name}");
        assert!(manual.lines().any(|line| line.starts_with('|') && line.contains(&format!("`{name}`"))), "{name}");
    }
}

#[test]
fn layers_that_share_keys_run_on_the_output_rows() {
    let program = load("gemma4", &[]).unwrap().program;
    let stores = |op: &&Op| matches!(&op.kind, OpKind::RopeStore(rope) if rope.store.is_some());
    let last_own = program.ops.iter().rfind(stores).unwrap().layer;
    let later: Vec<&Op> = program.ops.iter().filter(|op| op.layer > last_own).collect();
    assert!(later.iter().any(|op| matches!(op.kind, OpKind::Attend(_))));
    assert!(later.iter().all(|op| program.rows(op) == Rows::Outputs));
}

#[test]
fn a_latent_cache_holds_one_vector_for_all_heads() {
    let Some(folder) = references("real-sizes") else { return };
    let cache = Model::new(&Gguf::open(&folder.join("deepseek-v3.gguf")).unwrap()).unwrap().program.cache;
    assert_eq!(cache.page_bytes(0, CacheType::F16), PAGE_CELLS * 576 * 2);
}

#[test]
fn a_compressed_layer_holds_an_entry_for_each_block_or_page() {
    let Some(folder) = references("families") else { return };
    let cache = Model::new(&Gguf::open(&folder.join("deepseek4.gguf")).unwrap()).unwrap().program.cache;
    let full = cache.groups.iter().position(|&group| group == crate::program::Group::Full).unwrap();
    // Two layers by 4, with heads of 128 and indexers of 64, and one by 128.
    assert_eq!(cache.page_bytes(full, CacheType::F16), 2 * (2 * 8 * (128 + 64) + 128));
}

#[test]
fn what_sparse_attention_streams_and_ngrams_cannot_do_is_refused() {
    let Some(folder) = references("families") else { return };
    for (name, setting, words) in [
        ("qwen4exp", "hyper_connection.count=int:8", "8 residual streams"),
        ("qwen4exp", "attention.indexer.top_k=int:41", "multiple of 4"),
        ("qwen4exp", "ple.layers=int:9", "ple.layers"),
        ("qwen4exp", "ple.conv_kernel=int:5", "13 taps"),
        ("glm5-next", "attention.indexer.kpool=int:5", "power of two"),
        ("glm5-next", "attention.indexer.kpool_select_tail=bool:false", "kpool_select_tail"),
        ("glm5-next", "attention.indexer.types=bool:false", "no indexer"),
        ("deepseek4", "expert_count=int:4", "ffn_gate_tid2eid"),
    ] {
        let mut gguf = Gguf::open(&folder.join(format!("{name}.gguf"))).unwrap();
        gguf.set_override(&format!("{name}.{setting}")).unwrap();
        let message = Model::new(&gguf).err().expect(setting).to_string();
        assert!(message.contains(words), "{setting}: {message}");
    }
}

fn load(name: &str, overrides: &[&str]) -> Result<Model> {
    let mut gguf = Gguf::open(&fixture(&format!("{name}.gguf")))?;
    overrides.iter().try_for_each(|setting| gguf.set_override(setting))?;
    Model::new(&gguf)
}

#[test]
fn unknown_architecture_is_named_beside_the_known_ones() {
    let message = load("llama", &["general.architecture=str:t5"]).err().unwrap().to_string();
    assert!(message.contains("\"t5\"") && message.contains("qwen35"), "{message}");
}

#[test]
fn size_that_contradicts_a_tensor_names_the_tensor() {
    let message = load("llama", &["llama.attention.head_count=int:8"]).err().unwrap().to_string();
    assert!(message.contains("blk.0.attn_q.weight") && message.contains("[256, 512]"), "{message}");
}

#[test]
fn draft_heads_are_not_run() {
    let layers = |overrides| load("qwen3", overrides).unwrap().program.cache.layers.len();
    assert_eq!((layers(&[]), layers(&["qwen3.nextn_predict_layers=int:1"])), (3, 2));
}

#[test]
fn no_size_in_the_metadata_causes_a_panic() {
    let mut refused = 0;
    for path in
        references("families").into_iter().chain([fixture("")]).flat_map(|folder| recorded_models(&folder).unwrap())
    {
        let gguf = Gguf::open(&path).unwrap();
        let architecture: String = gguf.req("general.architecture").unwrap();
        for (key, _) in gguf.metadata().filter(|(key, _)| key.starts_with(&architecture)) {
            for value in [-1_i64, 0, 1, 3, 48, i32::MAX.into(), 1 << 40] {
                let mut changed = gguf.clone();
                changed.set_override(&format!("{key}=int:{value}")).unwrap();
                refused += usize::from(Model::new(&changed).is_err());
            }
        }
    }
    assert!(refused > 200, "only {refused} wrong sizes were refused");
}
