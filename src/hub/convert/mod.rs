//! Converts a transformers folder with llama or BERT weights in safetensors to a GGUF file.

mod bert;
mod llama;
mod sentencepiece;
#[cfg(test)]
pub(super) mod tests;
mod vocab;
mod weights;

use std::{fs, io::ErrorKind, path::Path};

use serde_json::Value as Json;

pub(super) use self::weights::shards;
use self::{vocab::Vocab, weights::Checkpoint};
use crate::{
    error::{Context, Result, bail, ensure},
    gguf::Writer,
    quant::DType,
};

/// Stored in each file as `segno.converter_version`. Raise it when the output changes: cached files are then remade.
pub const VERSION: u32 = 1;

/// The files besides the weights that a conversion reads, if they exist.
pub(super) const INPUTS: [&str; 10] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "1_Pooling/config.json",
    "modules.json",
];

/// The type of the converted matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FileType {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl FileType {
    /// What `OWNER/NAME[:QUANT]` converts to.
    pub(super) fn for_quant(quant: Option<&str>) -> Option<Self> {
        quant.map_or(Some(Self::Q8_0), |quant| clap::ValueEnum::from_str(quant, true).ok())
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Q8_0 => DType::Q8_0,
            Self::Q4_0 => DType::Q4_0,
        }
    }

    /// The value of `general.file_type`.
    fn code(self) -> u32 {
        match self {
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Q4_0 => 2,
        }
    }
}

/// What config.json says, for each kind of model that can be converted.
pub(super) enum Config {
    Llama(llama::Config),
    Bert(bert::Config),
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder: give the one that holds config.json", folder.display());
        let json = read_json(folder, "config.json")?;
        ensure!(json.is_object(), "{} has no config.json: give a folder saved by transformers", folder.display());
        ensure!(json["quantization_config"].is_null(), "these weights are already quantised: use the original ones");
        match json["model_type"].as_str().unwrap_or("unnamed") {
            family if llama::MODEL_TYPES.contains(&family) => llama::Config::read(&json).map(Self::Llama),
            family if bert::MODEL_TYPES.contains(&family) => bert::Config::read(folder, &json).map(Self::Bert),
            family => {
                let known = [&llama::MODEL_TYPES[..], &bert::MODEL_TYPES].concat().join(", ");
                bail!("only {known} models can be converted, and this one is {family:?}: use a GGUF file of it")
            }
        }
    }
}

/// Writes the model in `folder` to `output`, which appears only once it is complete.
pub fn convert(folder: &Path, name: &str, file_type: FileType, output: &Path) -> Result<()> {
    let config = Config::read(folder)?;
    let checkpoint = Checkpoint::open(folder)?;
    let (architecture, vocabulary, tensors, divisors) = match &config {
        Config::Llama(llama) => ("llama", llama.vocab_size, llama.plan(&checkpoint, file_type)?, llama.rope_divisors()),
        Config::Bert(bert) => ("bert", bert.vocab_size, bert.plan(&checkpoint, file_type)?, None),
    };

    let mut writer = Writer::new();
    writer.set("general.architecture", architecture);
    writer.set("general.name", name);
    writer.set("general.file_type", file_type.code());
    writer.set("general.quantization_version", 2u32);
    writer.set("segno.converter_version", VERSION);
    match &config {
        Config::Llama(llama) => llama.describe(&mut writer),
        Config::Bert(bert) => bert.describe(&mut writer),
    }
    Vocab::read(folder, vocabulary as usize)?.describe(folder, &mut writer)?;
    for tensor in &tensors {
        writer.declare(&tensor.name, tensor.dtype, &tensor.dims)?;
    }
    if let Some(divisors) = &divisors {
        writer.declare("rope_freqs.weight", DType::F32, &[divisors.len()])?;
    }

    writer.save(output, |data| {
        let bar = super::progress_bar(format!("converting {name}"), tensors.iter().map(|t| t.source_bytes()).sum());
        for tensor in &tensors {
            tensor.encode(|bytes| data.write(bytes))?;
            bar.inc(tensor.source_bytes());
        }
        data.write(&divisors.iter().flatten().flat_map(|divisor| divisor.to_le_bytes()).collect::<Vec<_>>())
    })
}

/// The bytes of a file that may be absent.
fn read_optional(folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
    match fs::read(folder.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).context(|| format!("cannot read {}", folder.join(name).display())),
    }
}

/// A JSON file, or null if it is absent.
fn read_json(folder: &Path, name: &str) -> Result<Json> {
    let Some(bytes) = read_optional(folder, name)? else { return Ok(Json::Null) };
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).context(|| format!("{} is not JSON{}", folder.join(name).display(), remedy(text)))
}

/// What to do about a file that does not parse.
fn remedy(bytes: &[u8]) -> &'static str {
    if bytes.starts_with(b"version https://git-lfs") {
        " (it is a Git LFS pointer: run `git lfs pull`)"
    } else {
        " (download it again)"
    }
}
