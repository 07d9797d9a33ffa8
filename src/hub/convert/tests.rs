use std::collections::BTreeMap;

use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;

use super::*;
use crate::{Token, gguf::Gguf, quant, text::Tokenizer};

pub type Files = BTreeMap<String, Vec<u8>>;

/// One layer of width 32 with two heads of 16, in two shards. Each weight equals the index of its row.
pub fn checkpoint() -> Files {
    let config = json!({"model_type": "llama", "vocab_size": 8, "hidden_size": 32, "intermediate_size": 40,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 5,
        "rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}});
    let tokenizer = json!({"pre_tokenizer": {"type": "ByteLevel"},
        "added_tokens": [{"id": 5, "content": "<end>", "special": true}],
        "model": {"vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4}, "merges": [["a", "b"], "Ġ ab"]}});
    let layer = [
        ("input_layernorm", vec![32]),
        ("self_attn.q_proj", vec![32, 32]),
        ("self_attn.k_proj", vec![16, 32]),
        ("self_attn.v_proj", vec![16, 32]),
        ("self_attn.o_proj", vec![32, 32]),
        ("post_attention_layernorm", vec![32]),
        ("mlp.gate_proj", vec![40, 32]),
        ("mlp.up_proj", vec![40, 32]),
        ("mlp.down_proj", vec![32, 40]),
    ];
    let rest = [("model.embed_tokens", vec![8, 32]), ("model.norm", vec![32]), ("lm_head", vec![8, 32])];
    let shards = [
        ("one.safetensors", layer.map(|(name, shape)| (format!("model.layers.0.{name}.weight"), shape)).to_vec()),
        ("two.safetensors", rest.map(|(name, shape)| (format!("{name}.weight"), shape)).to_vec()),
    ];
    let mut files = Files::new();
    let mut index = json!({});
    for (file, tensors) in shards {
        let values = |shape: &[usize]| -> Vec<u8> {
            (0..shape[0]).flat_map(|row| (row as f32).to_le_bytes().repeat(shape[1..].iter().product())).collect()
        };
        let data: Vec<_> = tensors.iter().map(|(_, shape)| values(shape)).collect();
        let views = tensors.iter().zip(&data).map(|((name, shape), data)| {
            index["weight_map"][name] = json!(file);
            (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap())
        });
        files.insert(file.into(), safetensors::serialize(views, None).unwrap());
    }
    for (name, json) in
        [("config.json", config), ("tokenizer.json", tokenizer), ("model.safetensors.index.json", index)]
    {
        files.insert(name.into(), json.to_string().into());
    }
    files
}

fn with(mut files: Files, name: &str, edit: impl FnOnce(&mut Json)) -> Files {
    let mut json = files.get(name).map_or(Json::Null, |bytes| serde_json::from_slice(bytes).unwrap());
    edit(&mut json);
    files.insert(name.into(), json.to_string().into());
    files
}

fn converted(files: &Files, file_type: FileType) -> Result<Gguf> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files.iter() {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let output = folder.path().join("out.gguf");
    let result = convert(folder.path(), "test", file_type, &output);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), files.len() + usize::from(result.is_ok()));
    result.and_then(|()| Gguf::open(&output))
}

fn values(gguf: &Gguf, name: &str) -> Vec<f32> {
    let tensor = gguf.tensor(name).unwrap();
    let mut values = vec![0.0; tensor.dims.iter().product()];
    quant::decode(tensor.dtype, &tensor.data, &mut values);
    values
}

#[test]
fn rotated_rows_are_paired_and_the_others_kept() {
    let gguf = converted(&checkpoint(), FileType::F16).unwrap();
    let rows = |name| values(&gguf, name).iter().step_by(32).map(|&value| value as u32).collect::<Vec<_>>();
    let head = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
    assert_eq!(rows("blk.0.attn_k.weight"), head);
    assert_eq!(rows("blk.0.attn_q.weight"), [head, head.map(|row| row + 16)].concat());
    assert_eq!(rows("blk.0.attn_v.weight"), Vec::from_iter(0..16));
    assert_eq!(gguf.req::<u32>("segno.converter_version").unwrap(), VERSION);
}

#[test]
fn llama3_scaling_becomes_divisors() {
    // Pair 4 has a wavelength of 4,443: its weight is (8192 / 4443 - 1) / 3 = 0.2813, and 1 / (0.2813 + 0.7187 / 8) = 2.694.
    let expected = [1.0, 1.0, 1.0, 1.0, 2.694, 8.0, 8.0, 8.0];
    let newer = with(checkpoint(), "config.json", |config| {
        config["rope_parameters"] = config["rope_scaling"].take();
        config["rope_parameters"]["rope_theta"] = config["rope_theta"].take();
    });
    for files in [checkpoint(), newer] {
        let divisors = values(&converted(&files, FileType::F16).unwrap(), "rope_freqs.weight");
        assert!(
            divisors.len() == 8 && divisors.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3),
            "{divisors:?}"
        );
    }
}

#[test]
fn each_tensor_gets_a_type_that_suits_it() {
    let gguf = converted(&checkpoint(), FileType::Q4_0).unwrap();
    let types = ["token_embd", "output", "blk.0.ffn_up", "blk.0.ffn_down", "output_norm"]
        .map(|name| gguf.tensor(&format!("{name}.weight")).unwrap().dtype);
    assert_eq!(types, [DType::Q4_0, DType::Q8_0, DType::Q4_0, DType::F16, DType::F32]);
    let tied = with(checkpoint(), "config.json", |config| config["tie_word_embeddings"] = json!(true));
    assert!(converted(&tied, FileType::Q4_0).unwrap().tensor("output.weight").is_none());
}

#[test]
fn both_tokenizer_kinds_convert() {
    let encode = |files: &Files| {
        let tokenizer = Tokenizer::from_gguf(&converted(files, FileType::F16).unwrap()).unwrap();
        assert_eq!((tokenizer.vocab_size(), tokenizer.eos()), (8, Some(Token(5))));
        tokenizer.encode("ab aba<end>", true, true).iter().map(|token| token.0).collect::<Vec<_>>()
    };
    assert_eq!(encode(&checkpoint()), [3, 4, 0, 5]);

    let pieces = ["a", "<s>", "▁", "ab", "ba", "<end>", "b"];
    let as_bpe = with(checkpoint(), "tokenizer.json", |tokenizer| {
        tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "prepend_scheme": "first"});
        let vocab: serde_json::Map<_, _> = pieces.iter().zip(0..).map(|(&text, id)| (text.into(), json!(id))).collect();
        tokenizer["model"] = json!({"byte_fallback": true, "vocab": vocab, "merges": ["b a", "a b"]});
    });
    assert_eq!(encode(&as_bpe), [1, 2, 3, 2, 0, 4, 5]);

    let mut as_proto = checkpoint();
    as_proto.remove("tokenizer.json");
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |(text, id): (&&str, u8)| {
        let kind = if text.starts_with('<') { 3 } else { 1 };
        field(1, &[&field(1, text.as_bytes())[..], &[0x15], &f32::from(id).to_le_bytes(), &[0x18, kind]].concat())
    };
    let bpe_without_prefix = [field(2, &[0x18, 2]), field(3, &[0x18, 0])];
    as_proto.insert(
        "tokenizer.model".into(),
        pieces.iter().zip(0..).map(piece).chain(bpe_without_prefix).flatten().collect(),
    );
    assert_eq!(encode(&as_proto), [1, 3, 2, 0, 4, 5]);
}

