//! `/lora-adapters`.

use serde_json::json;

use crate::error::Result;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::settings::named_adapters;

pub fn list(exchange: &Exchange) -> Result<Reply> {
    let adapters = &exchange.service.engines.first().adapters;
    let defaults = adapters.defaults();
    let all = adapters.paths.iter().zip(defaults.scales.iter()).enumerate();
    Ok(Reply::Json(
        all.map(|(id, (path, scale))| json!({"id": id, "path": path.to_string_lossy(), "scale": scale})).collect(),
    ))
}

pub fn set(exchange: &Exchange) -> Result<Reply> {
    exchange.service.engines.first().adapters.set_defaults(&named_adapters(&exchange.body())?)?;
    Ok(Reply::Json(json!({"success": true})))
}
