use super::*;
use crate::backend::select::DeviceId;
use crate::testing::{assert_models_match, fixture};

#[test]
fn every_model_matches_transformers_on_the_reference() {
    assert_models_match(&*DeviceId::Reference.open(None).unwrap());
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
    for name in ["llama", "gemma3", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "qwen35"] {
        let gguf = Gguf::open(&fixture(&format!("{name}.gguf"))).unwrap();
        for (key, _) in gguf.metadata().filter(|(key, _)| key.starts_with(name)) {
            for value in [-1_i64, 0, 1, 3, 48, i32::MAX.into(), 1 << 40] {
                refused += usize::from(load(name, &[&format!("{key}=int:{value}")]).is_err());
            }
        }
    }
    assert!(refused > 200, "only {refused} wrong sizes were refused");
}
