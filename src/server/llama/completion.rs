//! `/completion`.

use serde_json::{Value, json};

use super::{report, tokens};
use crate::Token;
use crate::error::Result;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::stream::{Frames, Render};
use crate::server::run::{Plan, Run, Step, Update, text_of};
use crate::server::{Settings, settings};

pub fn complete(exchange: &Exchange) -> Result<Reply> {
    start(exchange, exchange.settings()?, tokens::prompts(&exchange.body().get("prompt"), exchange)?)
}

pub fn start(exchange: &Exchange, settings: Settings, prompts: Vec<Vec<Token>>) -> Result<Reply> {
    let plan = Plan::raw(&exchange.service, prompts, &settings)?;
    let fields = settings::strings(&exchange.body().get("response_fields"))?;
    exchange.run(settings, plan, Completion { fields })
}

struct Completion {
    /// The paths of the fields to keep, or none for all.
    fields: Vec<String>,
}

impl Completion {
    fn result(&self, run: &Run, index: usize) -> Value {
        let whole = report::completion(run, index);
        let pick = |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        if self.fields.is_empty() { whole } else { self.fields.iter().filter_map(pick).collect() }
    }
}

impl Render for Completion {
    fn whole(&mut self, run: &Run) -> Value {
        match run.choices.len() {
            1 => self.result(run, 0),
            count => (0..count).map(|index| self.result(run, index)).collect(),
        }
    }

    fn update(&mut self, run: &Run, Update { index, step, parts }: Update, out: &mut Frames) {
        let choice = &run.choices[index];
        if step == Step::Done {
            let mut last = self.result(run, index);
            if !parts.is_empty() {
                last["content"] = text_of(&parts).into();
            }
            return out.data(&last);
        }
        if step != Step::Token && !report::shows_progress(run, step) {
            return;
        }
        let sampled = choice.latest();
        let mut frame = json!({
            "index": index,
            "content": text_of(&parts),
            "tokens": sampled.iter().map(|sampled| sampled.token).collect::<Vec<_>>(),
            "stop": false,
            "id_slot": choice.timings.slot,
            "tokens_predicted": choice.timings.generated,
            "tokens_evaluated": run.prompt(index).len(),
        });
        report::add_telemetry(&mut frame, run, index, step);
        if let Some(probabilities) = report::probabilities(run, sampled).filter(|_| step == Step::Token) {
            frame["completion_probabilities"] = probabilities;
        }
        out.data(&frame);
    }
}
