use std::fs;

use tempfile::TempDir;

use super::value::Array;
use super::*;
use crate::testing::fixture;

/// A file with one F32 tensor of three values per name, each filled with its name's first byte.
fn file(keys: &[(&str, Value)], tensors: &[&str]) -> Vec<u8> {
    let mut writer = Writer::new();
    for (key, value) in keys.iter() {
        writer.set(key, value.clone());
    }
    for name in tensors.iter() {
        writer.declare(name, DType::F32, &[3]).unwrap();
    }
    let mut data = writer.start(Vec::new()).unwrap();
    let bytes: Vec<_> = tensors.iter().flat_map(|name| [name.as_bytes()[0]; 12]).collect();
    for piece in bytes.chunks(5) {
        data.write(piece).unwrap();
    }
    data.finish().unwrap()
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("mon modèle.gguf");
    fs::write(&path, bytes).unwrap();
    Gguf::open(&path)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("should fail").to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

fn every_type() -> Vec<(&'static str, Value)> {
    let nested = Array::Nested(vec![Array::U8(vec![1]), Array::String(vec![])]);
    vec![
        ("u8", 1u8.into()),
        ("i8", (-2i8).into()),
        ("u16", 3u16.into()),
        ("i16", (-4i16).into()),
        ("u32", 5u32.into()),
        ("i32", (-6i32).into()),
        ("u64", u64::MAX.into()),
        ("i64", i64::MIN.into()),
        ("f32", 0.5f32.into()),
        ("f64", 0.25f64.into()),
        ("bool", true.into()),
        ("string", "né\n".into()),
        ("list", vec![1i16, 2].into()),
        ("nested", Value::Array(nested)),
    ]
}

#[test]
fn rewriting_a_converted_model_gives_the_same_bytes() {
    let model = Gguf::open(&fixture("mamba.gguf")).unwrap();
    let mut writer = Writer::new();
    for (key, value) in model.metadata() {
        writer.set(key, value.clone());
    }
    for tensor in model.tensors().iter() {
        writer.declare(&tensor.name, tensor.dtype, &tensor.dims).unwrap();
    }
    let mut data = writer.start(Vec::new()).unwrap();
    for tensor in model.tensors() {
        tensor.data.release();
        data.write(&tensor.data).unwrap();
    }
    assert!(data.finish().unwrap() == fs::read(fixture("mamba.gguf")).unwrap());
}

#[test]
fn every_type_version_and_alignment_reads_back() {
    for (version, alignment) in [(2, 1u32), (3, 8), (3, 4096)] {
        let mut keys = every_type();
        keys.push(("general.alignment", alignment.into()));
        let mut bytes = file(&keys, &["a", "b é"]);
        bytes[4] = version;
        bytes.extend([0; 100]);
        let model = open(&bytes).unwrap();
        assert!(model.metadata().eq(keys.iter().map(|(key, value)| (*key, value))));
        assert_eq!(*model.tensor("b é").unwrap().data, [b'b'; 12]);
    }
}

#[test]
fn values_convert_when_they_fit() {
    let model = open(&file(&every_type(), &[])).unwrap();
    assert_eq!(model.req::<usize>("u8").unwrap(), 1);
    assert_eq!(model.req::<f32>("f64").unwrap(), 0.25);
    assert_eq!(model.req::<Vec<u32>>("u16").unwrap(), [3]);
    assert_eq!(model.req::<Vec<u64>>("list").unwrap(), [1, 2]);
    assert_eq!(model.opt::<bool>("absent").unwrap(), None);
    assert_fails(model.req::<u32>("i8"), "key i8 is i8 -2, but must be an integer from 0");
    assert_fails(model.opt::<u32>("string"), "key string is string");
    assert_fails(model.req::<u32>("absent"), "lacks the metadata key absent");
}

#[test]
fn overrides_replace_and_add_keys() {
    let mut model = open(&file(&every_type(), &[])).unwrap();
    for setting in ["u32=int:9", "f32=float:1e4", "bool=bool:false", "new=str:a=b:c"] {
        model.set_override(setting).unwrap();
    }
    assert_eq!(
        (model.req("u32").unwrap(), model.req("f32").unwrap(), model.req("bool").unwrap()),
        (9u32, 1e4f32, false)
    );
    assert_eq!(model.req::<String>("new").unwrap(), "a=b:c");
    for setting in ["u32", "u32=9", "u32=int:x", "=int:1", "u32=long:1"] {
        assert_fails(model.set_override(setting), "KEY=int:8");
    }
}

#[test]
fn files_that_are_not_models_say_what_they_are() {
    assert_fails(open(b""), "empty");
    assert_fails(open(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"), "Git LFS pointer");
    assert_fails(open(b"\n<!DOCTYPE html><title>Sign in</title>"), "HTML page");
    assert_fails(open(b"\x10\0\0\0\0\0\0\0{\"a\":{}}"), "safetensors");
    assert_fails(open(b"GGUF\0\0\0\x03"), "big-endian");
    assert_fails(open(b"GGUF\x01\0\0\0"), "version 1");
    assert_fails(open(b"hello"), "not a GGUF file");
    assert_fails(Gguf::open(&fixture("absent.gguf")), "absent.gguf");
    assert_fails(Gguf::open(&fixture("")), "is a folder");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = file(&every_type(), &["a", "b"]);
    for len in MAGIC.len()..=bytes.iter().rposition(|&byte| byte == b'b').unwrap() {
        assert_fails(parse::parse(&bytes[..len].to_vec().into()), "truncated");
    }
}

#[test]
fn no_damaged_count_is_trusted() {
    let bytes = file(&every_type(), &["a", "b"]);
    for at in 0..bytes.len() - 8 {
        for number in [0, 9, 1 << 31, 1 << 62, u64::MAX] {
            let mut damaged = bytes.clone();
            damaged[at..at + 8].copy_from_slice(&number.to_le_bytes());
            for tensor in parse::parse(&damaged.into()).map(|(_, tensors)| tensors).unwrap_or_default() {
                assert_eq!(tensor.data.len(), tensor.dtype.row_bytes(tensor.dims.iter().product()));
            }
        }
    }
    let deep = (0..20).fold(Array::U8(vec![]), |inner, _| Array::Nested(vec![inner]));
    assert_fails(open(&file(&[("deep", Value::Array(deep))], &[])), "nest");
}

#[test]
fn split_files_join_from_any_part_and_a_missing_one_is_named() {
    let folder = TempDir::new().unwrap();
    let path = |part: u16| folder.path().join(format!("my-model-{:05}-of-00003.gguf", part + 1));
    for (part, name) in (0u16..).zip(["a", "b", "c"]) {
        let keys = [("split.no", part.into()), ("split.count", 3u16.into()), ("split.tensors.count", 3i32.into())];
        fs::write(path(part), file(&keys, &[name])).unwrap();
    }
    for part in 0..3 {
        let model = Gguf::open(&path(part)).unwrap();
        assert_eq!((model.req::<u32>("split.no").unwrap(), model.tensors().len()), (0, 3));
        assert_eq!(*model.tensor("c").unwrap().data, [b'c'; 12]);
        assert_eq!(model.file_bytes(), 3 * path(0).metadata().unwrap().len());
    }
    assert_fails(open(&fs::read(path(0)).unwrap()), "one of 3 parts");
    fs::copy(path(2), path(1)).unwrap();
    assert_fails(Gguf::open(&path(0)), "is not part 2 of 3");
    fs::remove_file(path(1)).unwrap();
    assert_fails(Gguf::open(&path(0)), "my-model-00002-of-00003.gguf is missing: download all 3 parts");
}

#[test]
fn the_writer_refuses_data_that_does_not_match_its_declarations() {
    let start = || {
        let mut writer = Writer::new();
        writer.declare("a", DType::F16, &[2]).unwrap();
        assert_fails(writer.declare("a", DType::F16, &[2]), "twice");
        assert_fails(writer.declare("b", DType::Q8_0, &[33]), "multiple of 32");
        writer.start(Vec::new()).unwrap()
    };
    assert_fails(start().write(&[0; 5]), "more than");
    assert_fails(start().finish(), "lacks");
}
