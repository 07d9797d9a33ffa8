//! Constrained output, through llguidance.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};
use serde_json::{Value, json};
use toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::gbnf;
use crate::{
    Token,
    error::{Context, Error, Result, bail, ensure},
    text::{Tokenizer, chat::Grammar},
};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The compiler recurses along chains of rules, as long as the source allows. Only touched pages are committed.
const COMPILER_STACK: usize = 1 << 30;
/// A grammar is followed between steps, while every other request waits. It earns this much time with each token,
const TIME_FOR_A_TOKEN: Duration = Duration::from_millis(100);
/// and may save up this much, which it also starts with.
const MOST_TIME: Duration = Duration::from_secs(5);

/// What the whole output must match.
#[derive(Debug, Clone, PartialEq)]
pub enum Constraint {
    /// llama.cpp's grammar notation, or llguidance's Lark if it starts with `%llguidance`.
    Gbnf(String),
    /// Keywords that no grammar can express are ignored.
    JsonSchema(Value),
    Regex(String),
    /// A chat reply, with what its answer must match.
    Reply(Grammar, Option<Box<Constraint>>),
}

impl Constraint {
    fn field(&self) -> &'static str {
        match self {
            Self::Gbnf(_) => "grammar",
            Self::JsonSchema(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Reply(_, answer) => answer.as_ref().map_or("tools", |answer| answer.field()),
        }
    }

    fn grammar(&self, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
        let size = match self {
            Self::Gbnf(source) | Self::Regex(source) => source.len(),
            Self::JsonSchema(schema) => schema.to_string().len(),
            Self::Reply(reply, _) => {
                reply.schemas.iter().fold(reply.lark.len(), |sum, part| sum + part.to_string().len())
            }
        };
        ensure!(size <= MAX_SOURCE_BYTES, "it has {size} bytes, and the limit is {MAX_SOURCE_BYTES}");
        Ok(match self {
            Self::Gbnf(source) if !source.starts_with("%llguidance") => {
                TopLevelGrammar::from_lark(gbnf::to_lark(source, tokenizer)?)
            }
            Self::Gbnf(source) => TopLevelGrammar::from_lark(source.clone()),
            Self::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
            Self::JsonSchema(schema) => TopLevelGrammar::from_json_schema(with_options(schema)?),
            Self::Reply(Grammar { lark, schemas }, answer) => {
                let schemas =
                    schemas.iter().enumerate().map(|(i, part)| (format!("schema{i}"), Self::JsonSchema(part.clone())));
                let mut whole = TopLevelGrammar::from_lark(lark.clone());
                for (name, part) in schemas.chain(answer.as_deref().map(|answer| ("answer".into(), answer.clone()))) {
                    let mut part = part.grammar(tokenizer)?.grammars;
                    part[0].name = Some(name);
                    whole.grammars.extend(part);
                }
                whole
            }
        })
    }
}

/// A schema with the compiler's options. Blanks are bounded, or a cornered model writes them for ever.
fn with_options(schema: &Value) -> Result<Value> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => bail!("it must be an object"),
    };
    if !schema.to_string().contains("\"allOf\":") {
        close_objects(&mut schema);
    }
    schema["x-guidance"] =
        json!({"lenient": true, "coerce_one_of": true, "whitespace_pattern": r" |\n{1,2}[ \t]{0,20}"});
    Ok(schema)
}

/// Allows only the listed properties where a schema is silent about others, or a model invents keys without end.
/// Schemas that are merged with others stay open, since each lists only some.
fn close_objects(schema: &mut Value) {
    let Value::Object(map) = schema else { return };
    if let Some(Value::Object(listed)) = map.get("properties") {
        if ["anyOf", "oneOf", "$ref"].iter().any(|key| map.contains_key(*key)) {
            return;
        }
        let mut required = map.get("required").and_then(Value::as_array).into_iter().flatten();
        let lists_all = required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key)));
        if lists_all && !map.contains_key("minProperties") {
            map.entry("additionalProperties").or_insert(false.into());
        }
    }
    for (key, value) in map {
        match (key.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(map)) => map.values_mut().for_each(close_objects),
            ("anyOf" | "oneOf" | "prefixItems", Value::Array(items)) => items.iter_mut().for_each(close_objects),
            ("items" | "additionalProperties", value) => close_objects(value),
            _ => {}
        }
    }
}

