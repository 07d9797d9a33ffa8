//! The flags for embeddings and reranking.

use clap::builder::BoolishValueParser;

use crate::models::Pooling;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Embeddings")]
pub struct EmbeddingArgs {
    /// Give embeddings too; an encoder, or a file that names its pooling, does without it
    #[arg(long, alias = "embedding", env = "LLAMA_ARG_EMBEDDINGS", value_parser = BoolishValueParser::new())]
    pub embeddings: bool,
    /// The same as --pooling rank
    #[arg(long, alias = "rerank", env = "LLAMA_ARG_RERANKING", value_parser = BoolishValueParser::new())]
    reranking: bool,
    /// How an input's hidden states become one vector [default: the file's]
    #[arg(long, env = "LLAMA_ARG_POOLING", ignore_case = true)]
    pooling: Option<Pooling>,
    /// How embeddings are scaled: -1 not at all, 0 to fit 16 bits, and from 1 on to that p-norm
    #[arg(long, default_value_t = 2, value_name = "N", allow_negative_numbers = true)]
    pub embd_normalize: i64,
}

impl EmbeddingArgs {
    pub fn pooling(&self) -> Option<Pooling> {
        if self.reranking { Some(Pooling::Rank) } else { self.pooling }
    }
}
