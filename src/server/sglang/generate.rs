//! `/generate`.

use std::time::Instant;

use serde_json::{Map, Value, json};

use crate::Token;
use crate::engine::Finish;
use crate::error::{Context, Result, ensure};
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::json::Field;
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::tokens;
use crate::server::run::{Plan, Run, Step, Update};
use crate::server::{Settings, random_id, settings};

/// SGLang's own limit for a request that sets none.
const DEFAULT_MAX_TOKENS: usize = 128;

pub fn generate(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    for media in ["image_data", "video_data", "audio_data", "input_embeds", "lora_path"] {
        ensure!(body.get(media).is_null() || body.value[media] == json!([]), "{media}: is not supported on this route");
    }
    let (prompts, is_batch) = prompts(exchange)?;
    let settings = read_settings(exchange)?;
    let ids = settings::strings(&body.get("rid"))?;
    let id = |choice: usize| ids.get(choice / settings.completions).cloned().unwrap_or_else(|| random_id(""));
    let start = body.get("logprob_start_len").opt::<i64>()?.and_then(|start| usize::try_from(start).ok());
    let scores_start = start.filter(|_| settings.sampling.n_probs > 0);
    let render = Generation {
        scores_start,
        ids: (0..prompts.len() * settings.completions.min(exchange.service.engines.slots())).map(id).collect(),
        is_batch: is_batch || settings.completions > 1,
        names_tokens: body.get("return_text_in_logprobs").opt()?.unwrap_or(false),
        start: Instant::now(),
    };
    let plan =
        Plan { scored_from: scores_start.map(|start| start + 1), ..Plan::raw(&exchange.service, prompts, &settings)? };
    exchange.run(settings, plan, render)
}

/// The prompts, and whether they came as a batch. Token ids win over text, unless they start with nothing.
fn prompts(exchange: &Exchange) -> Result<(Vec<Vec<Token>>, bool)> {
    let ids = exchange.body().get("input_ids");
    let text = exchange.body().get("text");
    let first = ids.opt::<&[Value]>()?.and_then(<[Value]>::first);
    let has_ids = first.is_some_and(|first| *first != json!([]) || text.is_null());
    ensure!(has_ids || !text.is_null(), "text or input_ids is required, and must not be empty");
    let (field, is_batch) = if has_ids { (&ids, ids.value[0].is_array()) } else { (&text, text.value.is_array()) };
    let prompt = |one: Field| {
        let is_empty = if has_ids { one.req::<&[Value]>()?.is_empty() } else { one.req::<&str>()?.is_empty() };
        if is_empty {
            return Err(one.invalid("must not be empty"));
        }
        if has_ids {
            tokens::ids(&one, &exchange.service.tokenizer)
        } else {
            Ok(tokens::prompts(&one, exchange)?.concat())
        }
    };
    let prompts =
        if is_batch { field.items()?.map(prompt).collect::<Result<_>>()? } else { vec![prompt(field.clone())?] };
    ensure!(!prompts.is_empty(), "text: must not be empty");
    Ok((prompts, is_batch))
}

/// The shared fields may stand at the top or in `sampling_params`.
fn read_settings(exchange: &Exchange) -> Result<Settings> {
    let body = exchange.body();
    let mut params = exchange.body().get("sampling_params");
    if let Value::Array(each) = params.value {
        ensure!(each.windows(2).all(|pair| pair[0] == pair[1]), "sampling_params: must be the same for a whole batch");
        params = params.items()?.next().unwrap_or_else(|| params.get(""));
    }
    let params = params.object()?;
    ensure!(params.get("min_new_tokens").opt::<usize>()?.unwrap_or(0) == 0, "min_new_tokens: use ignore_eos instead");
    ensure!(params.get("structural_tag").is_null(), "structural_tag: is not supported");
    let top =
        body.req::<&Map<String, Value>>()?.iter().filter(|(key, _)| !["text", "input_ids"].contains(&key.as_str()));
    let given = top.chain(params.value.as_object().into_iter().flatten()).filter(|(_, value)| !value.is_null());
    let mut fields: Value = given.map(|(key, value)| (key.clone(), value.clone())).collect();
    if let Some(schema) = fields["json_schema"].as_str() {
        fields["json_schema"] = serde_json::from_str(schema).context(|| "json_schema: is not valid JSON")?;
    }
    if body.get("return_logprob").opt()? == Some(true) {
        fields["logprobs"] = body.get("top_logprobs_num").opt::<usize>()?.unwrap_or(0).into();
    }
    let mut settings = exchange.service.defaults.overridden(&fields)?;
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    Ok(settings)
}

