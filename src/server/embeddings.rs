//! `/v1/embeddings`, `/embedding` and `/rerank`.
//!
//! Replies are written straight from their floats, since a tree of JSON values would take twenty times the memory.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http_body_util::Full;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::http::exchange::{Exchange, Reply, response};
use super::http::json::Field;
use super::llama::tokens;
use super::settings::named_adapters;
use crate::engine::{EmbeddingInput, MAX_INPUTS};
use crate::error::{Context, Error, Result, ensure};
use crate::models::{Embedding, Pooling, normalise};

/// The memory that a reply takes for each of its values: the float, its finished copy and its digits.
const VALUE_COST: usize = 32;

/// Queues the inputs, and answers with what `render` makes of their vectors.
pub(super) fn answer<T: Serialize>(
    exchange: &Exchange,
    name: &str,
    inputs: Vec<EmbeddingInput>,
    render: impl FnOnce(Vec<Vec<f32>>) -> T + Send + 'static,
) -> Result<Reply> {
    let service = exchange.service.clone();
    let engines = &service.engines;
    let first = inputs.first().map_or(&[][..], |input| &input.tokens);
    let adapters = engines.first().adapters.choose(&named_adapters(&exchange.body())?)?;
    let claim = engines.router.route(engines.all(), adapters.namespace, first, inputs.len(), None);
    let Embedding { pooling, width, .. } = *engines.first().embedding()?;
    let count: usize = inputs.iter().map(|input| if pooling == Pooling::None { input.tokens.len() } else { 1 }).sum();
    let work = exchange.images.reservation().clone();
    let (sink, vectors) = oneshot::channel();
    let submission =
        engines.all()[claim.replica].embed(name, inputs, adapters, move |result| drop(sink.send(result)))?;
    Ok(Reply::Later(Box::pin(async move {
        let _submission = submission;
        work.grow_to(work.bytes() + count * width * VALUE_COST).await?;
        let vectors = vectors.await.map_err(|_| service.engines.all()[claim.replica].stopped())??;
        let body = tokio::task::block_in_place(|| serde_json::to_vec(&render(vectors))).map_err(Error::system)?;
        Ok(response("application/json; charset=utf-8", Full::from(body)))
    })))
}

fn usage(inputs: &[EmbeddingInput]) -> Value {
    let tokens: usize = inputs.iter().map(|input| input.tokens.len()).sum();
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

/// A text, or llama-server's object with text parts.
fn text_of(field: &Field) -> Result<String> {
    if !field.value.is_object() {
        return field.req();
    }
    let content = field.first(&["text", "content"]);
    if !content.value.is_array() {
        return content.req();
    }
    let part = |part: Field| match part.get("type").text()? {
        "text" => part.get("text").req(),
        _ => Err(part.get("type").unknown("text, since only text is embedded")),
    };
    content.items()?.map(part).collect::<Result<Vec<String>>>().map(|parts| parts.concat())
}

/// As [`text_of`], for one that is neither empty nor far too long.
pub(super) fn input_text(field: &Field, exchange: &Exchange) -> Result<String> {
    let text = text_of(field)?;
    if text.is_empty() {
        return Err(field.invalid("must not be empty"));
    }
    let service = &exchange.service;
    service.tokenizer.refuse_huge(&text, service.engines.context()).map_err(|error| field.locate(error))?;
    Ok(text)
}

/// What the embedding routes share of a request.
struct Request {
    name: &'static str,
    inputs: Vec<EmbeddingInput>,
    pooling: Pooling,
    width: usize,
    dimensions: usize,
    norm: i64,
}

impl Request {
    fn read(exchange: &Exchange) -> Result<Self> {
        let service = &exchange.service;
        let Embedding { pooling, width, score, .. } = *service.engines.first().embedding()?;
        ensure!(score.is_none(), "this model is a reranker: use /v1/rerank, or start it with --pooling cls or mean");
        let body = exchange.body();
        let name = if body.get("input").is_null() { "content" } else { "input" };
        let field = body.get(name);
        ensure!(!field.is_null(), "\"input\" or \"content\" must be provided");
        ensure!(field.value.as_array().is_none_or(|items| !items.is_empty()), "{name}: must not be empty");
        let input = |one: Field| {
            let tokens = if one.value.is_array() {
                tokens::sequence(&one, &service.tokenizer, true, true)?
            } else {
                service.tokenizer.encode(&input_text(&one, exchange)?, true, true)
            };
            Ok(EmbeddingInput { tokens, second_start: None })
        };
        let inputs = if tokens::is_batch(&field) { each(&field, exchange, input)? } else { vec![input(field)?] };
        let dimensions = body.get("dimensions").opt()?.unwrap_or(width);
        ensure!((1..=width).contains(&dimensions), "dimensions: must be from 1 to {width}");
        let norm = body.get("embd_normalize").opt()?.unwrap_or(service.features.embedding_norm);
        Ok(Self { name, inputs, pooling, width, dimensions, norm: if pooling == Pooling::None { -1 } else { norm } })
    }

    /// Gives what cuts a vector to the dimensions that were asked for, and then normalises it.
    fn finisher(&self) -> impl Fn(&[f32]) -> Vec<f32> + Send + use<> {
        let Self { dimensions, norm, .. } = *self;
        move |vector| {
            let mut vector = vector[..dimensions].to_vec();
            normalise(&mut vector, norm);
            vector
        }
    }
}

/// Reads a batch's inputs up to the first that is too long, which the engine then refuses by its index.
pub(super) fn each(
    field: &Field,
    exchange: &Exchange,
    read: impl Fn(Field) -> Result<EmbeddingInput>,
) -> Result<Vec<EmbeddingInput>> {
    if field.req::<&[Value]>()?.len() > MAX_INPUTS {
        return Err(field.invalid(format_args!("a request holds at most {MAX_INPUTS} inputs")));
    }
    let mut inputs: Vec<EmbeddingInput> = Vec::new();
    for item in field.items()? {
        if inputs.last().is_some_and(|last| last.tokens.len() > exchange.service.engines.context()) {
            break;
        }
        inputs.push(read(item)?);
    }
    Ok(inputs)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    /// Of the floats' little-endian bytes.
    Base64(String),
}

#[derive(Serialize)]
struct OpenAiEmbedding {
    object: &'static str,
    index: usize,
    embedding: Encoded,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding_format: Option<&'static str>,
}

#[derive(Serialize)]
struct OpenAiList {
    object: &'static str,
    model: String,
    usage: Value,
    data: Vec<OpenAiEmbedding>,
}

pub fn openai(exchange: &Exchange) -> Result<Reply> {
    let request = Request::read(exchange)?;
    ensure!(
        request.pooling != Pooling::None,
        "Pooling type 'none' is not OAI compatible: give --pooling, or use /embeddings"
    );
    if request.name == "content" {
        return as_llama(exchange, request);
    }
    let format = exchange.body().get("encoding_format");
    let encoding_format = match format.text()? {
        "" | "float" => None,
        "base64" => Some("base64"),
        _ => return Err(format.unknown("float or base64")),
    };
    let model = exchange.model_name()?;
    let usage = usage(&request.inputs);
    let finish = request.finisher();
    answer(exchange, request.name, request.inputs, move |vectors| {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let vector = finish(&vector);
            let embedding = match encoding_format {
                Some(_) => Encoded::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice::<f32, u8>(&vector))),
                None => Encoded::Floats(vector),
            };
            OpenAiEmbedding { object: "embedding", index, embedding, encoding_format }
        };
        OpenAiList { object: "list", model, usage, data: vectors.into_iter().enumerate().map(entry).collect() }
    })
}

