//! `GET /slots` and `POST /slots/N`.

use std::time::Instant;

use serde_json::{Value, json};

use super::{report, require};
use crate::engine::SlotStatus;
use crate::error::{Context, Error, ErrorKind, Result, bail};
use crate::server::http::exchange::{Exchange, Reply};

pub fn list(exchange: &Exchange) -> Result<Reply> {
    require(exchange.service.features.slots, "--slots")?;
    let engines = &exchange.service.engines;
    let slots: Vec<_> = engines.statuses().into_iter().flat_map(|status| status.slots).collect();
    if exchange.query.get("fail_on_no_slot").is_some_and(|value| value != "0")
        && slots.iter().all(|slot| slot.running.is_some())
    {
        return Err(Error::new(ErrorKind::Unavailable, "no slot available"));
    }
    let describe = |(id, slot): (usize, &SlotStatus)| {
        let running = slot.running.map(|(_, timings)| timings);
        let mut json = json!({"id": id, "n_ctx": engines.context(), "speculative": engines.first().drafts(), "is_processing": running.is_some()});
        let task = engines.task(id);
        if task.is_some() || slot.tokens > 0 {
            json["n_prompt_tokens"] = running.map_or(slot.tokens, |timings| timings.cells).into();
        }
        if let Some(task) = task {
            let (timings, generated) =
                (running.unwrap_or(task.timings), running.map_or(0, |timings| timings.generated));
            let remaining = running.and(task.settings.max_tokens).map(|most| most.saturating_sub(generated));
            let more = json!({
                "id_task": task.id,
                "n_prompt_tokens_processed": timings.computed,
                "n_prompt_tokens_cache": timings.cached,
                "params": report::public_settings(&exchange.service, &task.settings),
                "next_token": [{
                    "has_next_token": running.is_some(),
                    "has_new_line": running.is_some() && task.has_new_line,
                    "n_remain": remaining.map_or(json!(-1), Value::from),
                    "n_decoded": generated,
                }],
            });
            report::merge(&mut json, more);
        }
        json
    };
    Ok(Reply::Json(slots.iter().enumerate().map(describe).collect()))
}

/// The slot in a path such as `/slots/0`.
pub fn acted_on(path: &str) -> Option<usize> {
    path.split_once("/slots/")?.1.rsplit('/').next()?.parse().ok()
}

pub fn act(exchange: &Exchange) -> Result<Reply> {
    let id = acted_on(&exchange.path).context(|| "Invalid slot ID")?;
    let (engine, slot) = exchange.service.engines.locate(id)?;
    let folder = &exchange.service.features.slot_folder;
    let file = || {
        require(folder.is_some(), "--slot-save-path")?;
        let name: &str = exchange.body().get("filename").req()?;
        Ok::<_, Error>((name, folder.as_ref().context(|| "no folder")?.file(name)?))
    };
    let start = Instant::now();
    let elapsed = || start.elapsed().as_secs_f64() * 1e3;
    Ok(Reply::Json(match exchange.query.get("action").as_deref() {
        Some("erase") => json!({"id_slot": id, "n_erased": engine.erase(slot)?}),
        Some("save") => {
            let (name, path) = file()?;
            let saved = engine.save(slot, &path)?;
            json!({
                "id_slot": id, "filename": name, "n_saved": saved.tokens, "n_written": saved.bytes,
                "timings": {"save_ms": elapsed()},
            })
        }
        Some("restore") => {
            let (name, path) = file()?;
            let restored = engine.restore(slot, &path)?;
            json!({
                "id_slot": id, "filename": name, "n_restored": restored.tokens, "n_read": restored.bytes,
                "recomputed": restored.recomputed, "n_damaged_checkpoints": restored.damaged_checkpoints,
                "timings": {"restore_ms": elapsed()},
            })
        }
        _ => bail!("Invalid action: it must be save, restore or erase"),
    }))
}