struct Generation {
    ids: Vec<String>,
    is_batch: bool,
    names_tokens: bool,
    /// The first token of the prompt that is listed. It has no score, and those after it have.
    scores_start: Option<usize>,
    start: Instant,
}

impl Generation {
    /// A choice so far.
    fn result(&self, run: &Run, index: usize) -> Value {
        let choice = &run.choices[index];
        let tokens: Vec<_> = choice.sampled.iter().map(|sampled| sampled.token).collect();
        let reason = choice.finish.as_ref().map(|finish| match finish {
            Finish::End => json!({"type": "stop", "matched": tokens.last()}),
            Finish::Stop(word) => json!({"type": "stop", "matched": word}),
            Finish::MaxTokens | Finish::ContextFull => json!({"type": "length", "length": tokens.len()}),
        });
        let mut meta = json!({
            "id": self.ids[index],
            "finish_reason": reason,
            "prompt_tokens": run.prompt(index).len(),
            "completion_tokens": tokens.len(),
            "cached_tokens": choice.timings.cached,
            "e2e_latency": self.start.elapsed().as_secs_f64(),
            "dp_rank": choice.timings.slot / run.service.engines.first().slots(),
            "id_slot": choice.timings.slot,
        });
        if run.settings.sampling.n_probs > 0 {
            let name = |token: Token| self.names_tokens.then(|| run.service.tokenizer.decode(&[token], true));
            let entry = |&(token, value): &(Token, f32)| json!([value.max(f32::MIN), token, name(token)]);
            let unscored = self.scores_start.and_then(|start| run.prompt(index).get(start));
            let lists = [("input", unscored, run.prompt_scores(index)), ("output", None, &choice.sampled)];
            for (side, unscored, sampled) in lists {
                let scored = || sampled.iter().filter_map(|sampled| Some((sampled.token, sampled.probs.as_ref()?)));
                let first = unscored.iter().map(|&&token| json!([null, token, name(token)]));
                let chosen = scored().map(|(token, probs)| entry(&(token, probs.chosen)));
                meta[format!("{side}_token_logprobs")] = first.chain(chosen).collect();
                if run.settings.top_probs > 0 {
                    let tops = scored().map(|(_, probs)| probs.top.iter().map(entry).collect::<Value>());
                    meta[format!("{side}_top_logprobs")] = unscored.iter().map(|_| Value::Null).chain(tops).collect();
                }
            }
        }
        let mut result = json!({"text": choice.text(), "output_ids": tokens});
        result["meta_info"] = meta;
        result
    }
}

impl Render for Generation {
    fn whole(&mut self, run: &Run) -> Value {
        if self.is_batch {
            (0..run.choices.len()).map(|index| self.result(run, index)).collect()
        } else {
            self.result(run, 0)
        }
    }

    fn update(&mut self, run: &Run, Update { index, step, .. }: Update, out: &mut Frames) {
        if matches!(step, Step::Token | Step::Done) {
            let mut frame = self.result(run, index);
            if self.is_batch {
                frame["index"] = index.into();
            }
            out.data(&frame);
        }
        if run.is_done() {
            out.done();
        }
    }
}