#[test]
fn what_cannot_be_converted_is_named_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in checkpoint().iter() {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let onto_folder = convert(folder.path(), "test", FileType::F16, folder.path());
    assert!(onto_folder.unwrap_err().to_string().contains("not a plain file"));
    let config = |key: &str, value: Json| with(checkpoint(), "config.json", |config| config[key] = value);
    let replaced = |name: &str, bytes: Option<&[u8]>| {
        let mut files = checkpoint();
        files.remove(name);
        files.extend(bytes.map(|bytes| (name.into(), bytes.into())));
        files
    };
    for (files, cause) in [
        (config("model_type", json!("gpt2")), "\"gpt2\""),
        (config("num_attention_heads", json!(0)), "head counts"),
        (config("num_hidden_layers", json!(u32::MAX)), "model.layers.1.input_layernorm"),
        (config("num_hidden_layers", json!(0)), "has no place"),
        (config("vocab_size", json!(u32::MAX)), "implies"),
        (config("rope_scaling", json!({"type": "longrope"})), "longrope"),
        (config("quantization_config", json!({})), "already quantised"),
        (replaced("config.json", None), "no config.json"),
        (replaced("tokenizer.json", None), "neither"),
        (replaced("two.safetensors", None), "two.safetensors"),
        (replaced("two.safetensors", Some(b"version https://git-lfs.github.com/spec/v1")), "git lfs pull"),
        (replaced("one.safetensors", Some(&checkpoint()["one.safetensors"][..5000])), "download it again"),
        (
            with(checkpoint(), "tokenizer.json", |t| t["pre_tokenizer"]["add_prefix_space"] = json!(true)),
            "pre-tokenizer",
        ),
        (with(checkpoint(), "model.safetensors.index.json", |i| i["weight_map"]["x"] = json!("../x")), "outside"),
    ] {
        let message = converted(&files, FileType::Q8_0).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
