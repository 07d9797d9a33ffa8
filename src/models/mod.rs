//! Turns a GGUF file into a [`Program`]: one small file for each family, over shared blocks.

mod blocks;
#[cfg(test)]
mod file_tests;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mamba;
mod qwen_hybrid;
mod siglip;
#[cfg(test)]
mod tests;

use blocks::net::Net;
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

impl Model {
    pub fn new(gguf: &Gguf) -> Result<Self> {
        Self::build(gguf, false)
    }

    /// A model whose steps take an input for each row, made by [`Self::push_input`].
    pub fn with_images(gguf: &Gguf) -> Result<Self> {
        Self::build(gguf, true)
    }

    /// Adds a row's input: an image's embedding or zeros, and a gate that shuts or opens the token's own embedding.
    pub fn push_input(inputs: &mut Vec<f32>, width: usize, image: Option<&[f32]>) {
        // In f32 its sigmoid is exactly 1, and that of its negative vanishes beside any embedding.
        const OPEN: f32 = 80.0;
        match image {
            Some(embedding) => inputs.extend(embedding.iter().chain(&[-OPEN])),
            None => inputs.extend(std::iter::repeat_n(0.0, width).chain([OPEN])),
        }
    }

    fn build(gguf: &Gguf, takes_images: bool) -> Result<Self> {
        let architecture: String = gguf.req("general.architecture")?;
        let (_, family) = FAMILIES.iter().find(|(name, _)| *name == architecture).context(|| {
            let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
            format!("unknown architecture {architecture:?}: use a model of {}", known.join(", "))
        })?;
        ensure!(
            !gguf.metadata().any(|(key, _)| key.starts_with("prism.hadamard.")),
            "its weights need a Hadamard transform (prism.hadamard), which is not supported: use another file of the model"
        );
        let mut net = Net::new(gguf, &architecture)?;
        net.takes_images = takes_images;
        family(&mut net)?;
        let mut trained_context = net.size("context_length")?;
        // Ministral scales its queries by a temperature, which no op has. It is 1 within the original context.
        if net.factor("attention.temperature_scale")?.is_some() {
            trained_context = net.opt_size("rope.scaling.original_context_length")?.unwrap_or(trained_context);
        }
        Ok(Self { width: net.width, program: net.ops.finish(), trained_context, architecture })
    }
}
