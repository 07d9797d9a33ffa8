//! `/v1/completions`.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{add_summary, envelope, finish_reason, usage};
use crate::Token;
use crate::error::{Result, ensure};
use crate::sample::Sampled;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::json::Field;
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::{infill, report, tokens};
use crate::server::random_id;
use crate::server::run::{Plan, Run, Step, Update, text_of};

const OBJECT: &str = "text_completion";

pub fn complete(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    let settings = exchange.settings()?;
    let best_of = body.get("best_of").opt::<usize>()?;
    ensure!(best_of.is_none_or(|count| count <= settings.completions), "best_of: must not be above n");
    let mut plan = Plan::raw(&exchange.service, prompts(exchange)?, &settings)?;
    let mut echoes = Vec::new();
    if body.get("echo").opt()? == Some(true) {
        ensure!(body.get("suffix").text()?.is_empty(), "echo: cannot be used with a suffix");
        ensure!(
            !settings.sampling.post_sampling_probs,
            "echo: a prompt is not sampled, so it has no post_sampling_probs"
        );
        plan.scored_from = (settings.sampling.n_probs > 0).then_some(1);
        echoes = echoed(&body.get("prompt"), &plan, exchange);
    }
    exchange.run(settings, plan, Completion { id: random_id("cmpl-"), echoes, echoed: HashSet::new() })
}

/// With a `suffix`, each asks for the text between the prompt and that.
fn prompts(exchange: &Exchange) -> Result<Vec<Vec<Token>>> {
    let body = exchange.body();
    let prompts = tokens::prompts(&body.get("prompt"), exchange)?;
    let suffix = body.get("suffix");
    if suffix.text()?.is_empty() {
        return Ok(prompts);
    }
    let tokenizer = &exchange.service.tokenizer;
    let context = exchange.service.engines.context();
    tokenizer.refuse_huge(suffix.text()?, context)?;
    let after = tokenizer.encode(suffix.text()?, false, false);
    let fill = |prompt: &Vec<Token>| {
        let prefix = prompt.strip_prefix(tokenizer.added_bos().as_slice()).unwrap_or(prompt);
        infill::between(&exchange.service, prefix, &after).map_err(|error| suffix.invalid(error))
    };
    prompts.iter().map(fill).collect()
}

/// Each prompt as the client wrote it, or as its tokens spell it.
fn echoed(field: &Field, plan: &Plan, exchange: &Exchange) -> Vec<String> {
    let is_batch = field.value.as_array().is_some_and(|items| !items.iter().any(Value::is_number));
    let text = |(index, prompt): (usize, &Vec<_>)| {
        let written = if is_batch { &field.value[index] } else { field.value };
        written.as_str().map_or_else(|| exchange.service.tokenizer.decode(prompt, false), String::from)
    };
    plan.prompts.iter().enumerate().map(text).collect()
}

struct Completion {
    id: String,
    /// With `echo`, each prompt's text.
    echoes: Vec<String>,
    /// The choices whose prompts have been sent.
    echoed: HashSet<usize>,
}

impl Completion {
    /// The first that is rendered of a choice starts with its prompt, if that is echoed.
    fn choice(&mut self, run: &Run, index: usize, mut text: String, sampled: &[Sampled], is_progress: bool) -> Value {
        let mut entries = Vec::new();
        let echo = self.echoes.get(index / run.settings.completions);
        if let Some(prompt) = echo.filter(|_| !is_progress && self.echoed.insert(index)) {
            text.insert_str(0, prompt);
            if let Some(Value::Array(scores)) = report::probabilities(run, run.prompt_scores(index)) {
                let first = run.prompt(index)[0];
                let bytes = run.service.tokenizer.piece(first, run.service.features.show_special);
                let token = String::from_utf8_lossy(bytes);
                entries
                    .push(json!({"id": first, "token": token, "bytes": bytes, "logprob": null, "top_logprobs": null}));
                entries.extend(scores);
            }
        }
        if let Some(Value::Array(generated)) = report::probabilities(run, sampled) {
            entries.extend(generated);
        }
        let finish_reason = finish_reason(&run.choices[index]);
        let mut choice = json!({"text": text, "index": index, "logprobs": null, "finish_reason": finish_reason});
        if !entries.is_empty() {
            choice["logprobs"] = logprobs(entries, !run.settings.stream);
        }
        choice
    }
}

/// llama-server's form under `content`, and beside it OpenAI's.
fn logprobs(entries: Vec<Value>, with_offsets: bool) -> Value {
    let spelling = |entry: &Value| entry["token"].as_str().unwrap_or_default().to_owned();
    let column = |key: &str| entries.iter().map(|entry| entry[key].clone()).collect::<Value>();
    let tops = |entry: &Value| {
        let Some(likeliest_first) = entry["top_logprobs"].as_array() else { return Value::Null };
        let mut by_spelling = serde_json::Map::new();
        // Tokens that are not whole characters may be spelled alike.
        for top in likeliest_first {
            by_spelling.entry(spelling(top)).or_insert_with(|| top["logprob"].clone());
        }
        by_spelling.into()
    };
    let tops: Value = entries.iter().map(tops).collect();
    let mut logprobs = json!({"tokens": column("token"), "token_logprobs": column("logprob")});
    logprobs["top_logprobs"] = tops;
    if with_offsets {
        let advance =
            |offset: &mut usize, entry| Some(std::mem::replace(offset, *offset + spelling(entry).chars().count()));
        logprobs["text_offset"] = entries.iter().scan(0, advance).collect();
    }
    logprobs["content"] = entries.into();
    logprobs
}

impl Render for Completion {
    fn whole(&mut self, run: &Run) -> Value {
        let choices = run
            .choices
            .iter()
            .enumerate()
            .map(|(index, done)| self.choice(run, index, done.text(), &done.sampled, false))
            .collect();
        let mut reply = envelope(run, &self.id, OBJECT, 0, choices);
        reply["usage"] = usage(run);
        add_summary(&mut reply, run, 0);
        reply
    }

    fn update(&mut self, run: &Run, Update { index, step, parts }: Update, out: &mut Frames) {
        let sampled = match step {
            Step::Token => run.choices[index].latest(),
            _ if step == Step::Done || report::shows_progress(run, step) => &[],
            _ => return,
        };
        let choice = self.choice(run, index, text_of(&parts), sampled, !matches!(step, Step::Token | Step::Done));
        let mut chunk = envelope(run, &self.id, OBJECT, index, vec![choice].into());
        report::add_telemetry(&mut chunk, run, index, step);
        if step == Step::Done {
            chunk["usage"] = usage(run);
            add_summary(&mut chunk, run, index);
        }
        out.data(&chunk);
        if run.is_done() {
            out.done();
        }
    }
}
