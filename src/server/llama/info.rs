//! `/props` and `/models`.

use serde_json::{Value, json};

use super::{report, require};
use crate::Token;
use crate::engine::Engine;
use crate::error::Result;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::{BUILD, Service, unix_time};

pub fn props(exchange: &Exchange) -> Result<Reply> {
    let Service { engines, tokenizer, chat, card, defaults, features, .. } = &*exchange.service;
    let spelling = |token: Option<Token>| tokenizer.decode(token.as_slice(), true);
    let source = chat.template.source(false);
    let for_tools = chat.template.source(true);
    let able = &chat.abilities;
    let mut props = json!({
        "default_generation_settings": {"params": report::public_settings(&exchange.service, defaults), "n_ctx": engines.context()},
        "total_slots": engines.slots(),
        "model_alias": card.name,
        "model_ftype": card.weight_type,
        "model_path": card.path.to_string_lossy(),
        "modalities": {"vision": engines.first().takes_images(), "video": false, "audio": false},
        "media_marker": crate::text::inserts::MEDIA_MARKER,
        "endpoint_slots": features.slots,
        "endpoint_props": features.props,
        "endpoint_metrics": features.metrics,
        "ui": features.page,
        "ui_settings": {},
        "chat_template": source,
        // Tools work with any template, through the generic form if need be.
        "chat_template_caps": {
            "supports_tools": true,
            "supports_tool_calls": true,
            "supports_parallel_tool_calls": true,
            "supports_object_arguments": true,
            "supports_system_role": able.leading_system,
            "supports_string_content": able.string_content,
            "supports_typed_content": able.typed_content,
            "supports_preserve_reasoning": able.keeps_reasoning,
            "supports_reasoning_effort": chat.efforts.is_read,
            "reasoning_effort_levels": chat.efforts.levels,
            "reasoning_effort_rejected": chat.efforts.refused,
        },
        "bos_token": spelling(tokenizer.bos()),
        "eos_token": spelling(tokenizer.eos()),
        "build_info": BUILD,
        "is_sleeping": engines.first().is_parked(),
        "cors_proxy_enabled": false,
    });
    if for_tools != source {
        props["chat_template_tool_use"] = for_tools.into();
    }
    Ok(Reply::Json(props))
}

/// llama-server has no property to set either.
pub fn set_props(exchange: &Exchange) -> Result<Reply> {
    require(exchange.service.features.props, "--props").map(|()| Reply::Json(json!({"success": true})))
}

pub fn model(Service { card, tokenizer, engines, .. }: &Service) -> Value {
    let inputs = if engines.first().takes_images() { &["text", "image"][..] } else { &["text"] };
    json!({
        "id": card.name,
        "aliases": card.aliases,
        "tags": card.tags,
        "object": "model",
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "created": unix_time(card.loaded),
        "owned_by": "segno",
        "meta": {
            "vocab_type": if card.is_byte_level { 2 } else { 1 },
            "n_vocab": tokenizer.vocab_size(),
            "n_ctx": engines.context(),
            "n_ctx_train": card.trained_context,
            "n_embd": card.width,
            "n_params": card.parameters,
            "size": card.bytes,
            "ftype": card.weight_type,
        },
    })
}

fn capabilities(engine: &Engine) -> Vec<&'static str> {
    let ranks = engine.embedding().ok().map(|embedding| embedding.score.is_some());
    let all = [
        ("completion", !engine.is_encoder()),
        ("multimodal", engine.takes_images()),
        ("embedding", ranks == Some(false)),
        ("reranking", ranks == Some(true)),
    ];
    all.into_iter().filter(|&(_, has)| has).map(|(name, _)| name).collect()
}

pub fn models(exchange: &Exchange) -> Result<Reply> {
    let name = &exchange.service.card.name;
    let details = json!({
        "parent_model": "", "format": "gguf", "family": "", "families": [""], "parameter_size": "",
        "quantization_level": "",
    });
    let capabilities = capabilities(exchange.service.engines.first());
    let for_ollama = json!({
        "name": name, "model": name, "modified_at": "", "size": "", "digest": "", "type": "model", "description": "",
        "tags": [""], "capabilities": capabilities, "parameters": "", "details": details,
    });
    Ok(Reply::Json(json!({"models": [for_ollama], "object": "list", "data": [model(&exchange.service)]})))
}

/// Every name stands for the one model, here as in a request's `model`.
pub fn one_model(exchange: &Exchange) -> Result<Reply> {
    Ok(Reply::Json(model(&exchange.service)))
}
