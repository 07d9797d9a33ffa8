//! Ollama's routes.

pub mod chat;
pub mod embed;
pub mod modelfile;
pub mod models;
pub mod options;
mod reply;

use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};

fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
