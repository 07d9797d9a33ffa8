//! The sampling and cache fields, which every route that generates reads through this one struct.

use std::sync::Arc;
use std::time::Duration;

use regex_automata::meta::Regex;
use serde_json::{Map, Value, json};

use super::http::json::Field;
use crate::Token;
use crate::error::{Result, ensure};
use crate::sample::{Compiled, Constraint, LineLimits, Params, Progress, Sampler, Start, Triggers};
use crate::text::Tokenizer;
use crate::text::chat::ReasoningFormat;

const MAX_STRINGS: usize = 256;
const MAX_STRING_BYTES: usize = 1024;
const MAX_TRIGGERS: usize = 64;
/// Of a trigger, once compiled.
const MAX_PATTERN_BYTES: usize = 1 << 20;
/// What `"logprobs": true` shows for each token.
const DEFAULT_TOP_LOGPROBS: usize = 20;

#[derive(Debug, Clone)]
pub struct Settings {
    pub(super) sampling: Params,
    /// How many alternatives are shown for a token. The sampler is asked for one even if none is.
    pub(super) top_probs: usize,
    pub(super) constraint: Option<Constraint>,
    /// What the constraint waits for, if it is lazy.
    pub(super) triggers: Option<Triggers>,
    /// The same as the request wrote it, for reports.
    pub(super) given_triggers: Vec<Value>,
    pub(super) max_tokens: Option<usize>,
    pub(super) completions: usize,
    pub(super) stop: Vec<String>,
    pub(super) stop_tokens: Vec<Token>,
    pub(super) skip_special_tokens: bool,
    pub(super) lines: LineLimits,
    pub(super) preserved_tokens: Vec<String>,

    pub(super) slot: Option<usize>,
    /// Adapters by id, with their scales. Without any, the server's.
    pub(super) lora: Vec<(usize, f32)>,
    pub(super) cache_prompt: bool,
    /// The prompt tokens that survive a context shift. Absent means all.
    pub(super) keep: Option<usize>,
    pub(super) discard: usize,

    /// Variables for the chat template, `enable_thinking` and `reasoning_effort` among them.
    pub(super) template_kwargs: Map<String, Value>,
    pub(super) reasoning_format: ReasoningFormat,
    pub(super) reasoning_budget: Option<usize>,
    pub(super) reasoning_budget_message: String,

    pub(super) stream: bool,
    pub(super) ping: Option<Duration>,
    pub(super) return_tokens: bool,
    pub(super) return_progress: bool,
    pub(super) timings_per_token: bool,
    pub(super) verbose: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sampling: Params::default(),
            top_probs: 0,
            constraint: None,
            triggers: None,
            given_triggers: Vec::new(),
            max_tokens: None,
            completions: 1,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            skip_special_tokens: true,
            lines: LineLimits::default(),
            preserved_tokens: Vec::new(),
            slot: None,
            lora: Vec::new(),
            cache_prompt: true,
            keep: Some(0),
            discard: 0,
            template_kwargs: Map::new(),
            reasoning_format: ReasoningFormat::default(),
            reasoning_budget: None,
            reasoning_budget_message: String::new(),
            stream: false,
            ping: Some(Duration::from_secs(30)),
            return_tokens: false,
            return_progress: false,
            timings_per_token: false,
            verbose: false,
        }
    }
}

/// Sets a count for which -1 means none.
pub(super) fn named_adapters(body: &Field) -> Result<Vec<(usize, f32)>> {
    body.get("lora").items()?.map(|item| Ok((item.get("id").req()?, item.get("scale").req::<f64>()? as f32))).collect()
}

fn set_count(field: &Field, target: &mut Option<usize>) -> Result<()> {
    match field.opt::<i64>()? {
        Some(..-1) => return Err(field.unknown("-1 or more")),
        Some(count) => *target = count.try_into().ok(),
        None => {}
    }
    Ok(())
}

/// One string, or an array of them.
pub(super) fn strings(field: &Field) -> Result<Vec<String>> {
    let strings: Vec<String> = match field.value {
        Value::String(text) => vec![text.clone()],
        _ => field.items()?.map(|item| item.req()).collect::<Result<_>>()?,
    };
    if strings.len() > MAX_STRINGS || strings.iter().any(|text| text.len() > MAX_STRING_BYTES) {
        return Err(field.unknown(&format!("at most {MAX_STRINGS} strings of {MAX_STRING_BYTES} bytes")));
    }
    Ok(strings)
}

