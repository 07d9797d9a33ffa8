//! `options`, `format`, `think` and `keep_alive`.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::server::Settings;
use crate::server::http::exchange::Exchange;
use crate::server::http::json::Field;

/// The fields that are no settings, and may be large.
const CONTENT_FIELDS: [&str; 8] = ["messages", "prompt", "suffix", "system", "images", "tools", "context", "options"];
const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];

/// `options`, or a Modelfile's parameters, as the fields that every route takes. Most have the same name.
pub fn as_fields(options: &Field) -> Result<Map<String, Value>> {
    let mut fields = options.opt::<&Map<String, Value>>()?.cloned().unwrap_or_default();
    // To Ollama any negative count means all, and no prediction means no limit.
    if let Some(count) = options.get("num_predict").opt::<i64>()? {
        fields.insert("n_predict".into(), if count > 0 { count } else { -1 }.into());
    }
    if let Some(count) = options.get("num_keep").opt::<i64>()? {
        fields.insert("n_keep".into(), count.max(-1).into());
    }
    Ok(fields)
}

pub(super) fn settings(exchange: &Exchange) -> Result<Settings> {
    let body = exchange.body();
    let given = body.req::<&Map<String, Value>>()?.iter().filter(|(key, _)| !CONTENT_FIELDS.contains(&key.as_str()));
    let mut fields: Map<_, _> = given.map(|(key, value)| (key.clone(), value.clone())).collect();
    fields.extend(as_fields(&body.get("options"))?);
    let mut fields = Value::from(fields);
    fields["stream"] = body.get("stream").opt()?.unwrap_or(true).into();
    fields["top_logprobs"] = body.get("top_logprobs").opt::<usize>()?.unwrap_or(0).into();
    let format = body.get("format");
    match format.value {
        Value::Null => {}
        Value::String(name) if name.is_empty() => {}
        Value::String(name) if name == "json" => fields["json_schema"] = json!({"type": "object"}),
        Value::Object(_) => fields["json_schema"] = format.value.clone(),
        _ => return Err(format.unknown("\"json\" or a JSON Schema")),
    }
    let think = body.get("think");
    match think.value {
        Value::Null => {}
        Value::Bool(is_on) => fields["reasoning"] = (*is_on).into(),
        Value::String(level) => fields["reasoning"] = json!({"enabled": true, "effort": level}),
        _ => return Err(think.unknown("true, false or a level such as \"low\"")),
    }
    let settings = exchange.service.defaults.overridden(&fields)?;
    crate::error::ensure!(settings.completions == 1, "n: this route gives one completion");
    // Clients parse every line, so there can be no ping.
    Ok(Settings { ping: None, ..settings })
}

/// Seconds, or a duration such as `1h30m`. A negative one means for ever.
pub fn keep_alive(body: &Field) -> Result<Option<Duration>> {
    let field = body.get("keep_alive");
    let seconds = match field.value {
        Value::Null => return Ok(None),
        Value::String(text) => seconds(text.trim()),
        other => other.as_f64(),
    };
    let seconds = seconds.ok_or_else(|| field.unknown("seconds, or a duration such as \"10m\""))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

fn seconds(text: &str) -> Option<f64> {
    let is_digit = |character: char| character.is_ascii_digit() || character == '.';
    let sign = if text.starts_with('-') { -1.0 } else { 1.0 };
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest.chars().all(is_digit) {
        return rest.parse().ok().map(|number: f64| sign * number);
    }
    let mut total = 0.0;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|character| !is_digit(character))?);
        let (unit, after) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        total += number.parse::<f64>().ok()? * scale;
        rest = after;
    }
    Some(sign * total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_is_seconds_or_a_duration_as_go_writes_it() {
        let read = |value: Value| keep_alive(&Field::root(&json!({"keep_alive": value}))).ok().flatten();
        for (value, seconds) in [(json!("1h30m"), 5400.0), (json!("500ms"), 0.5), (json!(2.5), 2.5), (json!("0"), 0.0)]
        {
            assert_eq!(read(value), Some(Duration::from_secs_f64(seconds)));
        }
        for value in [json!(-1), json!("-1m"), json!("-1"), json!(1e300)] {
            assert_eq!(read(value), Some(Duration::MAX));
        }
        for value in [json!("5 minutes"), json!("m"), json!("1h30"), json!(""), json!(true)] {
            assert_eq!(read(value), None);
        }
    }
}
