//! The parsers under arbitrary bytes. The crate in fuzz/ drives these targets with libFuzzer, and a test with seeded
//! mutations. A target must not panic, hang or allocate without bound.

mod json;
mod requests;
mod storage;
pub(crate) mod tool_calls;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

pub use json::mutate_json;

use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::error::Result;
use crate::gguf::{Gguf, Writer};
use crate::models::{Model, Projector};
use crate::program::{CacheType, Program, Step};
use crate::sample::{Constraint, Params, Progress, Sampler};
use crate::text::Tokenizer;
use crate::{Token, placement};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 7] = [
    Target { name: "gguf", run: gguf, seeds: headers },
    storage::SLOT_FILE,
    storage::DISK_CACHE,
    Target { name: "tokenizers", run: tokenize, seeds: || vec!["It's 12345 \t\r\n 漢字 e\u{301}<|im_end|> ".into()] },
    Target { name: "gbnf", run: gbnf, seeds: grammars },
    tool_calls::TOOL_CALLS,
    requests::REQUESTS,
];

const MODELS: [&str; 9] =
    ["llama", "gemma3", "gemma3-mmproj", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "qwen35"];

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
        let bytes = fs::read(&path).unwrap();
        let model = Gguf::open(&path).unwrap();
        bytes[..bytes.len() - model.tensors().iter().map(|tensor| tensor.data.len()).sum::<usize>()].to_vec()
    };
    MODELS.map(header).into()
}

fn gguf(data: &[u8]) {
    let folder = Scratch::new();
    let path = folder.0.join("model.gguf");
    fs::write(&path, data).unwrap();
    File::options().write(true).open(&path).and_then(|file| file.set_len(4 << 20)).unwrap();
    let Ok(file) = Gguf::open(&path) else { return };
    load(&file);
    let _ = Tokenizer::from_gguf(&file).map(|tokenizer| tokenizer.encode("a b é\n<s>", true, true));
}

fn load(file: &Gguf) {
    let _ = (
        Model::new(file).and_then(|model| prefill_and_decode(&model.program)),
        Projector::new(file, Default::default()),
    );
}

/// A model that was accepted has shapes that the kernels can take.
fn prefill_and_decode(program: &Program) -> Result<()> {
    let mut sequences = Sequences::new(&program.cache, 1, 8, 0);
    let limits = sequences.limits(2, 1, CacheType::F16);
    let mut backend = placement::load(&*DeviceId::Cpu.open(Some(1))?, program, &limits)?;
    [2, 1].into_iter().try_for_each(|rows| {
        let mut step = Step::default();
        sequences.extend(&mut step, 0, &vec![Token(0); rows], 1);
        backend.run(&step).map(drop)
    })
}

static SENTENCEPIECE: LazyLock<Arc<Tokenizer>> =
    LazyLock::new(|| Arc::new(Tokenizer::from_gguf(&Gguf::open(&fixture("llama.gguf")).unwrap()).unwrap()));

/// GPT-2's alphabet of 256 characters and a few merges, under each kind of splitting rule.
static BYTE_LEVEL: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let merges = ["Ġ Ġ", "Ġ t", "t t", "Ġt t", "1 2", "Ċ Ċ", "' s"];
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let tokens: Vec<_> = alphabet.chain(merges.map(|merge| merge.replace(' ', ""))).collect();
    let under = |rule: &&str| {
        let folder = Scratch::new();
        let mut writer = Writer::new();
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
    for tokenizer in BYTE_LEVEL.iter() {
        assert_eq!(round_trip(tokenizer), text);
    }
}

fn grammars() -> Vec<Vec<u8>> {
    let list =
        "root ::= item (\",\" ws item){0,3} # a list\nitem ::= [^\\x00-\\x1f\"]+ | \"\\u00e9\" .?\nws ::= | [ \\t]*";
    vec![list.into(), "root ::= <|im_end|> !<[300]> (\"a\" root)?".into()]
}

fn gbnf(data: &[u8]) {
    let grammar = Constraint::Gbnf(String::from_utf8_lossy(data).into());
    let Ok(grammar) = Progress::whole(&grammar, &SENTENCEPIECE) else { return };
    let params = Params { seed: 1, ..Params::default() };
    let mut sampler = Sampler::new(&params, &SENTENCEPIECE, Some(&grammar), &[]).unwrap();
    let _ = (0..3).try_for_each(|_| sampler.sample(&mut [0.0; 768]).map(drop));
}

#[test]
fn mutated_inputs_break_no_parser() {
    for Target { name, run, seeds } in TARGETS {
        let seeds = seeds();
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let mut data = seeds[round % seeds.len()].clone();
            for _ in 0..(round / seeds.len()).min(3) {
                let at = rng.usize(..data.len());
                let byte = if rng.bool() { rng.u8(..) } else { data[rng.usize(..data.len())] };
                data.splice(at..at + rng.usize(..2), [byte]);
            }
            let data = mutate_json(&seeds[round % seeds.len()], round as u64).filter(|_| rng.bool()).unwrap_or(data);
            assert!(std::panic::catch_unwind(|| run(&data)).is_ok(), "{name} fails in round {round}");
        }
    }
}

/// Changed bytes seldom hit these few numbers, on which every shape depends.
#[test]
fn no_value_of_a_size_breaks_a_model() {
    let mut faults = Vec::new();
    for name in MODELS {
        let open = || Gguf::open(&fixture(&format!("{name}.gguf"))).unwrap();
        let original = open();
        for (key, _) in original.metadata().filter(|(key, _)| !key.starts_with("tokenizer.")) {
            let Ok(size) = original.req::<u32>(key).map(i64::from) else { continue };
            for value in [-1, 0, 1, 2, 3, size - 1, size + 1, size / 2, size * 2, 1 << 31, u32::MAX.into(), i64::MAX] {
                let mut file = open();
                let setting = format!("{key}=int:{value}");
                file.set_override(&setting).unwrap();
                let run = std::panic::AssertUnwindSafe(|| load(&file));
                faults.extend(std::panic::catch_unwind(run).err().map(|_| setting));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
