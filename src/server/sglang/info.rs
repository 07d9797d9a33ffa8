//! What a gateway asks of a worker: who it is, and how busy.

use std::time::SystemTime;

use http_body_util::Full;
use serde_json::{Value, json};

use crate::engine::Status;
use crate::error::{Result, ensure};
use crate::server::http::exchange::{Exchange, Reply, response};
use crate::server::llama::report::ratio;
use crate::server::{Service, unix_time};

pub fn model(exchange: &Exchange) -> Result<Reply> {
    let Service { card, engines, .. } = &*exchange.service;
    Ok(Reply::Json(json!({
        "model_path": card.name,
        "tokenizer_path": card.path.to_string_lossy(),
        "is_generation": true,
        "has_image_understanding": engines.first().takes_images(),
        "has_audio_understanding": false,
    })))
}

pub fn server(exchange: &Exchange) -> Result<Reply> {
    let Service { card, engines, .. } = &*exchange.service;
    Ok(Reply::Json(json!({
        "served_model_name": card.name,
        "model_path": card.name,
        "version": env!("CARGO_PKG_VERSION"),
        "tp_size": 1,
        "dp_size": engines.all().len(),
        "context_length": engines.context(),
        "max_req_input_len": engines.context() - 1,
        "max_running_requests": engines.slots(),
    })))
}

/// For each replica that works. Cache that can be evicted is not in use.
fn replica_loads(service: &Service) -> impl Iterator<Item = Value> {
    let load = |(rank, Status { slots, queued, usage, counters, .. }): (usize, Status)| {
        let running = slots.iter().filter(|slot| slot.running.is_some()).count();
        let used = ratio(usage.pinned_cells as f64, usage.cells as f64);
        let cached = counters.cached_tokens as f64;
        json!({
            "dp_rank": rank,
            "num_running_reqs": running,
            "num_waiting_reqs": queued,
            "num_total_reqs": running + queued,
            "max_running_requests": slots.len(),
            "num_used_tokens": usage.pinned_cells,
            "max_total_num_tokens": usage.cells,
            "token_usage": used,
            "utilization": ratio(running as f64, slots.len() as f64),
            "gen_throughput": ratio(counters.generated_tokens as f64, counters.generation_time.as_secs_f64()),
            "cache_hit_rate": ratio(cached, cached + counters.prompt_tokens as f64),
        })
    };
    service.engines.statuses().into_iter().enumerate().filter(|(_, status)| status.failure.is_none()).map(load)
}

pub fn loads(exchange: &Exchange) -> Result<Reply> {
    let loads: Vec<_> = replica_loads(&exchange.service).collect();
    let now = chrono::DateTime::from_timestamp_secs(unix_time(SystemTime::now()) as i64).unwrap_or_default();
    Ok(Reply::Json(json!({"timestamp": now.to_rfc3339(), "dp_rank_count": loads.len(), "loads": loads})))
}

/// The older form of [`loads`].
pub fn load(exchange: &Exchange) -> Result<Reply> {
    let older = |load: Value| {
        json!({
            "dp_rank": load["dp_rank"], "num_reqs": load["num_total_reqs"],
            "num_waiting_reqs": load["num_waiting_reqs"], "num_tokens": load["num_used_tokens"],
        })
    };
    Ok(Reply::Json(replica_loads(&exchange.service).map(older).collect()))
}

pub fn flush_cache(exchange: &Exchange) -> Result<Reply> {
    for engine in exchange.service.engines.all().iter().filter(|engine| !engine.has_failed()) {
        ensure!(engine.flush()?, "the cache cannot be flushed while requests run or wait");
    }
    Ok(Reply::Raw(response("text/plain", Full::from("Cache flushed.\n"))))
}