/// The constraint of OpenAI's `response_format` and `text.format`, or of Anthropic's `output_config.format`.
fn output_format(format: Field) -> Result<Option<Constraint>> {
    let format = format.object()?;
    let kind = format.get("type");
    let any = match kind.text()? {
        "" | "text" => return Ok(None),
        "json_object" => json!({"type": "object"}),
        "json_schema" => json!({}),
        _ => return Err(kind.unknown("text, json_object or json_schema")),
    };
    let wrapped = format.get("json_schema").object()?.get("schema");
    let schema = if wrapped.is_null() { format.get("schema") } else { wrapped }.object()?;
    Ok(Some(Constraint::JsonSchema(if schema.is_null() { any } else { schema.value.clone() })))
}

/// llama-server's `grammar_triggers`, whose kinds it numbers.
fn triggers(list: &Field) -> Result<Triggers> {
    let mut triggers = Triggers::default();
    if !(1..=MAX_TRIGGERS).contains(&list.items()?.count()) {
        return Err(list.invalid(format_args!("grammar_lazy needs from 1 to {MAX_TRIGGERS} of them")));
    }
    for item in list.items()? {
        let kind = item.get("type");
        let value = item.get("value");
        let text = || {
            let text = Some(value.req::<&str>()?).filter(|text| (1..=MAX_STRING_BYTES).contains(&text.len()));
            text.ok_or_else(|| value.unknown(&format!("from 1 to {MAX_STRING_BYTES} bytes")))
        };
        let pattern = |source: &str| {
            let config = Regex::config().nfa_size_limit(Some(MAX_PATTERN_BYTES));
            Regex::builder()
                .configure(config)
                .build(source)
                .map_err(|_| value.unknown("a regular expression without look-around"))
        };
        match kind.req::<usize>()? {
            0 => triggers.tokens.push(item.get("token").req()?),
            1 => triggers.words.push(text()?.into()),
            2 => triggers.patterns.push(pattern(text()?)?),
            3 => triggers.patterns.push(pattern(&format!("^(?:{})$", text()?))?),
            _ => return Err(kind.unknown("0 (a token), 1 (a word), 2 (a pattern) or 3 (a pattern for the whole text)")),
        }
    }
    Ok(triggers)
}

impl Settings {
    /// These settings with a request's on top. Each dialect's spelling is read on every route.
    pub fn overridden(&self, body: &Value) -> Result<Self> {
        let body = Field::root(body);
        let mut new = self.clone();
        new.sampling = self.sampling.overridden(body.req()?)?;
        new.read_probs(&body)?;
        new.read_constraint(&body)?;
        new.read_reasoning(&body)?;

        let limit =
            body.first(&["n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"]);
        set_count(&limit, &mut new.max_tokens)?;
        new.max_tokens = new.max_tokens.or(self.max_tokens);
        body.first(&["n_cmpl", "n"]).set(&mut new.completions)?;
        let stop = body.first(&["stop", "stop_sequences"]);
        if !stop.is_null() {
            new.stop = strings(&stop)?;
        }
        new.stop_tokens = body.get("stop_token_ids").items()?.map(|item| item.req()).collect::<Result<_>>()?;
        ensure!(new.stop_tokens.len() <= MAX_STRINGS, "stop_token_ids: at most {MAX_STRINGS} are allowed");
        body.get("skip_special_tokens").set(&mut new.skip_special_tokens)?;
        body.get("n_indent").set(&mut new.lines.indent)?;
        if let Some(time) = body.get("t_max_predict_ms").opt::<i64>()? {
            new.lines.time = (time > 0).then(|| Duration::from_millis(time.unsigned_abs()));
        }
        new.preserved_tokens = strings(&body.get("preserved_tokens"))?;

        set_count(&body.get("id_slot"), &mut new.slot)?;
        body.get("cache_prompt").set(&mut new.cache_prompt)?;
        set_count(&body.get("n_keep"), &mut new.keep)?;
        body.get("n_discard").set(&mut new.discard)?;

        if let Some(seconds) = body.get("sse_ping_interval").opt::<i64>()? {
            new.ping = (seconds > 0).then(|| Duration::from_secs(seconds.unsigned_abs().min(86_400)));
        }
        body.get("stream").set(&mut new.stream)?;
        body.get("return_tokens").set(&mut new.return_tokens)?;
        body.get("return_progress").set(&mut new.return_progress)?;
        body.get("timings_per_token").set(&mut new.timings_per_token)?;
        body.get("verbose").set(&mut new.verbose)?;
        new.lora = named_adapters(&body)?;
        Ok(new)
    }

    /// Fails as every request would that took these as its defaults.
    pub fn check(&self, tokenizer: &Arc<Tokenizer>) -> Result<()> {
        Sampler::new(&self.sampling, tokenizer, self.compiled(tokenizer)?.as_ref(), &[]).map(drop)
    }

