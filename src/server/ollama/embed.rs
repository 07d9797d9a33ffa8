//! `/api/embed`, and the older `/api/embeddings`.

use std::time::Instant;

use serde::Serialize;
use serde_json::json;

use super::nanoseconds;
use crate::engine::EmbeddingInput;
use crate::error::{Result, ensure};
use crate::models::{Embedding, Pooling, normalise};
use crate::server::embeddings::{answer, each, input_text};
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::json::Field;

/// A text that is to be cut is tokenised only up to so many bytes for each token that fits.
const BYTES_PER_TOKEN: usize = 128;

/// Returns the length of the model's vectors.
fn width(exchange: &Exchange) -> Result<usize> {
    let Embedding { pooling, width, score, .. } = *exchange.service.engines.first().embedding()?;
    ensure!(score.is_none(), "this model is a reranker: use /v1/rerank");
    ensure!(pooling != Pooling::None, "this model has no pooling: give it --pooling");
    Ok(width)
}

/// Unless `truncate` is false, a text loses what does not fit, and keeps the token that closes it.
fn input(field: &Field, exchange: &Exchange) -> Result<EmbeddingInput> {
    let tokenizer = &exchange.service.tokenizer;
    if exchange.body().get("truncate").opt()? == Some(false) {
        let tokens = tokenizer.encode(&input_text(field, exchange)?, true, true);
        return Ok(EmbeddingInput { tokens, second_start: None });
    }
    let engines = &exchange.service.engines;
    let most = engines.context() - usize::from(!engines.first().is_encoder());
    let text: &str = field.req()?;
    let mut tokens = tokenizer.encode(&text[..text.floor_char_boundary(most * BYTES_PER_TOKEN)], true, true);
    if tokens.len() > most {
        let closing = tokenizer.encode("", true, true).len().saturating_sub(tokenizer.adds_bos().into()).min(most);
        tokens.drain(most - closing..tokens.len() - closing);
    }
    Ok(EmbeddingInput { tokens, second_start: None })
}

#[derive(Serialize)]
struct Embeddings {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

pub fn embed(exchange: &Exchange) -> Result<Reply> {
    let start = Instant::now();
    let body = exchange.body();
    let model = exchange.model_name()?;
    let width = width(exchange)?;
    let field = body.get("input");
    let inputs = match field.value.as_str() {
        Some("") => Vec::new(),
        Some(_) => vec![input(&field, exchange)?],
        None if field.is_null() => Vec::new(),
        None => each(&field, exchange, |item| input(&item, exchange))?,
    };
    if inputs.is_empty() {
        return Ok(Reply::Json(json!({"model": model, "embeddings": []})));
    }
    let dimensions = body.get("dimensions").opt()?.filter(|&count| count > 0).unwrap_or(width).min(width);
    let prompt_eval_count = inputs.iter().map(|input| input.tokens.len()).sum();
    let load_time = exchange.load_time;
    answer(exchange, "input", inputs, move |mut embeddings| {
        for vector in &mut embeddings {
            vector.truncate(dimensions);
            normalise(vector, 2);
        }
        let total_duration = nanoseconds(load_time + start.elapsed());
        Embeddings { model, embeddings, total_duration, load_duration: nanoseconds(load_time), prompt_eval_count }
    })
}

/// Its vector is not normalised.
pub fn embed_one(exchange: &Exchange) -> Result<Reply> {
    width(exchange)?;
    let prompt = exchange.body().get("prompt");
    if prompt.text()?.is_empty() {
        return Ok(Reply::Json(json!({"embedding": []})));
    }
    answer(exchange, "prompt", vec![input(&prompt, exchange)?], |vectors| json!({"embedding": vectors[0]}))
}
