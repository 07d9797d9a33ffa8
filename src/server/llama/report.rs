//! The objects that llama-server adds to replies in several dialects.

use serde_json::{Value, json};

use crate::Token;
use crate::engine::{Finish, Timings};
use crate::sample::{Constraint, Sampled};
use crate::server::run::{Run, Step};
use crate::server::{Service, Settings};
use crate::text::chat::ReasoningFormat;

/// Moves the members of one object into another.
pub fn merge(target: &mut Value, more: Value) {
    if let (Value::Object(target), Value::Object(more)) = (target, more) {
        target.extend(more);
    }
}

pub fn ratio(dividend: f64, divisor: f64) -> f64 {
    if divisor > 0.0 { dividend / divisor } else { 0.0 }
}

pub fn timings(timings: &Timings) -> Value {
    let [prompt_ms, predicted_ms] = [timings.prompt_time, timings.generation_time].map(|time| time.as_secs_f64() * 1e3);
    // The first token comes with the prompt's last step.
    let computed = timings.computed as f64;
    let steps = timings.generated.saturating_sub(1) as f64;
    let mut report = json!({
        "cache_n": timings.cached,
        "prompt_n": timings.computed,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, computed),
        "prompt_per_second": ratio(computed * 1e3, prompt_ms),
        "predicted_n": timings.generated,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, steps),
        "predicted_per_second": ratio(steps * 1e3, predicted_ms),
    });
    if timings.drafted > 0 {
        merge(&mut report, json!({"draft_n": timings.drafted, "draft_n_accepted": timings.accepted}));
    }
    report
}

/// Whether a stream shows a step of the prompt.
pub fn shows_progress(run: &Run, step: Step) -> bool {
    matches!(step, Step::Started | Step::Progress) && run.settings.return_progress
}

/// Adds `prompt_progress` and `timings` to a stream's frame, as far as the request asks for them.
pub fn add_telemetry(frame: &mut Value, run: &Run, index: usize, step: Step) {
    let now = &run.choices[index].timings;
    if shows_progress(run, step) {
        frame["prompt_progress"] = json!({
            "total": run.prompt(index).len(),
            "cache": now.cached,
            "processed": now.cached + now.computed,
            "time_ms": now.prompt_time.as_millis() as u64,
        });
    }
    if run.settings.timings_per_token {
        frame["timings"] = timings(now);
    }
}

/// Absent if the request asks for no probabilities.
pub fn probabilities(run: &Run, sampled: &[Sampled]) -> Option<Value> {
    let settings = &run.settings;
    let service = &run.service;
    let (key, list) =
        if settings.sampling.post_sampling_probs { ("prob", "top_probs") } else { ("logprob", "top_logprobs") };
    let entry = |token: Token, value: f32, show_special| {
        let bytes = service.tokenizer.piece(token, show_special);
        json!({"id": token, "token": String::from_utf8_lossy(bytes), "bytes": bytes, key: value.max(f32::MIN)})
    };
    let described = |Sampled { token, probs }: &Sampled| {
        let probs = probs.as_ref()?;
        let mut chosen = entry(*token, probs.chosen, service.features.show_special);
        chosen[list] =
            probs.top.iter().take(settings.top_probs).map(|&(token, value)| entry(token, value, true)).collect();
        Some(chosen)
    };
    (settings.sampling.n_probs > 0).then(|| sampled.iter().filter_map(described).collect())
}

/// The settings without the texts that a client gave, for `/slots` and `/props`.
pub fn public_settings(service: &Service, settings: &Settings) -> Value {
    let or_none = |count: Option<usize>| count.map_or(json!(-1), Value::from);
    let mut report = json!(settings.sampling);
    if let Value::Object(fields) = &mut report {
        fields.retain(|key, _| key != "logit_bias" && key != "dry_sequence_breakers");
    }
    let adapters = service.engines.first().adapters.choose(&settings.lora).unwrap_or_default();
    let lora: Value = adapters.scales.iter().enumerate().map(|(id, scale)| json!({"id": id, "scale": scale})).collect();
    let more = json!({
        "max_tokens": or_none(settings.max_tokens),
        "n_predict": or_none(settings.max_tokens),
        "n_keep": or_none(settings.keep),
        "n_discard": settings.discard,
        "stream": settings.stream,
        "chat_format": "Content-only",
        "reasoning_format": if settings.reasoning_format == ReasoningFormat::Apart { "deepseek" } else { "none" },
        "reasoning_in_content": false,
        "generation_prompt": "",
        "speculative.types": service.engines.first().draft_kinds(),
        "timings_per_token": settings.timings_per_token,
        "backend_sampling": false,
        "lora": lora,
    });
    merge(&mut report, more);
    report
}

fn generation_settings(service: &Service, settings: &Settings) -> Value {
    let sampling = &settings.sampling;
    let banned = if sampling.ignore_eos { service.tokenizer.end_of_generation() } else { &[] };
    let banned = banned.iter().map(|token| json!({"bias": null, "token": token}));
    let mut report = public_settings(service, settings);
    let more = json!({
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "stop": settings.stop,
        "logit_bias": sampling.logit_bias.iter().map(|bias| json!(bias)).chain(banned).collect::<Value>(),
        "grammar": if let Some(Constraint::Gbnf(source)) = &settings.constraint { source.as_str() } else { "" },
        "grammar_lazy": settings.triggers.is_some(),
        "grammar_triggers": settings.given_triggers,
        "preserved_tokens": settings.preserved_tokens.iter().filter_map(|text| service.tokenizer.special(text)).collect::<Vec<_>>(),
    });
    merge(&mut report, more);
    report
}

/// A finished choice, as `/completion` gives it.
pub fn completion(run: &Run, index: usize) -> Value {
    let choice = &run.choices[index];
    let prompt = run.prompt(index);
    let settings = &run.settings;
    let (stop_type, word) = match &choice.finish {
        Some(Finish::End) => ("eos", ""),
        Some(Finish::Stop(word)) => ("word", word.as_str()),
        _ => ("limit", ""),
    };
    let tokens =
        choice.sampled.iter().map(|sampled| sampled.token).filter(|_| settings.return_tokens && !settings.stream);
    let mut report = json!({
        "index": index,
        "content": if settings.stream { String::new() } else { choice.text() },
        "tokens": tokens.collect::<Vec<_>>(),
        "id_slot": choice.timings.slot,
        "stop": true,
        "model": run.service.card.name,
        "tokens_predicted": choice.timings.generated,
        "tokens_evaluated": prompt.len(),
        "generation_settings": null,
        "prompt": run.service.tokenizer.decode(prompt, true),
        "has_new_line": choice.has_new_line,
        "truncated": choice.timings.shifted || choice.finish == Some(Finish::ContextFull),
        "stop_type": stop_type,
        "stopping_word": word,
        "tokens_cached": choice.timings.cells,
        "timings": timings(&choice.timings),
    });
    report["generation_settings"] = generation_settings(&run.service, settings);
    if let Some(probabilities) = (!settings.stream).then(|| probabilities(run, &choice.sampled)).flatten() {
        report["completion_probabilities"] = probabilities;
    }
    report
}
