//! Follows a grammar through one completion: from its start, or from where a call or a trigger opens it.

use std::time::{Duration, Instant};

use llguidance::Matcher;
use regex_automata::meta::Regex;

use super::constraint::{Compiled, is_special, one_line};
use super::watch::{Opening, Watch};
use crate::Token;
use crate::error::{Context, Error, Result, ensure};
use crate::text::Tokenizer;

/// A slow grammar holds up only its own request, but it takes a processor. It earns this much time with each token,
const TIME_FOR_A_TOKEN: Duration = Duration::from_millis(100);
/// and may save up this much, which it also starts with.
const MOST_TIME: Duration = Duration::from_secs(5);

/// Where a grammar applies.
#[derive(Clone)]
pub enum Start {
    Immediate,
    /// To each run of tool calls. If only one call is allowed, the reply ends after it.
    OnCall {
        is_single: bool,
    },
    /// From the first trigger to the end.
    OnTrigger(Triggers),
}

/// llama-server's `grammar_triggers`.
#[derive(Debug, Clone, Default)]
pub struct Triggers {
    pub tokens: Vec<Token>,
    pub words: Vec<String>,
    /// The grammar starts with the first group that has matched something, or else with the match.
    pub patterns: Vec<Regex>,
}

impl Triggers {
    /// Where the grammar starts in a text that has grown from `seen` bytes.
    fn find(&self, text: &[u8], seen: usize) -> Option<usize> {
        let words = self.words.iter().filter_map(|word| {
            let from = seen.saturating_sub(word.len());
            Some(from + text[from..].windows(word.len()).position(|window| window == word.as_bytes())?)
        });
        let patterns = self.patterns.iter().filter_map(|pattern| {
            let mut captures = pattern.create_captures();
            pattern.captures(text, &mut captures);
            let group = captures.iter().skip(1).flatten().find(|span| !span.is_empty());
            group.map(|span| span.start).or(captures.get_match().map(|found| found.start()))
        });
        words.chain(patterns).min()
    }
}

/// A constraint, and how far the output has come in it.
pub struct Progress {
    compiled: Compiled,
    start: Start,
    /// While the grammar applies, from its first token on.
    matcher: Option<Matcher>,
    /// The output so far, while a trigger is awaited.
    text: Vec<u8>,
    pub(super) time_left: Duration,
    /// A test holds it to make the grammar as slow as it likes.
    #[cfg(test)]
    pub brake: std::sync::Arc<std::sync::Mutex<()>>,
}

impl Progress {
    /// For a grammar of the whole output.
    #[cfg(any(test, fuzzing))]
    pub fn whole(constraint: &super::Constraint, tokenizer: &std::sync::Arc<Tokenizer>) -> Result<Self> {
        Ok(Self::new(Compiled::new(constraint, tokenizer)?, Start::Immediate))
    }

    pub fn new(compiled: Compiled, start: Start) -> Self {
        Self {
            compiled,
            start,
            matcher: None,
            text: Vec::new(),
            time_left: MOST_TIME,
            #[cfg(test)]
            brake: Default::default(),
        }
    }

    /// The same constraint, for another completion.
    pub(super) fn fork(&self) -> Self {
        Self {
            #[cfg(test)]
            brake: self.brake.clone(),
            ..Self::new(self.compiled.clone(), self.start.clone())
        }
    }

    /// Whether the grammar applies to the next token.
    pub(super) fn is_active(&self) -> bool {
        self.matcher.is_some() || matches!(self.start, Start::Immediate)
    }

    /// Whether it has nothing to do until a call opens.
    pub(super) fn is_idle(&self) -> bool {
        self.matcher.is_none() && matches!(self.start, Start::OnCall { .. })
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        #[cfg(test)]
        drop(self.brake.lock());
        let start = Instant::now();
        let result = work(self)?;
        let left = self.time_left.checked_sub(start.elapsed());
        self.time_left = left.context(|| "the grammar takes too long to follow: make it less ambiguous")?;
        Ok(result)
    }

    fn matcher(&mut self) -> &mut Matcher {
        self.matcher.get_or_insert_with(|| self.compiled.matcher())
    }

    /// Takes the token if the grammar allows it. `opening` is the call that the token would open.
    pub(super) fn try_accept(
        &mut self,
        token: Token,
        opening: Option<&Opening>,
        tokenizer: &Tokenizer,
    ) -> Result<bool> {
        let is_taken = self.timed(|own| match opening {
            _ if own.is_active() => consume(own.matcher(), token, tokenizer),
            Some(opening) if own.is_idle() => Ok(own.open(opening, tokenizer)?.unwrap_or(true)),
            _ => own.await_trigger(token, tokenizer),
        })?;
        if is_taken {
            self.time_left = MOST_TIME.min(self.time_left + TIME_FOR_A_TOKEN);
        }
        Ok(is_taken)
    }