    pub fn compiled(&self, tokenizer: &Arc<Tokenizer>) -> Result<Option<Progress>> {
        let start = self.triggers.clone().map_or(Start::Immediate, Start::OnTrigger);
        self.constraint
            .as_ref()
            .map(|constraint| Ok(Progress::new(Compiled::new(constraint, tokenizer)?, start)))
            .transpose()
    }

    fn read_probs(&mut self, body: &Field) -> Result<()> {
        let logprobs = body.get("logprobs");
        let top = body.get("top_logprobs").opt::<usize>()?;
        let asked = match logprobs.value {
            _ if self.sampling.n_probs > 0 => Some(self.sampling.n_probs),
            Value::Bool(true) => top.or(Some(DEFAULT_TOP_LOGPROBS)),
            Value::Bool(false) | Value::Null => top.filter(|&top| top > 0),
            _ => logprobs.opt()?,
        };
        self.top_probs = asked.unwrap_or(0).min(i32::MAX as usize);
        self.sampling.n_probs = asked.map_or(0, |_| self.top_probs.max(1));
        Ok(())
    }

    fn read_constraint(&mut self, body: &Field) -> Result<()> {
        let source = |name| Ok::<_, crate::Error>(body.get(name).opt::<String>()?.filter(|text| !text.is_empty()));
        let schema = body.get("json_schema").object()?;
        let given = [
            ("grammar", source("grammar")?.map(Constraint::Gbnf)),
            ("ebnf", source("ebnf")?.map(Constraint::Gbnf)),
            ("regex", source("regex")?.map(Constraint::Regex)),
            ("json_schema", (!schema.is_null()).then(|| Constraint::JsonSchema(schema.value.clone()))),
            ("response_format", output_format(body.first(&["response_format", "output_format"]))?),
            ("text.format", output_format(body.get("text").get("format"))?),
            ("output_config.format", output_format(body.get("output_config").get("format"))?),
        ];
        let mut given = given.into_iter().filter_map(|(name, constraint)| Some((name, constraint?)));
        if let Some((name, constraint)) = given.next() {
            let other = given.next().map(|(other, _)| other);
            ensure!(other.is_none(), "{name} and {} cannot both be given", other.unwrap_or_default());
            self.constraint = Some(constraint);
        } else if body.value["grammar"] == "" || body.value["response_format"]["type"] == "text" {
            self.constraint = None;
        }
        if self.constraint.is_some() && body.get("grammar_lazy").opt()? == Some(true) {
            self.triggers = Some(triggers(&body.get("grammar_triggers"))?);
            let known = |Field { value: item, .. }: Field| json!({"type": item["type"], "value": item["value"].as_str(), "token": item["token"].as_u64()});
            self.given_triggers = body.get("grammar_triggers").items()?.map(known).collect();
        }
        Ok(())
    }

    fn read_reasoning(&mut self, body: &Field) -> Result<()> {
        let thinking = body.get("thinking").object()?;
        let reasoning = body.get("reasoning");
        let reasoning = if reasoning.value.is_boolean() { reasoning } else { reasoning.object()? };
        // OpenRouter's clients write the latter.
        if let Some(is_on) = reasoning.value.as_bool().or(reasoning.value["enabled"].as_bool()) {
            self.template_kwargs.insert("enable_thinking".into(), is_on.into());
        }
        let efforts = [body.get("reasoning_effort"), reasoning.get("effort"), body.get("output_config").get("effort")];
        for effort in efforts {
            match effort.text()? {
                "" | "default" => None,
                "none" => self.template_kwargs.insert("enable_thinking".into(), false.into()),
                level => self.template_kwargs.insert("reasoning_effort".into(), level.into()),
            };
        }
        if let kind @ ("enabled" | "disabled") = thinking.get("type").text()? {
            self.template_kwargs.insert("enable_thinking".into(), (kind == "enabled").into());
        }
        let kwargs = body.get("chat_template_kwargs");
        kwargs.get("enable_thinking").opt::<bool>()?;
        let given = kwargs.opt::<&Map<String, Value>>()?.into_iter().flatten().filter(|(_, value)| !value.is_null());
        self.template_kwargs.extend(given.map(|(name, value)| (name.clone(), value.clone())));

        set_count(&thinking.get("budget_tokens"), &mut self.reasoning_budget)?;
        set_count(&body.first(&["reasoning_budget_tokens", "thinking_budget_tokens"]), &mut self.reasoning_budget)?;
        body.get("reasoning_budget_message").set(&mut self.reasoning_budget_message)?;
        let format = body.get("reasoning_format");
        self.reasoning_format = match format.text()? {
            "" => self.reasoning_format,
            "auto" | "deepseek" => ReasoningFormat::Apart,
            "none" | "deepseek-legacy" => ReasoningFormat::Inline,
            _ => return Err(format.unknown("auto, deepseek, deepseek-legacy or none")),
        };
        Ok(())
    }
}
