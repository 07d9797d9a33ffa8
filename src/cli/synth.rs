//! `segno synth`: a GGUF file of random weights at a real model's shapes.

use std::path::PathBuf;

use crate::error::Result;
use crate::synth::{Mix, Preset};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model whose shapes to take
    #[arg(ignore_case = true)]
    shape: Preset,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// q4_k_m, q5_k_m, or one tensor type for all the layers' matrices
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_k_m")]
    mix: Mix,
    /// Another number of layers than the model's
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Another number of tokens than the model's
    #[arg(long, value_name = "N")]
    vocabulary: Option<usize>,
    /// Add an MTP draft head, which only Qwen3.5 has
    #[arg(long)]
    head: bool,
}

pub fn run(args: Args) -> Result<()> {
    let mut shape = args.shape.shape();
    shape.layers = args.layers.unwrap_or(shape.layers);
    shape.vocabulary = args.vocabulary.unwrap_or(shape.vocabulary);
    shape.has_head = args.head;
    shape.write(args.mix, &args.output)?;
    super::say(args.output.display())
}
