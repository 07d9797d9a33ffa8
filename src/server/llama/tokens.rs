//! Prompts in all their forms, `/tokenize` and `/detokenize`.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::Token;
use crate::error::{Result, ensure};
use crate::server::http::exchange::{Exchange, MAX_BODY_BYTES, Reply, json_response};
use crate::server::http::json::{Field, Read};
use crate::text::Tokenizer;
use crate::text::inserts::MEDIA_MARKER;

const MAX_PIECES: usize = 1 << 18;

/// Text, token ids, or an array of both. With `add_special`, BOS goes before a text that comes first.
pub fn sequence(field: &Field, tokenizer: &Tokenizer, add_special: bool, parse_special: bool) -> Result<Vec<Token>> {
    let items = match field.value {
        Value::Array(items) => items,
        Value::String(_) => std::slice::from_ref(field.value),
        Value::Null => &[],
        _ => return Err(field.unknown("a string, or an array of strings and token ids")),
    };
    let mut tokens = Vec::with_capacity(items.len());
    for (index, item) in items.iter().enumerate() {
        match item {
            Value::String(text) => tokens.extend(tokenizer.encode(text, add_special && index == 0, parse_special)),
            _ => tokens.push(id(field, index, item, tokenizer)?),
        }
    }
    Ok(tokens)
}

fn id(field: &Field, index: usize, item: &Value, tokenizer: &Tokenizer) -> Result<Token> {
    let size = tokenizer.vocab_size();
    let stray = || field.invalid(format_args!("the item at index {index} is not a token id from 0 to {}", size - 1));
    Token::read(item).filter(|token| (token.0 as usize) < size).ok_or_else(stray)
}

/// An array of token ids.
pub fn ids(field: &Field, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
    let items = field.opt::<&[Value]>()?.unwrap_or_default().iter().enumerate();
    items.map(|(index, item)| id(field, index, item, tokenizer)).collect()
}

/// Whether it is an array of prompts, which holds no bare token id.
pub fn is_batch(field: &Field) -> bool {
    field.value.as_array().is_some_and(|items| !items.is_empty() && !items.iter().any(Value::is_number))
}

/// One prompt, or a batch.
pub fn prompts(field: &Field, exchange: &Exchange) -> Result<Vec<Vec<Token>>> {
    let tokenizer = &*exchange.service.tokenizer;
    let prompt = |field: Field| {
        let media = field.get("multimodal_data");
        let has_media = media.items()?.next().is_some() || (field.value.is_object() && exchange.images.are_supported());
        let field = if field.value.is_object() { field.get("prompt_string") } else { field };
        let parts = field.value.as_array().map_or(std::slice::from_ref(field.value), Vec::as_slice);
        let mut texts = parts.iter().filter_map(Value::as_str);
        texts.try_for_each(|text| tokenizer.refuse_huge(text, exchange.service.engines.context()))?;
        let mut tokens =
            if has_media { with_images(&field, &media, exchange)? } else { sequence(&field, tokenizer, true, true)? };
        // Text that a chat template wrote may already start with BOS.
        let is_text = field.value.is_string() || field.value[0].is_string();
        if is_text && tokenizer.adds_bos() && tokens.get(1).copied() == tokenizer.bos() {
            tokens.remove(0);
        }
        if tokens.is_empty() { Err(field.invalid("is required, and must not be empty")) } else { Ok(tokens) }
    };
    if is_batch(field) { field.items()?.map(prompt).collect() } else { Ok(vec![prompt(field.clone())?]) }
}

/// A text with an image in the place of each marker.
fn with_images(text: &Field, media: &Field, exchange: &Exchange) -> Result<Vec<Token>> {
    let pieces: Vec<_> = text.req::<&str>()?.split(MEDIA_MARKER).collect();
    let markers = pieces.len() - 1;
    let images = media.items()?.count();
    if markers != images {
        return Err(
            media.invalid(format_args!("has {images} images, and the prompt has {markers} {MEDIA_MARKER} markers"))
        );
    }
    let mut tokens = exchange.service.tokenizer.encode(pieces[0], true, true);
    for (image, piece) in media.items()?.zip(&pieces[1..]) {
        tokens.extend(exchange.images.add(&image)?);
        tokens.extend(exchange.service.tokenizer.encode(piece, false, true));
    }
    Ok(tokens)
}

pub fn tokenize(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    let tokenizer = &exchange.service.tokenizer;
    let flag = |name, default| body.get(name).opt().map(|given| given.unwrap_or(default));
    let tokens = sequence(&body.get("content"), tokenizer, flag("add_special", false)?, flag("parse_special", true)?)?;
    let with_piece = |&token: &Token| {
        let bytes = tokenizer.piece(token, true);
        json!({"id": token, "piece": str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from)})
    };
    let with_pieces = flag("with_pieces", false)?;
    ensure!(!with_pieces || tokens.len() <= MAX_PIECES, "with_pieces: at most {MAX_PIECES} tokens are shown");
    // As JSON values, all the tokens would take twenty times the memory.
    Ok(Reply::Raw(if with_pieces {
        json_response(&HashMap::from([("tokens", tokens.iter().map(with_piece).collect::<Vec<_>>())]))
    } else {
        json_response(&HashMap::from([("tokens", tokens)]))
    }))
}

pub fn detokenize(exchange: &Exchange) -> Result<Reply> {
    let tokenizer = &exchange.service.tokenizer;
    let tokens = ids(&exchange.body().get("tokens"), tokenizer)?;
    let bytes: usize = tokens.iter().map(|&token| tokenizer.piece(token, true).len()).sum();
    ensure!(bytes <= MAX_BODY_BYTES, "tokens: their text is longer than {} MiB", MAX_BODY_BYTES >> 20);
    Ok(Reply::Json(json!({"content": tokenizer.decode(&tokens, true)})))
}