    fn await_trigger(&mut self, token: Token, tokenizer: &Tokenizer) -> Result<bool> {
        let Start::OnTrigger(triggers) = &self.start else { return Ok(true) };
        let seen = self.text.len();
        self.text.extend(tokenizer.piece(token, true));
        let found = if triggers.tokens.contains(&token) { Some(seen) } else { triggers.find(&self.text, seen) };
        let Some(start) = found else { return Ok(true) };
        let opening = Opening { text: self.text[start..].into(), earlier: seen.saturating_sub(start) };
        self.text.truncate(seen);
        let is_open = self.open(&opening, tokenizer)?;
        ensure!(
            is_open == Some(true) || is_open.is_some() && start < seen,
            "grammar: it does not start with its trigger"
        );
        Ok(is_open == Some(true))
    }

    /// Starts the grammar with this text, and tells whether it could. Empty if it could not with any last token.
    fn open(&mut self, opening: &Opening, tokenizer: &Tokenizer) -> Result<Option<bool>> {
        let mut is_last_at_fault = false;
        // A grammar may mean a control token, or its spelling.
        for with_controls in [true, false] {
            let mut matcher = self.compiled.matcher();
            let taken = feed(&mut matcher, &opening.text, with_controls, tokenizer)?;
            if taken == opening.text.len() {
                self.matcher = Some(matcher);
                return Ok(Some(true));
            }
            is_last_at_fault |= taken >= opening.earlier;
        }
        Ok(is_last_at_fault.then_some(false))
    }

    /// Sets the text free again once a run of calls is over.
    pub(super) fn release(&mut self, watch: &Watch) -> Result<()> {
        if let (Start::OnCall { is_single }, Some(matcher)) = (&self.start, &mut self.matcher)
            && !watch.parser().is_in_calls()
            && !(*is_single && watch.parser().has_called())
            && (matcher.is_stopped() || matcher.is_accepting().map_err(failed)?)
        {
            self.matcher = None;
        }
        Ok(())
    }

    pub(super) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let mask = self.timed(|own| own.matcher().compute_mask_or_eos().map_err(failed))?;
        for (chunk, word) in logits.chunks_mut(32).zip(mask.as_slice()) {
            for (bit, logit) in chunk.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }
}

/// Takes the token if it is allowed. Checking one is far cheaper than masking them all.
fn consume(matcher: &mut Matcher, token: Token, tokenizer: &Tokenizer) -> Result<bool> {
    if matcher.is_stopped() {
        return Ok(tokenizer.is_end_of_generation(token));
    }
    // Only the mask knows special and empty tokens. They are rare.
    let is_allowed = if is_special(token, tokenizer) || matches!(tokenizer.piece(token, true), [] | [0xFF, ..]) {
        matcher.compute_mask_or_eos().map_err(failed)?.is_allowed(token.0)
    } else {
        matcher.validate_tokens(&[token.0]).map_err(failed)? == 1
    };
    if is_allowed {
        matcher.consume_token(token.0).map_err(failed)?;
    }
    Ok(is_allowed)
}

/// Gives a matcher text in the shortest tokens that there are, and returns how many bytes it has taken.
fn feed(matcher: &mut Matcher, text: &[u8], with_controls: bool, tokenizer: &Tokenizer) -> Result<usize> {
    let environment = matcher.tok_env().map_err(failed)?;
    let spelling = |token: &Token| tokenizer.piece(*token, true);
    let is_in_text = |token: &Token| {
        !spelling(token).is_empty() && text.windows(spelling(token).len()).any(|window| window == spelling(token))
    };
    let controls = tokenizer.specials().iter().copied().filter(|&token| with_controls && tokenizer.is_control(token));
    let controls: Vec<Token> = controls.filter(is_in_text).collect();
    let mut taken = 0;
    while taken < text.len() {
        let rest = &text[taken..];
        let control = controls.iter().copied().filter(|token| rest.starts_with(spelling(token)));
        let plain = || (1..=rest.len()).find_map(|length| environment.tok_trie().token_id(&rest[..length])).map(Token);
        match control.max_by_key(|token| spelling(token).len()).or_else(plain) {
            Some(token) if consume(matcher, token, tokenizer)? => taken += spelling(&token).len(),
            _ => break,
        }
    }
    Ok(taken)
}

fn failed(error: impl std::fmt::Display) -> Error {
    one_line(error).during("the grammar cannot continue")
}
