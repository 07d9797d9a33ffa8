//! `/api/tags`, `ps`, `show` and `version`. None of them loads a model.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::timestamp;
use crate::error::{Context, Result};
use crate::fleet::Summary;
use crate::fleet::registry::Status;
use crate::gguf::{self, Gguf};
use crate::hub::Companion;
use crate::hub::stores::LocalModel;
use crate::server::catalog::routes::not_found;
use crate::server::catalog::{Inquiry, Model};
use crate::server::http::exchange::{Response, json_response};
use crate::server::http::failure::Failure;

/// Clients choose features by it, so it is that of the Ollama whose API this is.
const API_VERSION: &str = "0.12.11";
/// A model without an idle limit is said to expire after this.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);
/// A template with one of these lets its model think.
const THINKING_MARKS: [&str; 5] = ["<think>", "[THINK]", "enable_thinking", "reasoning_content", "<|channel|>"];

pub fn version(_: &Inquiry) -> Result<Response, Failure> {
    Ok(json_response(&json!({"version": API_VERSION, "segno_version": env!("CARGO_PKG_VERSION")})))
}

fn details(summary: &Summary) -> Value {
    json!({
        "parent_model": "", "format": "gguf", "family": summary.architecture, "families": [summary.architecture],
        "parameter_size": summary.parameter_size(), "quantization_level": summary.weight_type,
    })
}

/// Its digest changes when its file does, and is no hash of the content.
fn entry(model: &Model) -> Value {
    let name = model.listing.name();
    let absent = LocalModel::default();
    let files = model.listing.files.get().unwrap_or(&absent);
    let modified = timestamp(files.modified());
    let digest = Sha256::digest(format!("{name} {} {modified}", files.path.display()));
    json!({
        "name": name, "model": name, "modified_at": modified, "size": files.bytes(), "digest": crate::hub::hex(&digest),
        "details": details(&model.listing.summary()),
    })
}

pub fn tags(inquiry: &Inquiry) -> Result<Response, Failure> {
    Ok(json_response(&json!({"models": inquiry.catalog.listed().iter().map(entry).collect::<Value>()})))
}

pub fn running(inquiry: &Inquiry) -> Result<Response, Failure> {
    let describe = |model: &Model| {
        let engines = &model.service.as_ref().filter(|_| model.status == Status::Loaded)?.engines;
        let left = model.expiry.map_or(FOR_EVER, |time| time.saturating_duration_since(Instant::now()).min(FOR_EVER));
        let mut entry = entry(model);
        entry["expires_at"] = timestamp(SystemTime::now() + left).into();
        entry["size_vram"] = if engines.first().is_on_host() { 0.into() } else { entry["size"].clone() };
        entry["context_length"] = engines.context().into();
        Some(entry)
    };
    Ok(json_response(&json!({"models": inquiry.catalog.registry.all().iter().filter_map(describe).collect::<Value>()})))
}

fn capabilities(model: &Model, files: &LocalModel, gguf: &Gguf, template: &str) -> Vec<&'static str> {
    let summary = model.listing.summary();
    let engine = model.service.as_ref().map(|service| service.engines.first());
    let has_projector = summary.takes_projector && files.companion(Companion::Projector).is_some();
    let generates = summary.generates && !summary.embeds;
    let infills = gguf.metadata().any(|(key, _)| key.ends_with("fim_pre_token_id") || key.ends_with("prefix_token_id"));
    let all = [
        ("completion", generates),
        ("tools", generates),
        ("insert", generates && model.service.as_ref().map_or(infills, |own| own.tokenizer.fim().prefix.is_some())),
        ("vision", engine.map_or(has_projector, |engine| engine.takes_images())),
        ("embedding", engine.map_or(summary.embeds, |engine| engine.embedding().is_ok())),
        ("thinking", generates && THINKING_MARKS.iter().any(|mark| template.contains(mark))),
    ];
    all.into_iter().filter(|&(_, has)| has).map(|(name, _)| name).collect()
}

/// A line for each value.
fn parameter_lines(parameters: &Value) -> String {
    let mut lines = Vec::new();
    for (name, value) in parameters.as_object().into_iter().flatten() {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        lines.extend(values.iter().map(|value| format!("{name:30} {value}")));
    }
    lines.join("\n")
}

pub fn show(inquiry: &Inquiry) -> Result<Response, Failure> {
    let name = inquiry.body().first(&["model", "name"]).text()?;
    let model = inquiry.catalog.find(name).map_err(not_found)?;
    let files = model.listing.files.get().context(|| "the model is not downloaded yet: load it first")?;
    let gguf = Gguf::open(&files.path)?;
    let summary = model.listing.summary();
    let template = match &model.service {
        Some(service) => service.chat.template.source(false).into(),
        None => gguf.opt::<String>("tokenizer.chat_template")?.unwrap_or_default(),
    };
    // The vocabulary would be megabytes.
    let shown = |(key, value): (&str, &gguf::Value)| {
        let is_vocabulary = key.starts_with("tokenizer.") && matches!(value, gguf::Value::Array(_));
        (key.to_owned(), if is_vocabulary { Value::Null } else { json!(value) })
    };
    let mut info: Map<_, _> = gguf.metadata().filter(|(key, _)| !key.contains("chat_template")).map(shown).collect();
    info.insert("general.parameter_count".into(), summary.parameters.into());
    let mut reply = json!({
        "modelfile": format!("FROM {}\n", files.path.display()),
        "parameters": parameter_lines(&files.modelfile.parameters()?),
        "capabilities": capabilities(&model, files, &gguf, &template),
        "template": template,
        "details": details(&summary),
        "model_info": info,
        "modified_at": timestamp(files.modified()),
    });
    if let Some(system) = files.modelfile.system()? {
        reply["system"] = system.into();
    }
    Ok(json_response(&reply))
}
