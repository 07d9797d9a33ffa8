//! From logits to a token, and from tokens to streamed text.

mod budget;
mod candidates;
mod constraint;
mod device;
mod feedback;
mod gbnf;
mod infill;
mod params;
mod progress;
mod repetition;
mod schema;
mod stream;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::{
    budget::Budget,
    constraint::{Compiled, Constraint},
    params::{Bias, Biased, Params, Stage, integer},
    progress::{Progress, Start, Triggers},
    stream::{LineLimits, TextStream},
    watch::Watch,
};
use self::{
    candidates::{Candidate, Candidates},
    feedback::Feedback,
    params::RANDOM_SEED,
    repetition::History,
};
use crate::{
    Token,
    error::{Error, Result, ensure},
    text::Tokenizer,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Sampled {
    pub token: Token,
    /// Present when `n_probs` is above 0.
    pub probs: Option<Probs>,
}

/// The model's log-probabilities, or with `post_sampling_probs` the probabilities that the token was drawn from.
#[derive(Debug, Clone, PartialEq)]
pub struct Probs {
    /// That of the sampled token, which need not be in `top`.
    pub chosen: f32,
    /// At most `n_probs`, the likeliest first.
    pub top: Vec<(Token, f32)>,
}

pub enum Draw {
    Taken(Sampled),
    /// The grammar has to look at it, which may take long: see [`Sampler::check`].
    Unchecked(Proposal),
}

pub struct Proposal {
    sampled: Sampled,
    /// Absent for a token that was forced.
    feedback: Option<Feedback>,
}

/// The sampling state of one sequence.
pub struct Sampler {
    params: Params,
    tokenizer: Arc<Tokenizer>,
    biases: Vec<(Token, f32)>,
    history: History,
    feedback: Feedback,
    progress: Option<Progress>,
    watch: Option<Watch>,
    budget: Option<Budget>,
    /// Whether the grammar has refused a token since it last opened, so that a shortlist will no longer do.
    needs_all_logits: bool,
    /// How many tokens were accepted. With the seed it fixes every random draw, however steps are batched or redone.
    position: u64,
    list: Vec<Candidate>,
    /// The logits as the model gave them, when they may be needed after the chain, and otherwise none.
    raw: Vec<f32>,
}

impl Sampler {
    pub fn new(
        params: &Params,
        tokenizer: &Arc<Tokenizer>,
        constraint: Option<&Progress>,
        prompt: &[Token],
    ) -> Result<Self> {
        let mut params = params.clone().normalized()?;
        if params.seed == RANDOM_SEED {
            params.seed = fastrand::u32(..);
        }
        if params.mirostat > 0 {
            params.samplers = vec![Stage::Temperature];
            params.dynatemp_range = 0.0;
        }
        let endings = if params.ignore_eos { tokenizer.end_of_generation() } else { &[] };
        let mut biases: Vec<_> =
            endings.iter().chain(tokenizer.suppressed()).map(|&t| (t, f32::NEG_INFINITY)).collect();
        for entry in &params.logit_bias {
            let tokens = match &entry.token {
                Biased::Id(id) => u32::try_from(*id).map(Token).into_iter().collect(),
                Biased::Text(text) => tokenizer.encode(text, false, false),
            };
            biases.extend(tokens.into_iter().map(|token| (token, entry.bias)));
        }
        let banned = |token: &Token| biases.contains(&(*token, f32::NEG_INFINITY));
        ensure!(
            constraint.is_none_or(Progress::is_idle) || !tokenizer.end_of_generation().iter().all(banned),
            "ignore_eos and logit_bias cannot ban the end of generation when a grammar is set"
        );
        Ok(Self {
            progress: constraint.map(Progress::fork),
            history: History::new(&params, tokenizer, prompt),
            feedback: Feedback::new(&params),
            tokenizer: tokenizer.clone(),
            params,
            biases,
            watch: None,
            budget: None,
            needs_all_logits: false,
            position: 0,
            list: Vec::new(),
            raw: Vec::new(),
        })
    }

    /// For a chat reply. A budget, and a grammar that starts at calls, work only with a watch.
    pub fn watched(self, watch: Option<Watch>, budget: Option<Budget>) -> Self {
        Self { watch, budget, ..self }
    }

    /// Whether the last token was part of separate reasoning, where no stop string counts.
    pub fn is_aside(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.parser().is_aside())
    }

    /// A grammar often refuses a reply's first choice, which it would be costly to compute again.
    fn wants_all_logits(&self) -> bool {
        self.needs_all_logits || self.position == 0 && self.progress.as_ref().is_some_and(Progress::is_active)
    }

    fn reports_raw(&self) -> bool {
        self.params.n_probs > 0 && !self.params.post_sampling_probs
    }

    /// How many of the largest logits decide the next token, and the `later` ones after it, unless all may matter.
    pub fn logits_needed(&self, later: usize) -> Option<usize> {
        let p = &self.params;
        if self.reports_raw() || self.wants_all_logits() || self.biases.iter().any(|&(_, bias)| bias > 0.0) {
            return None;
        }
        // Each token that is lowered may make room for one more. A filter that looks at every logit still keeps the
        // best, which is all that a greedy choice needs.
        let mut lowered = self.biases.len();
        let mut filtered = false;
        for stage in &p.samplers {
            match stage {
                Stage::Penalties => {
                    lowered += self.history.lowered(p, later).filter(|&count| count == 0 || !filtered)?
                }
                Stage::TopK if p.top_k > 0 && !filtered => return Some(p.top_k as usize + lowered),
                Stage::Temperature if p.temperature <= 0.0 && p.dynatemp_range <= 0.0 => return Some(1 + lowered),
                Stage::TopNSigma => filtered |= p.top_n_sigma > 0.0,
                Stage::TopP => filtered |= p.top_p < 1.0,
                Stage::MinP => filtered |= p.min_p > 0.0,
                Stage::Dry if p.dry_multiplier == 0.0 => {}
                Stage::TypP if p.typical_p >= 1.0 => {}
                Stage::Xtc if p.xtc_probability <= 0.0 => {}
                Stage::TopK | Stage::AdaptiveP => {}
                _ => return None,
            }
        }
        None
    }

    /// Picks the next token from all logits, and accepts it.
    #[cfg(any(test, fuzzing))]
    pub fn sample(&mut self, logits: &mut [f32]) -> Result<Sampled> {
        self.needs_all_logits = self.progress.is_some();
        match self.draw(logits)? {
            Draw::Taken(sampled) => Ok(sampled),
            Draw::Unchecked(proposal) => Ok(self.check(proposal)?.expect("it has all logits")),
        }
    }

    /// Picks the next token, and accepts it if no grammar has a say. `logits` is used as scratch space.
    pub fn draw(&mut self, logits: &mut [f32]) -> Result<Draw> {
        let size = logits.len().min(self.tokenizer.vocab_size());
        let logits = &mut logits[..size];
        let is_free = self.progress.as_ref().is_none_or(Progress::is_idle);
        self.raw.clear();
        if self.reports_raw() || self.needs_all_logits || !is_free {
            self.raw.extend_from_slice(logits);
        }
        let forced = self.budget.as_ref().zip(self.watch.as_ref()).and_then(|(budget, watch)| budget.next(watch));
        let proposal = match forced {
            Some(token) => {
                let probs = (self.params.n_probs > 0).then(|| Probs { chosen: 1.0, top: vec![(token, 1.0)] });
                Proposal { sampled: Sampled { token, probs }, feedback: None }
            }
            None => self.pick(logits, 0)?,
        };
        if is_free && self.opening(proposal.sampled.token).is_none() {
            return self.accept(proposal).map(Draw::Taken);
        }
        Ok(Draw::Unchecked(proposal))
    }

    /// Accepts the token if the grammar allows it, and otherwise draws again among those that it allows. Empty if that
    /// takes logits which the draw did not have: then they are all needed, for the same position again.
    pub fn check(&mut self, mut proposal: Proposal) -> Result<Option<Sampled>> {
        let mut refused = Vec::new();
        loop {
            let token = proposal.sampled.token;
            let opening = self.opening(token);
            let has_asked_for_all = self.wants_all_logits();
            let progress = self.progress.as_mut().expect("only a grammar checks");
            if progress.try_accept(token, opening.as_ref(), &self.tokenizer)? {
                return self.accept(proposal).map(Some);
            }
            ensure!(proposal.feedback.is_some(), "the grammar does not let the reasoning end at its budget");
            // What a shortlist leaves out is minus infinity.
            if !has_asked_for_all && (self.raw.is_empty() || self.raw.contains(&f32::NEG_INFINITY)) {
                self.needs_all_logits = true;
                return Ok(None);
            }
            let mut logits = self.raw.clone();
            if progress.is_active() {
                progress.mask(&mut logits)?;
            }
            refused.push(token);
            for token in &refused {
                logits[token.0 as usize] = f32::NEG_INFINITY;
            }
            // The infill sampler can propose an end that the grammar forbids.
            self.params.samplers.retain(|&stage| stage != Stage::Infill);
            proposal = self.pick(&mut logits, refused.len() as u64)?;
        }
    }

    /// The call that this token would open, if a grammar waits for one.
    fn opening(&self, token: Token) -> Option<watch::Opening> {
        let watch = self.watch.as_ref().filter(|_| self.progress.as_ref().is_some_and(Progress::is_idle))?;
        watch.clone().push(token, &self.tokenizer)
    }

    fn accept(&mut self, Proposal { mut sampled, feedback }: Proposal) -> Result<Sampled> {
        let token = sampled.token;
        if self.reports_raw() {
            sampled.probs = Some(self.log_probabilities(token));
        }
        if let Some(feedback) = feedback {
            self.feedback = feedback;
        }
        self.position += 1;
        self.history.push(token, &self.params, &self.tokenizer);
        if let Some(watch) = &mut self.watch {
            if let Some(budget) = &mut self.budget {
                budget.accept(watch);
            }
            watch.push(token, &self.tokenizer);
            if let Some(progress) = &mut self.progress {
                progress.release(watch)?;
            }
        }
        self.needs_all_logits &= self.progress.as_ref().is_some_and(Progress::is_active);
        Ok(sampled)
    }

    /// True with this chance. It is drawn for the next token, apart from the draws that pick it.
    pub fn toss(&self, chance: f64) -> bool {
        uniform(self.params.seed, [self.position, u64::MAX, 0]) < chance
    }

    fn pick(&mut self, logits: &mut [f32], attempt: u64) -> Result<Proposal> {
        let p = &self.params;
        let uniform = |purpose: u64| uniform(p.seed, [self.position, attempt, purpose]);
        for &(token, bias) in &self.biases {
            if let Some(logit) = logits.get_mut(token.0 as usize) {
                *logit += bias;
            }
        }
        let mut candidates = Candidates::new(logits, &mut self.list, p.min_keep);
        for (stage, purpose) in p.samplers.iter().zip(1..) {
            match stage {
                Stage::Penalties => self.history.penalise(p, &mut candidates),
                Stage::Dry => self.history.dry(p, &self.tokenizer, &mut candidates),
                Stage::TopNSigma if p.top_n_sigma > 0.0 => candidates.top_n_sigma(p.top_n_sigma),
                Stage::TopK if p.top_k > 0 => candidates.top_k(p.top_k as usize),
                Stage::TypP if p.typical_p < 1.0 => candidates.typical(p.typical_p),
                Stage::TopP if p.top_p < 1.0 => candidates.top_p(p.top_p),
                Stage::MinP if p.min_p > 0.0 => candidates.min_p(p.min_p),
                Stage::Xtc if p.xtc_threshold <= 0.5 && uniform(purpose) < p.xtc_probability.into() => {
                    candidates.exclude_top_choices(p.xtc_threshold);
                }
                Stage::Temperature => candidates.temperature(p.temperature, p.dynatemp_range, p.dynatemp_exponent),
                Stage::Infill => infill::infill(&mut candidates, &self.tokenizer),
                _ => {}
            }
        }
        let Some((chosen, feedback)) = self.feedback.draw(p, &mut candidates, uniform(0)) else {
            ensure!(
                self.raw.iter().chain(&*logits).any(|logit| logit.is_nan()),
                "no token is left to sample: logit_bias or the grammar rules them all out"
            );
            return Err(Error::system("the model's logits are not numbers: the file may be damaged"));
        };
        let probs = (p.n_probs > 0 && p.post_sampling_probs).then(|| Probs {
            chosen: chosen.p,
            top: candidates.best(p.n_probs).iter().filter(|c| c.p > 0.0).map(|c| (c.token, c.p)).collect(),
        });
        Ok(Proposal { sampled: Sampled { token: chosen.token, probs }, feedback: Some(feedback) })
    }

    fn log_probabilities(&mut self, chosen: Token) -> Probs {
        let mut candidates = Candidates::new(&mut self.raw, &mut self.list, 0);
        let (max, sum) = candidates.normaliser();
        candidates.top_k(self.params.n_probs);
        let log_probability = |logit: f32| logit - max - sum.ln() as f32;
        Probs {
            chosen: self.raw.get(chosen.0 as usize).map_or(f32::MIN, |&logit| log_probability(logit)),
            top: self.list.iter().map(|c| (c.token, log_probability(c.logit))).collect(),
        }
    }
}

/// A number in `[0, 1)` that depends on nothing else.
fn uniform(seed: u32, counter: [u64; 3]) -> f64 {
    (xxh3_64_with_seed(counter.map(u64::to_le_bytes).as_flattened(), seed.into()) >> 11) as f64 / (1u64 << 53) as f64
}
