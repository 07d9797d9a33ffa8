//! `segno perplexity`, by llama.cpp's method: the text is cut into chunks of one context, and the second half of each
//! is scored.

use std::path::PathBuf;

use super::model::ModelArgs;
use super::say;
use crate::backend::sequences::Sequences;
use crate::check::model::log_softmax;
use crate::error::{Context, Result, ensure};
use crate::models::{Model, choose_rope_factors};
use crate::placement;
use crate::program::Step;
use crate::text::Tokenizer;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The text
    #[arg(short, long)]
    file: PathBuf,
    /// Tokens in a chunk
    #[arg(short, long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..), value_name = "N")]
    ctx_size: u32,
    /// Score at most this many chunks
    #[arg(long, value_name = "N")]
    chunks: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let text = super::read_text(&args.file)?;
    let mut gguf = args.model.open(&args.model.path()?)?;
    choose_rope_factors(&mut gguf, args.ctx_size as usize)?;
    let Model { program, is_encoder, .. } = Model::new(&gguf)?;
    ensure!(!is_encoder, "this model is an encoder, which predicts no tokens");
    let tokenizer = Tokenizer::from_gguf(&gguf)?;
    let mut tokens = tokenizer.encode(text.strip_suffix('\n').unwrap_or(&text), true, false);
    let context = args.ctx_size as usize;
    let vocabulary = program.output_width();
    ensure!(tokens.len() >= context, "the text has {} tokens and a chunk has {context}: lower -c", tokens.len());
    let known = tokens.iter().all(|token| (token.0 as usize) < vocabulary);
    known.then_some(()).context(|| "the tokenizer has more tokens than the model: convert the model again")?;

    let rows = args.model.step_rows().min(context / 2);
    let mut sequences = Sequences::new(&program.cache, 1, context, 0);
    let limits = sequences.limits(rows, rows, args.model.cache_type());
    let mut backend = placement::load(&args.model.open_devices(&program)?, &program, &limits)?;
    let mut count = 0.0;
    let mut sum = 0.0;
    let mut squares = 0.0;
    for (index, chunk) in tokens.chunks_exact_mut(context).take(args.chunks.map_or(usize::MAX, Into::into)).enumerate()
    {
        chunk[0] = tokenizer.added_bos().unwrap_or(chunk[0]);
        sequences.rewind(0, 0);
        for start in (0..context - 1).step_by(rows) {
            let end = (start + rows).min(context - 1);
            let scored = start.max(context / 2).min(end)..end;
            let mut step = Step::default();
            sequences.extend(&mut step, 0, &chunk[start..end], scored.len());
            for (logits, next) in backend.run(&step)?.chunks(vocabulary).zip(&chunk[scored.start + 1..]) {
                let loss = -f64::from(log_softmax(logits)[next.0 as usize]);
                (count, sum, squares) = (count + 1.0, sum + loss, squares + loss * loss);
            }
        }
        tracing::info!("chunk {}: {:.4}", index + 1, f64::exp(sum / count));
    }
    let mean = sum / count;
    let perplexity = f64::exp(sum / count);
    let error = perplexity * ((squares / count - mean * mean).max(0.0) / f64::max(count - 1.0, 1.0)).sqrt();
    say(format_args!("Final estimate: PPL = {perplexity:.4} +/- {error:.5}"))
}
