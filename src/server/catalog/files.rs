//! `POST` and `DELETE /models`: downloading into the cache, and deleting from it.

use serde_json::{Value, json};

use super::{Catalog, Inquiry};
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::fleet::downloads::{Progress, Report};
use crate::hub::stores::Store;
use crate::hub::{Companion, Hub, Pull};
use crate::server::http::exchange::{Response, success};
use crate::server::http::failure::Failure;

fn hub(catalog: &Catalog) -> Result<&Hub> {
    let refusal = || Error::new(ErrorKind::Unsupported, "this server has one model: start it without -m or -hf");
    catalog.offer.hub.as_ref().ok_or_else(refusal)
}

fn companion(name: &str) -> Result<Companion> {
    let known = || format!("a sidecar is one of {}", Companion::ALL.map(Companion::name).join(", "));
    Companion::ALL.into_iter().find(|kind| kind.name() == name).context(known)
}

pub(super) fn progress(files: &Progress) -> Value {
    files.iter().map(|(file, (done, total))| (file.clone(), json!({"done": done, "total": total}))).collect()
}

fn refuse_running(catalog: &Catalog, name: &str) -> Result<()> {
    let is_running = catalog.registry.find(name).is_ok_and(|model| model.is_running());
    ensure!(!is_running, "model '{name}' is running, unload it first");
    Ok(())
}

pub fn download(inquiry: &Inquiry) -> Result<Response, Failure> {
    let catalog = &inquiry.catalog;
    let hub = hub(catalog)?;
    let name: String = inquiry.body().get("model").req()?;
    let sidecars = inquiry.body().get("sidecars");
    let named = sidecars.items()?.map(|item| companion(item.req()?).map_err(|error| item.locate(error)));
    let companions = if sidecars.is_null() { vec![Companion::Projector] } else { named.collect::<Result<_>>()? };
    refuse_running(catalog, &name)?;
    let pull = Pull::plan(hub, &name, &companions)?;

    let own = catalog.clone();
    let arrived = move || drop(own.rescan(false));
    let events = catalog.events.clone();
    let own_name = name.clone();
    let report = move |report| {
        let (event, data) = match report {
            Report::Progress(files) => ("download_progress", Some(progress(&files))),
            Report::Finished => ("download_finished", None),
            Report::Stopped => ("download_failed", Some(json!({"stopped": true}))),
            Report::Failed(error) => {
                tracing::error!("cannot download {own_name}: {error}");
                ("download_failed", Some(json!({"error": error.to_string()})))
            }
        };
        events.publish(&own_name, event, data);
    };
    catalog.downloads.start(&name, pull, companions, arrived, report)?;
    Ok(success())
}

pub fn delete(inquiry: &Inquiry) -> Result<Response, Failure> {
    let catalog = &inquiry.catalog;
    let hub = hub(catalog)?;
    let name = inquiry.model_name()?;
    let sidecar = inquiry.query.get("sidecar").filter(|kind| !kind.is_empty()).as_deref().map(companion).transpose()?;
    let was_downloading = catalog.downloads.cancel(&name);
    let _ = catalog.rescan(false);
    // Nothing is deleted under an alias, which may come to mean another quant.
    match catalog.registry.all().into_iter().find(|model| model.listing.name() == name) {
        Some(model) => {
            let store = model.listing.definition.store;
            if store != Store::Cache {
                return Err(
                    Error::invalid(format_args!("model '{name}' is from {}, not the cache", store.name())).into()
                );
            }
            if let Some(kind) = sidecar {
                refuse_running(catalog, &name)?;
                hub.remove_companion(&name, kind)?;
            } else {
                // Its requests end undisturbed, since a mapped file outlives its name.
                hub.remove(&name)?;
                catalog.registry.withdraw(&model);
            }
        }
        None if was_downloading => {}
        None => {
            return Err(Error::invalid(format_args!("model '{name:.200}' is not found: give its whole name")).into());
        }
    }
    let _ = catalog.rescan(false);
    if sidecar.is_none() {
        catalog.events.publish(&name, "model_remove", None);
    }
    Ok(success())
}
