//! `/v1/completions`.

use serde_json::{Value, json};

use super::{add_summary, envelope, finish_reason, usage};
use crate::Token;
use crate::error::{Result, ensure};
use crate::sample::Sampled;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::{infill, report, tokens};
use crate::server::random_id;
use crate::server::run::{Plan, Run, Step, Update, text_of};

const OBJECT: &str = "text_completion";

pub fn complete(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    let settings = exchange.settings()?;
    ensure!(body.get("echo").opt()? != Some(true), "echo: is not supported");
    let best_of = body.get("best_of").opt::<usize>()?;
    ensure!(best_of.is_none_or(|count| count <= settings.completions), "best_of: must not be above n");
    let plan = Plan::raw(&exchange.service, prompts(exchange)?, &settings)?;
    exchange.run(settings, plan, Completion { id: random_id("cmpl-") })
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

struct Completion {
    id: String,
}

fn choice(run: &Run, index: usize, text: String, sampled: &[Sampled]) -> Value {
    let finish_reason = finish_reason(&run.choices[index]);
    let mut choice = json!({"text": text, "index": index, "logprobs": null, "finish_reason": finish_reason});
    // llama-server's form under `content`, and beside it OpenAI's.
    if let Some(Value::Array(entries)) = report::probabilities(run, sampled).filter(|_| !sampled.is_empty()) {
        let column = |key: &str| entries.iter().map(|entry| entry[key].clone()).collect::<Value>();
        let pair = |top: &Value| (top["token"].as_str().unwrap_or_default().to_owned(), top["logprob"].clone());
        let tops = |entry: &Value| entry["top_logprobs"].as_array().into_iter().flatten().map(pair).collect::<Value>();
        let tops: Value = entries.iter().map(tops).collect();
        choice["logprobs"] =
            json!({"tokens": column("token"), "token_logprobs": column("logprob"), "top_logprobs": tops});
        choice["logprobs"]["content"] = entries.into();
    }
    choice
}

impl Render for Completion {
    fn whole(&mut self, run: &Run) -> Value {
        let choices =
            run.choices.iter().enumerate().map(|(index, done)| choice(run, index, done.text(), &done.sampled));
        let mut reply = envelope(run, &self.id, OBJECT, 0, choices.collect());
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
        let mut chunk =
            envelope(run, &self.id, OBJECT, index, vec![choice(run, index, text_of(&parts), sampled)].into());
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