/// A constraint, and how far the output has come in it.
pub struct Progress {
    matcher: Matcher,
    pub(super) time_left: Duration,
}

impl Progress {
    /// Compiling can take a while, so call this off the engine's thread, and once for all of a request's completions.
    pub fn new(constraint: &Constraint, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let compile = || {
            let parser = factory(tokenizer)?.create_parser(constraint.grammar(tokenizer)?).map_err(one_line)?;
            let mut matcher = Matcher::new(Ok(parser));
            // A grammar that allows nothing or is too large fails here, and not in mid-reply.
            matcher.compute_mask_or_eos().map_err(one_line)?;
            Ok(Self { matcher, time_left: MOST_TIME })
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile);
            thread.map_err(Error::system)?.join().unwrap_or_else(|_| Err(Error::invalid("it cannot be compiled")))
        })
        .map_err(|error| error.during(constraint.field()))
    }

    /// A copy that goes its own way.
    pub(super) fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), ..*self }
    }

    fn timed<T, E: std::fmt::Display>(
        &mut self,
        work: impl FnOnce(&mut Matcher) -> std::result::Result<T, E>,
    ) -> Result<T> {
        let start = Instant::now();
        let result = work(&mut self.matcher).map_err(failed)?;
        let left = self.time_left.checked_sub(start.elapsed());
        self.time_left = left.context(|| "the grammar takes too long to follow: make it less ambiguous")?;
        Ok(result)
    }

    pub fn allows(&mut self, token: Token, tokenizer: &Tokenizer) -> Result<bool> {
        if self.matcher.is_stopped() {
            return Ok(tokenizer.is_end_of_generation(token));
        }
        // Only the mask knows special and empty tokens. They are rare.
        if is_special(token, tokenizer) || matches!(tokenizer.piece(token, true), [] | [0xFF, ..]) {
            return Ok(self.timed(Matcher::compute_mask_or_eos)?.is_allowed(token.0));
        }
        Ok(self.timed(|matcher| matcher.validate_tokens(&[token.0]))? == 1)
    }

    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let mask = self.timed(Matcher::compute_mask_or_eos)?;
        for (chunk, word) in logits.chunks_mut(32).zip(mask.as_slice()) {
            for (bit, logit) in chunk.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, token: Token) -> Result<()> {
        self.time_left = MOST_TIME.min(self.time_left + TIME_FOR_A_TOKEN);
        if self.matcher.is_stopped() { Ok(()) } else { self.timed(|matcher| matcher.consume_token(token.0)) }
    }
}

fn is_special(token: Token, tokenizer: &Tokenizer) -> bool {
    tokenizer.is_control(token) || tokenizer.is_end_of_generation(token)
}

fn one_line(error: impl std::fmt::Display) -> Error {
    match format!("{error:#}").lines().next().unwrap_or_default() {
        "NoExtensionBias" => Error::invalid("no token matches it"),
        line => Error::invalid(line),
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    one_line(error).during("the grammar cannot continue")
}

/// The token trie of a vocabulary. It is large, so it is built at the first constrained request and then shared.
fn factory(tokenizer: &Arc<Tokenizer>) -> Result<Arc<ParserFactory>> {
    static BUILT: Mutex<Vec<(Weak<Tokenizer>, Arc<ParserFactory>)>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.retain(|(owner, _)| owner.strong_count() > 0);
    if let Some((_, factory)) = built.iter().find(|(owner, _)| owner.as_ptr() == Arc::as_ptr(tokenizer)) {
        return Ok(factory.clone());
    }
    let word = |token| match tokenizer.piece(token, true) {
        piece if is_special(token, tokenizer) => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        piece => piece.to_vec(),
    };
    let size = tokenizer.vocab_size() as u32;
    let words: Vec<Vec<u8>> = (0..size).map(Token).map(word).collect();
    let endings: Vec<u32> = tokenizer.end_of_generation().iter().map(|token| token.0).collect();
    let eos = *endings.first().context(|| "the model has no end-of-generation token to finish with")?;
    let trie = TokTrie::from(&TokRxInfo::new(size, eos), &words).with_eos_tokens(&endings);
    let env: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&env).map_err(one_line)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // A recursive GBNF grammar is parsed by character, so a mask inside a string visits the whole trie.
    limits.step_max_items = 20_000_000;
    let factory = Arc::new(factory);
    built.push((Arc::downgrade(tokenizer), factory.clone()));
    Ok(factory)
}
