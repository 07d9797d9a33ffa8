//! `/metrics`, in Prometheus's text format and under llama-server's names.

use std::fmt::Write;
use std::sync::{Mutex, PoisonError};

use http_body_util::Full;

use super::report::ratio;
use super::require;
use crate::engine::Status;
use crate::error::Result;
use crate::server::http::exchange::{Exchange, Reply, response};
use crate::server::unix_time;

/// The tokens and seconds of prompts and of generation, as they were last reported.
#[derive(Default)]
pub struct LastScrape(Mutex<[f64; 4]>);

impl LastScrape {
    /// How much each has grown since.
    fn advance(&self, totals: [f64; 4]) -> [f64; 4] {
        let earlier = std::mem::replace(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner), totals);
        std::array::from_fn(|index| (totals[index] - earlier[index]).max(0.0))
    }
}

pub fn metrics(exchange: &Exchange) -> Result<Reply> {
    require(exchange.service.features.metrics, "--metrics")?;
    let statuses = exchange.service.engines.statuses();
    let sum = |of: fn(&Status) -> f64| statuses.iter().map(of).sum::<f64>();
    let prompt = sum(|s| s.counters.prompt_tokens as f64);
    let prompt_time = sum(|s| s.counters.prompt_time.as_secs_f64());
    let generated = sum(|s| s.counters.generated_tokens as f64);
    let generation_time = sum(|s| s.counters.generation_time.as_secs_f64());
    let steps = sum(|s| s.counters.steps as f64);
    let sequences = sum(|s| s.counters.sequences_in_steps as f64);
    let longest = statuses.iter().map(|status| status.counters.longest_sequence).max().unwrap_or(0);
    let busy = sum(|s| s.slots.iter().filter(|slot| slot.running.is_some()).count() as f64);

    let [new_prompt, new_prompt_time, new_generated, new_generation_time] =
        exchange.service.last_scrape.advance([prompt, prompt_time, generated, generation_time]);

    let routed = exchange.service.engines.router.totals();
    let routing_time = routed.iter().map(|(_, time)| time.as_secs_f64()).sum();

    let counters = [
        ("segno:routing_seconds_total", "Time spent choosing replicas", routing_time),
        ("llamacpp:prompt_tokens_total", "Prompt tokens computed", prompt),
        ("llamacpp:prompt_tokens_cached_total", "Prompt tokens reused", sum(|s| s.counters.cached_tokens as f64)),
        ("llamacpp:prompt_seconds_total", "Time spent on prompts", prompt_time),
        ("llamacpp:tokens_predicted_total", "Tokens generated", generated),
        ("llamacpp:tokens_predicted_seconds_total", "Time spent generating", generation_time),
        ("llamacpp:n_decode_total", "Steps run", steps),
        ("llamacpp:n_tokens_max", "The longest sequence", longest as f64),
        ("llamacpp:spec_decode_num_draft_tokens_total", "Tokens drafted", sum(|s| s.counters.drafted_tokens as f64)),
        (
            "llamacpp:spec_decode_num_accepted_tokens_total",
            "Drafted tokens accepted",
            sum(|s| s.counters.accepted_tokens as f64),
        ),
        ("llamacpp:spec_decode_num_drafts_total", "Drafts checked", sum(|s| s.counters.drafts as f64)),
        (
            "segno:early_steps_total",
            "Steps that ran on tokens that the GPU drew",
            sum(|s| s.counters.early_steps as f64),
        ),
        ("segno:wasted_steps_total", "Early steps that were thrown away", sum(|s| s.counters.wasted_steps as f64)),
        ("segno:images_encoded_total", "Images encoded", sum(|s| s.counters.encoded_images as f64)),
        ("segno:preemptions_total", "Sequences paused for lack of memory", sum(|s| s.counters.preemptions as f64)),
    ];
    let gauges = [
        (
            "llamacpp:prompt_tokens_seconds",
            "Prompt tokens a second, since the last scrape",
            ratio(new_prompt, new_prompt_time),
        ),
        (
            "llamacpp:predicted_tokens_seconds",
            "Generated tokens a second, since the last scrape",
            ratio(new_generated, new_generation_time),
        ),
        ("llamacpp:requests_processing", "Busy slots", busy),
        ("llamacpp:requests_deferred", "Requests that wait for a slot", sum(|s| s.queued as f64)),
        ("llamacpp:n_busy_slots_per_decode", "Sequences in the average step", ratio(sequences, steps)),
        ("segno:cache_ram_bytes", "Cached state in RAM", sum(|s| s.usage.ram_bytes as f64)),
        ("segno:cache_disk_bytes", "Cached state on disk", sum(|s| s.usage.disk_bytes as f64)),
    ];
    let mut text = String::new();
    for (kind, metrics) in [("counter", &counters[..]), ("gauge", &gauges)] {
        for (name, help, value) in metrics {
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
        }
    }
    let requests: Vec<_> = routed.iter().map(|&(requests, _)| requests).collect();
    let up: Vec<_> = statuses.iter().map(|status| status.failure.is_none().into()).collect();
    for (name, kind, help, values) in [
        ("segno:replica_requests_total", "counter", "Requests routed to a replica", requests),
        ("segno:replica_up", "gauge", "Whether a replica's device works", up),
    ] {
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (index, value) in values.iter().enumerate() {
            let _ = writeln!(text, "{name}{{replica=\"{index}\"}} {value}");
        }
    }
    let mut response = response("text/plain; version=0.0.4", Full::from(text));
    response.headers_mut().insert("process-start-time-unix", unix_time(exchange.service.card.loaded).into());
    Ok(Reply::Raw(response))
}
