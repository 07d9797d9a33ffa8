//! llama-server's routes for listing, loading and unloading models.

use std::time::SystemTime;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Inquiry, Model, events, files};
use crate::error::Error;
use crate::fleet::downloads::Download;
use crate::fleet::registry::Status;
use crate::hub::Companion;
use crate::hub::stores::Store;
use crate::server::http::exchange::{Response, decoded, event_response, json_response, success};
use crate::server::http::failure::Failure;
use crate::server::llama::{info, report};
use crate::server::{BUILD, Service, unix_time};

fn status_name(status: &Status) -> &'static str {
    match status {
        Status::Unloaded | Status::Failed(_) => "unloaded",
        Status::Loading => "loading",
        Status::Loaded => "loaded",
        Status::Sleeping => "sleeping",
    }
}

fn add_failure(value: &mut Value, status: &Status) {
    if let Status::Failed(cause) = status {
        report::merge(value, json!({"failed": true, "exit_code": 1, "error": cause}));
    }
}

/// The data of an event.
pub(super) fn status_change(status: &Status, service: Option<&Service>) -> Value {
    let mut data = json!({"status": status_name(status)});
    add_failure(&mut data, status);
    if let (Status::Loaded, Some(service)) = (status, service) {
        data["info"] = info::model(service);
    }
    data
}

/// The least that an entry of the list has.
fn entry(name: &str, store: Store, takes_images: bool) -> Value {
    let inputs = if takes_images { &["text", "image"][..] } else { &["text"] };
    json!({
        "id": name, "aliases": [], "tags": [], "object": "model", "owned_by": "segno",
        "created": unix_time(SystemTime::now()),
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "source": store.name(), "can_remove": store == Store::Cache,
    })
}

fn describe(model: &Model) -> Value {
    let definition = &model.listing.definition;
    let files = model.listing.files.get();
    let summary = model.listing.summary();
    let has_projector = files.is_some_and(|files| files.companion(Companion::Projector).is_some());
    let mut value = entry(&definition.name, definition.store, has_projector && summary.takes_projector);
    if let Some(service) = &model.service {
        report::merge(&mut value, info::model(service));
    }
    value["aliases"] = json!(definition.aliases);
    value["tags"] = json!(definition.tags);
    value["status"] = json!({"value": status_name(&model.status), "args": definition.flags});
    add_failure(&mut value["status"], &model.status);
    value["n_requests"] = model.requests.into();
    let engines = model.service.iter().filter(|_| model.status == Status::Loaded).flat_map(|own| own.engines.all());
    value["cache_ram_bytes"] = (model.parked_bytes + engines.map(|engine| engine.tier_bytes().ram).sum::<u64>()).into();
    if let Some(context) = summary.trained_context {
        value["context_length"] = context.into();
    }
    if let Some(files) = files {
        value["path"] = files.path.to_string_lossy().into();
        value["size"] = files.bytes().into();
        value["created"] = unix_time(files.modified()).into();
    }
    if definition.repository.is_some() {
        value["sidecars"] = files.iter().flat_map(|files| &files.companions).map(|(kind, _)| kind.name()).collect();
    }
    value
}

/// Adds it to the list of models, or shows it in the entry of the model that it updates.
fn show_download(entries: &mut Vec<Value>, name: &str, download: &Download) {
    let status = match download.is_running {
        true => json!({"value": "downloading", "args": [], "progress": files::progress(&download.progress)}),
        false => json!({"value": "incomplete", "args": []}),
    };
    match entries.iter_mut().find(|entry| entry["id"] == name) {
        Some(entry) if download.is_running && entry["status"]["value"] == "unloaded" => entry["status"] = status,
        Some(_) => {}
        None => {
            let mut entry = entry(name, Store::Cache, false);
            entry["status"] = status;
            entry["sidecars"] = download.companions.iter().map(|kind| kind.name()).collect();
            entries.push(entry);
        }
    }
}

pub fn list(inquiry: &Inquiry) -> Result<Response, Failure> {
    let catalog = &inquiry.catalog;
    if inquiry.query.get("reload").is_some_and(|value| !value.is_empty()) {
        catalog.rescan(true)?;
    }
    // First, so that one that ends meanwhile is in one of the two lists.
    let downloads = catalog.downloads.all();
    let mut entries: Vec<_> = catalog.listed().iter().map(describe).collect();
    for (name, download) in &downloads {
        show_download(&mut entries, name, download);
    }
    Ok(json_response(&json!({"object": "list", "data": entries})))
}

pub fn not_found(error: Error) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, error)
}

pub fn one(inquiry: &Inquiry) -> Result<Response, Failure> {
    let name = inquiry.path.split_once("/models/").map(|(_, name)| decoded(name)).unwrap_or_default();
    Ok(json_response(&describe(&inquiry.catalog.find(&name).map_err(not_found)?)))
}

pub fn props(inquiry: &Inquiry) -> Result<Response, Failure> {
    let offer = &inquiry.catalog.offer;
    Ok(json_response(&json!({
        "role": "router",
        "max_instances": offer.registry.most_loaded.unwrap_or(0),
        "models_autoload": offer.autoloads,
        "model_alias": "segno",
        "model_path": "none",
        "default_generation_settings": {"params": {}, "n_ctx": 0},
        "ui_settings": {},
        "build_info": BUILD,
        "cors_proxy_enabled": false,
    })))
}

pub fn load(inquiry: &Inquiry) -> Result<Response, Failure> {
    let model = inquiry.catalog.find(&inquiry.model_name()?).map_err(not_found)?;
    if matches!(model.status, Status::Loading | Status::Loaded) {
        return Err(Error::invalid("model is already running").into());
    }
    inquiry.catalog.registry.load(&model);
    Ok(success())
}

pub fn unload(inquiry: &Inquiry) -> Result<Response, Failure> {
    let name = inquiry.model_name()?;
    if inquiry.catalog.downloads.pause(&name) {
        return Ok(success());
    }
    let model = inquiry.catalog.find(&name)?;
    if !model.is_running() {
        return Err(Error::invalid("model is not running").into());
    }
    inquiry.catalog.registry.unload(&model);
    Ok(success())
}

/// The client of a server with one model is first told how that stands.
pub fn events(inquiry: &Inquiry) -> Result<Response, Failure> {
    let mut subscription = inquiry.catalog.events.subscribe();
    if !inquiry.catalog.is_router() {
        let model = inquiry.catalog.find("")?;
        let data = status_change(&model.status, model.service.as_deref());
        subscription.first = Some(events::frame(model.listing.name(), "status_change", Some(data)));
    }
    Ok(event_response("text/event-stream", subscription))
}
