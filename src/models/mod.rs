//! Turns a GGUF file into a [`Program`]: one small file for each family, over shared blocks.

#[cfg(test)]
mod adapter_tests;
mod bert;
mod blocks;
mod embedding;
#[cfg(test)]
mod file_tests;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mamba;
mod modern_bert;
mod qwen_hybrid;
mod siglip;
#[cfg(test)]
mod tests;

pub use bert::SEGMENT_AXIS;
use blocks::lora::Adapters;
use blocks::net::Net;
pub use blocks::net::{FEATURES, HIDDEN, MEDIA};
pub use embedding::{Embedding, Pooling, normalise};
pub use siglip::Projector;

use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::program::Program;

pub struct Model {
    pub architecture: String,
    pub program: Program,
    /// The context length that the model was trained for.
    pub trained_context: usize,
    /// The length of an embedding.
    pub width: usize,
    /// The tokens that it has embeddings for.
    pub vocabulary: usize,
    /// It attends both ways, keeps nothing and has no logits.
    pub is_encoder: bool,
    /// Present if the program has the output [`HIDDEN`].
    pub embedding: Option<Embedding>,
}

/// What a program does beyond what its file implies.
#[derive(Default)]
pub struct Extras<'a> {
    /// It takes the rows of media tokens from the input [`MEDIA`].
    pub images: bool,
    /// It gives embeddings, even if the file does not say how.
    pub embeddings: bool,
    /// In place of the file's.
    pub pooling: Option<Pooling>,
    /// LoRA files, each with its name. The program takes a scale for each.
    pub adapters: &'a [(String, Gguf)],
}

type Family = fn(&mut Net) -> Result<()>;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
    ("mistral3", llama::llama),
    ("qwen2", llama::qwen),
    ("qwen3", llama::qwen),
    ("qwen3moe", llama::qwen),
    ("gemma3", gemma3::build),
    ("gemma4", gemma4::build),
    ("gpt-oss", gpt_oss::build),
    ("mamba", mamba::mamba),
    ("mamba2", mamba::mamba2),
    ("granitehybrid", granite::build),
    ("qwen3next", qwen_hybrid::qwen3next),
    ("qwen35", qwen_hybrid::qwen35),
    ("qwen35moe", qwen_hybrid::qwen35),
];

const ENCODERS: &[(&str, Family)] = &[
    ("bert", bert::bert),
    ("nomic-bert", bert::nomic),
    ("modern-bert", modern_bert::build),
    ("gemma-embedding", gemma3::build),
];

fn family(architecture: &str) -> Result<Family> {
    let (_, family) = FAMILIES.iter().chain(ENCODERS).find(|(name, _)| *name == architecture).context(|| {
        let known: Vec<_> = FAMILIES.iter().chain(ENCODERS).map(|(name, _)| *name).collect();
        format!("unknown architecture {architecture:?}: use a model of {}", known.join(", "))
    })?;
    Ok(*family)
}

pub fn check_architecture(architecture: &str) -> Result<()> {
    family(architecture).map(drop)
}

impl Model {
    pub fn new(gguf: &Gguf) -> Result<Self> {
        Self::with(gguf, &Extras::default())
    }

    pub fn with(gguf: &Gguf, extras: &Extras) -> Result<Self> {
        let architecture: String = gguf.req("general.architecture")?;
        let family = family(&architecture)?;
        ensure!(
            !gguf.metadata().any(|(key, _)| key.starts_with("prism.hadamard.")),
            "its weights need a Hadamard transform (prism.hadamard), which is not supported: use another file of the model"
        );
        let mut net = Net::new(gguf, &architecture)?;
        net.takes_images = extras.images;
        net.is_encoder =
            ENCODERS.iter().any(|(name, _)| *name == architecture) || net.opt("attention.causal")? == Some(false);
        ensure!(!(net.is_encoder && extras.images), "an encoder takes no images: give --no-mmproj");
        let pooling = match extras.pooling {
            Some(pooling) => Some(pooling),
            None => embedding::own_pooling(&net)?.or(extras.embeddings.then_some(Pooling::None)),
        };
        net.shows_hidden = pooling.is_some();
        net.adapters = Adapters::new(extras.adapters, gguf)?;
        family(&mut net)?;
        std::mem::take(&mut net.adapters).finish()?;
        let program = std::mem::take(&mut net.ops).finish();
        ensure!(!net.is_encoder || program.cache.groups.is_empty(), "this architecture cannot attend both ways");
        let embedding = pooling.map(|pooling| embedding::build(&mut net, pooling)).transpose()?;
        let mut trained_context = net.size("context_length")?;
        // Ministral scales its queries by a temperature, which no op has. It is 1 within the original context.
        if net.factor("attention.temperature_scale")?.is_some() {
            trained_context = net.opt_size("rope.scaling.original_context_length")?.unwrap_or(trained_context);
        }
        Ok(Self {
            width: net.width,
            vocabulary: net.linear("token_embd", net.width, None)?.weight.rows,
            program,
            trained_context,
            is_encoder: net.is_encoder,
            embedding,
            architecture,
        })
    }
}