#[derive(Serialize)]
struct LlamaEmbedding {
    index: usize,
    /// One vector, or without pooling one for each token.
    embedding: Vec<Vec<f32>>,
}

pub fn llama(exchange: &Exchange) -> Result<Reply> {
    as_llama(exchange, Request::read(exchange)?)
}

fn as_llama(exchange: &Exchange, request: Request) -> Result<Reply> {
    let finish = request.finisher();
    let width = request.width;
    answer(exchange, request.name, request.inputs, move |inputs| {
        let entry = |(index, rows): (usize, Vec<f32>)| LlamaEmbedding {
            index,
            embedding: rows.chunks(width).map(&finish).collect(),
        };
        inputs.into_iter().enumerate().map(entry).collect::<Vec<_>>()
    })
}

/// Jina's and Cohere's form has `documents`, and that of Text Embeddings Inference `texts`.
pub fn rerank(exchange: &Exchange) -> Result<Reply> {
    let service = &exchange.service;
    let score = service.engines.first().embedding()?.score;
    let score = score.context(|| "this model embeds and does not rank: use /v1/embeddings, or a reranker")?;
    let body = exchange.body();
    let is_tei = !body.get("texts").is_null();
    let name = if is_tei { "texts" } else { "documents" };
    let documents = body.get(name);
    let query = input_text(&body.get("query"), exchange)?;
    let inputs = each(&documents, exchange, |document| {
        let (tokens, second_start) =
            service.pairs.encode(&service.tokenizer, &query, &input_text(&document, exchange)?);
        Ok(EmbeddingInput { tokens, second_start })
    })?;
    let top_n = body.get("top_n").opt()?.unwrap_or(usize::MAX);
    let shows_texts = body.get(if is_tei { "return_text" } else { "return_documents" }).opt()? == Some(true);
    let texts: Vec<String> =
        documents.items()?.filter(|_| shows_texts).map(|item| text_of(&item)).collect::<Result<_>>()?;
    let model = exchange.model_name()?;
    let usage = usage(&inputs);
    answer(exchange, name, inputs, move |logits| {
        let mut ranked: Vec<(usize, f32)> = logits.iter().map(|logits| score.of(logits)).enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, score): (usize, f32)| match (is_tei, texts.get(index)) {
            (true, None) => json!({"index": index, "score": score}),
            (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
            (false, None) => json!({"index": index, "relevance_score": score}),
            (false, Some(text)) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
        };
        let results: Value = ranked.into_iter().take(top_n).map(result).collect();
        if is_tei { results } else { json!({"model": model, "object": "list", "usage": usage, "results": results}) }
    })
}
