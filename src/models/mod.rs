//! Turns a GGUF file into a [`Program`]: one small file for each family, over shared blocks.

mod attention;
mod feed_forward;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mamba;
mod net;
mod qwen_hybrid;
mod recurrent;
mod rope;
#[cfg(test)]
mod tests;

use net::Net;

use crate::error::{Context, Result};
use crate::gguf::Gguf;
use crate::program::Program;

pub struct Model {
    pub architecture: String,
    pub program: Program,
    /// The context length that the model was trained for.
    pub trained_context: usize,
}

type Family = fn(&mut Net) -> Result<()>;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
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
        let architecture: String = gguf.req("general.architecture")?;
        let (_, family) = FAMILIES.iter().find(|(name, _)| *name == architecture).context(|| {
            let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
            format!("unknown architecture {architecture:?}: use a model of {}", known.join(", "))
        })?;
        let mut net = Net::new(gguf, &architecture)?;
        family(&mut net)?;
        let trained_context = net.size("context_length")?;
        Ok(Self { program: net.ops.finish(), trained_context, architecture })
    }
}
