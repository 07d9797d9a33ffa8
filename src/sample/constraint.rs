//! Constrained output, through llguidance.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar};
use serde_json::Value;
use toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::{gbnf, schema};
use crate::{
    Token,
    error::{Context, Error, Result, ensure},
    text::{Tokenizer, chat::Grammar},
};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The compiler recurses along chains of rules, as long as the source allows. Only touched pages are committed.
const COMPILER_STACK: usize = 1 << 30;
const REMEMBERED_GRAMMARS: usize = 8;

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

    /// With `relaxes`, schemas lose the keywords that cannot be compiled.
    fn grammar(&self, tokenizer: &Tokenizer, relaxes: bool) -> Result<TopLevelGrammar> {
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
            Self::JsonSchema(schema) => TopLevelGrammar::from_json_schema(schema::for_document(schema, relaxes)?),
            Self::Reply(Grammar { lark, schemas }, answer) => {
                let mut whole = TopLevelGrammar::from_lark(lark.clone());
                let mut add = |name: String, mut part: TopLevelGrammar| {
                    part.grammars[0].name = Some(name);
                    whole.grammars.extend(part.grammars);
                };
                for (index, leaf) in schemas.iter().enumerate() {
                    add(format!("schema{index}"), TopLevelGrammar::from_json_schema(schema::for_leaf(leaf, relaxes)));
                }
                if let Some(answer) = answer {
                    add("answer".into(), answer.grammar(tokenizer, relaxes)?);
                }
                whole
            }
        })
    }
}

/// A grammar before its first token. Each use gets a copy.
#[derive(Clone)]
pub struct Compiled(Arc<Mutex<Matcher>>);

impl Compiled {
    /// It can take a while, so call this off the engine's thread, and once for all of a request's completions.
    pub fn new(constraint: &Constraint, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let attempt = |relaxes: bool| -> Result<Self> {
            let grammar = constraint.grammar(tokenizer, relaxes)?;
            let mut matcher =
                Matcher::new(Ok(vocabulary(tokenizer)?.factory.create_parser(grammar).map_err(one_line)?));
            // A grammar that allows nothing or is too large fails here, and not in mid-reply.
            matcher.compute_mask_or_eos().map_err(one_line)?;
            Ok(Self(Arc::new(Mutex::new(matcher))))
        };
        let has_schemas = matches!(constraint, Constraint::JsonSchema(_) | Constraint::Reply(..));
        let compile = || attempt(false).or_else(|error| if has_schemas { attempt(true) } else { Err(error) });
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile);
            thread.map_err(Error::system)?.join().unwrap_or_else(|_| Err(Error::invalid("it cannot be compiled")))
        })
        .map_err(|error| error.during(constraint.field()))
    }

    /// What `compile` gave for this key, if that was lately. An agent declares the same tools in every turn.
    pub fn remembered(key: u128, tokenizer: &Arc<Tokenizer>, compile: impl FnOnce() -> Result<Self>) -> Result<Self> {
        let vocabulary = vocabulary(tokenizer)?;
        let recent = || vocabulary.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let known = recent().iter().find(|(own, _)| *own == key).map(|(_, compiled)| compiled.clone());
        let compiled = known.map_or_else(compile, Ok)?;
        let mut recent = recent();
        recent.retain(|(own, _)| *own != key);
        recent.insert(0, (key, compiled.clone()));
        recent.truncate(REMEMBERED_GRAMMARS);
        Ok(compiled)
    }

    pub(super) fn matcher(&self) -> Matcher {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }
}

pub(super) fn is_special(token: Token, tokenizer: &Tokenizer) -> bool {
    tokenizer.is_control(token) || tokenizer.is_end_of_generation(token)
}

pub(super) fn one_line(error: impl std::fmt::Display) -> Error {
    match format!("{error:#}").lines().next().unwrap_or_default() {
        "NoExtensionBias" => Error::invalid("no token matches it"),
        line => Error::invalid(line),
    }
}

struct Vocabulary {
    /// It holds the token trie.
    factory: ParserFactory,
    /// The latest first.
    recent: Mutex<Vec<(u128, Compiled)>>,
}

/// The trie is large, so it is built at the first constrained request and then shared.
fn vocabulary(tokenizer: &Arc<Tokenizer>) -> Result<Arc<Vocabulary>> {
    static BUILT: Mutex<Vec<(Weak<Tokenizer>, Arc<Vocabulary>)>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.retain(|(owner, _)| owner.strong_count() > 0);
    if let Some((_, vocabulary)) = built.iter().find(|(owner, _)| owner.as_ptr() == Arc::as_ptr(tokenizer)) {
        return Ok(vocabulary.clone());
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
    let vocabulary = Arc::new(Vocabulary { factory, recent: Mutex::default() });
    built.push((Arc::downgrade(tokenizer), vocabulary.clone()));
    Ok(vocabulary)
}
