//! The parsers under arbitrary bytes. The crate in fuzz/ drives these targets with libFuzzer, and a test with seeded
//! mutations. A target must not panic, hang or allocate without bound.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use crate::gguf::{Gguf, Writer};
use crate::models::{Model, Projector};
use crate::sample::{Constraint, Params, Sampler};
use crate::text::Tokenizer;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 7] = [
    Target { name: "gguf", run: gguf, seeds: headers },
    crate::engine::fuzz::SLOT_FILE,
    crate::engine::fuzz::DISK_CACHE,
    Target { name: "tokenizers", run: tokenize, seeds: || vec!["It's 12345 \t\r\n 漢字 e\u{301}<|im_end|> ".into()] },
    Target { name: "gbnf", run: gbnf, seeds: grammars },
    crate::text::chat::fuzz::TOOL_CALLS,
    crate::server::fuzz::REQUESTS,
];

/// A file in tests/models.
pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models").join(name)
}

/// An empty folder, which is removed when this is dropped.
pub(crate) struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        let path = std::env::temp_dir().join(format!("segno-fuzz-{:016x}", fastrand::u64(..)));
        fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The test models without their tensors' data, which `gguf` replaces with zeros.
fn headers() -> Vec<Vec<u8>> {
    let header = |name: &str| {
        let path = fixture(&format!("{name}.gguf"));
        let (bytes, model) = (fs::read(&path).unwrap(), Gguf::open(&path).unwrap());
        bytes[..bytes.len() - model.tensors().iter().map(|tensor| tensor.data.len()).sum::<usize>()].to_vec()
    };
    ["llama", "gemma3", "gemma3-mmproj", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "qwen35"]
        .map(header)
        .into()
}

fn gguf(data: &[u8]) {
    let folder = Scratch::new();
    let path = folder.0.join("model.gguf");
    fs::write(&path, data).unwrap();
    File::options().write(true).open(&path).and_then(|file| file.set_len(4 << 20)).unwrap();
    let Ok(file) = Gguf::open(&path) else { return };
    let _ = (Model::new(&file), Projector::new(&file));
    let _ = Tokenizer::from_gguf(&file).map(|tokenizer| tokenizer.encode("a b é\n<s>", true, true));
}

static SENTENCEPIECE: LazyLock<Arc<Tokenizer>> =
    LazyLock::new(|| Arc::new(Tokenizer::from_gguf(&Gguf::open(&fixture("llama.gguf")).unwrap()).unwrap()));

/// GPT-2's alphabet of 256 characters and a few merges, under each kind of splitting rule.
static BYTE_LEVEL: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let merges = ["Ġ Ġ", "Ġ t", "t t", "Ġt t", "1 2", "Ċ Ċ", "' s"];
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let tokens: Vec<_> = alphabet.chain(merges.map(|merge| merge.replace(' ', ""))).collect();
    let under = |rule: &&str| {
        let (folder, mut writer) = (Scratch::new(), Writer::new());
        writer.set("tokenizer.ggml.model", "gpt2");
        writer.set("tokenizer.ggml.pre", *rule);
        writer.set("tokenizer.ggml.tokens", tokens.clone());
        writer.set("tokenizer.ggml.merges", merges.map(String::from).to_vec());
        writer.save(&folder.0.join("vocabulary"), |_| Ok(())).unwrap();
        Tokenizer::from_gguf(&Gguf::open(&folder.0.join("vocabulary")).unwrap()).unwrap()
    };
    let rules = ["llama-bpe", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "deepseek-llm", "smollm", "falcon", "bloom"];
    rules.iter().map(under).collect()
});

/// No byte is lost, though SentencePiece cannot tell its own sign for a space from a space.
fn tokenize(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let round_trip = |tokenizer: &Tokenizer| tokenizer.decode(&tokenizer.encode(&text, false, true), true);
    assert_eq!(round_trip(&SENTENCEPIECE), text.replace('\u{2581}', " "));
    BYTE_LEVEL.iter().for_each(|tokenizer| assert_eq!(round_trip(tokenizer), text));
}

fn grammars() -> Vec<Vec<u8>> {
    let list =
        "root ::= item (\",\" ws item){0,3} # a list\nitem ::= [^\\x00-\\x1f\"]+ | \"\\u00e9\" .?\nws ::= | [ \\t]*";
    vec![list.into(), "root ::= <|im_end|> !<[300]> (\"a\" root)?".into()]
}

fn gbnf(data: &[u8]) {
    let grammar = Constraint::Gbnf(String::from_utf8_lossy(data).into());
    if let Ok(mut sampler) = Sampler::new(&Params { seed: 1, ..Params::default() }, &SENTENCEPIECE, Some(&grammar), &[])
    {
        let _ = (0..3).try_for_each(|_| sampler.sample(&mut [0.0; 768]).map(drop));
    }
}

#[test]
fn mutated_inputs_break_no_parser() {
    for Target { name, run, seeds } in TARGETS {
        let (seeds, mut rng) = (seeds(), fastrand::Rng::with_seed(1));
        for round in 0..200 {
            let mut data = seeds[round % seeds.len()].clone();
            for _ in 0..(round / seeds.len()).min(3) {
                let (at, byte) =
                    (rng.usize(..data.len()), if rng.bool() { rng.u8(..) } else { data[rng.usize(..data.len())] });
                data.splice(at..at + rng.usize(..2), [byte]);
            }
            assert!(std::panic::catch_unwind(|| run(&data)).is_ok(), "{name} fails in round {round}");
        }
    }
}
