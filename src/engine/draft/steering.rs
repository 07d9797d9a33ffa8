//! How long each draft is: as long as gives the most tokens a second, by measured times and recent acceptance.

use std::collections::HashMap;

use super::costs::StepCosts;
use super::odds::{Guess, Odds, Share};
use super::options::DraftOptions;
use crate::Token;
use crate::sched::SequenceId;

/// A sequence starts by trusting its draft model this much.
const FIRST_ACCEPTANCE: Share = Share::new(0.75, 4.0, 0.96);
/// The first drafts of a model have this length whatever they cost, since that is how the cost becomes known.
const FIRST_LENGTH: usize = 3;
const FIRST_ROUNDS: u32 = 3;
/// The share of a sequence's time that may go into trying a draft model that has not paid.
const RETRY_SHARE: f64 = 0.01;
/// The steps that a sequence may lose to a draft model at first, and the most of what it has gained that it may lose again.
const FIRST_CREDIT: f64 = 1.5;
const MOST_CREDIT: f64 = 8.0;
/// A draft must promise this much more than none, so that errors of measurement cost little.
const MARGIN: f64 = 1.03;
/// Where times are not asked, a token is guessed if it has this chance to be reached and right.
const LEAST_SURVIVAL: f64 = 0.05;

/// What is known of one sequence.
struct Track {
    acceptance: Share,
    /// The steps that the model has saved it, less those that it has cost. In debt, the model does not draft for it.
    credit: f64,
    /// The tokens that it had when these were guessed.
    length: usize,
    from_context: Vec<Guess>,
    from_model: Vec<Guess>,
    /// Rounds since the model last guessed for it.
    idle_rounds: usize,
    idle_tokens: usize,
}

/// What a draft model or head takes.
#[derive(Clone, Copy, Default)]
pub struct ModelCosts {
    /// Whether one step gives a whole draft.
    pub is_block: bool,
    /// Whether it has to compute every token that it has not drafted for before it drafts again.
    pub falls_behind: bool,
}

pub struct Steering {
    pub target: StepCosts,
    model: ModelCosts,
    model_step_seconds: f64,
    model_rounds: u32,
    by_repeat: Odds,
    by_confidence: Odds,
    tracks: HashMap<SequenceId, Track>,
    /// Whether times count. They do not if the user has named a length.
    is_timed: bool,
    /// Whether a model's drafts are always as long as they may be.
    is_fixed: bool,
    least: usize,
    least_probability: f32,
    /// The sequences that decode in this round. Each is planned for as if all drafted alike.
    sequences: usize,
}

/// A length for a draft, with the tokens a second that it promises.
#[derive(Clone, Copy)]
pub struct Choice {
    pub length: usize,
    pub rate: f64,
}

/// A model's draft as it grows.
pub struct Growing {
    pub id: SequenceId,
    pub guesses: Vec<Guess>,
    /// For each place, the least chance of being reached at which it is worth a guess.
    thresholds: Vec<f64>,
    survival: f64,
    least_probability: f32,
    odds: Odds,
}

impl Growing {
    pub fn most(&self) -> usize {
        self.thresholds.len()
    }

    /// Takes a guess to which the model gave this probability, and says whether to go on.
    pub fn take(&mut self, token: Token, probability: f32) -> bool {
        if probability < self.least_probability {
            return false;
        }
        self.guesses.push(Guess { token, evidence: probability });
        self.survival *= self.odds.chance(probability);
        self.thresholds.get(self.guesses.len()).is_some_and(|&least| self.survival >= least)
    }
}

impl Steering {
    pub fn new(options: &DraftOptions, model: ModelCosts) -> Self {
        Self {
            target: StepCosts::default(),
            model,
            model_step_seconds: 0.0,
            model_rounds: 0,
            by_repeat: Odds::by_repeat(),
            by_confidence: Odds::by_confidence(),
            tracks: HashMap::new(),
            is_timed: options.most.is_none(),
            is_fixed: options.most.is_some() && options.synthetic.is_some(),
            least: options.least,
            least_probability: options.least_probability,
            sequences: 1,
        }
    }

    /// Begins a round for these sequences, and says whether they may draft: first a step without drafts is timed.
    pub fn begin(&mut self, decoding: &[SequenceId]) -> bool {
        self.tracks.retain(|id, _| decoding.contains(id));
        self.sequences = decoding.len();
        !self.is_timed || self.least > 0 || self.target.knows(self.sequences)
    }

    /// Learns from what a sequence has gone on with since its last guesses.
    pub fn review(&mut self, id: SequenceId, tokens: &[Token]) {
        let track = self.tracks.entry(id).or_insert(Track {
            acceptance: FIRST_ACCEPTANCE,
            credit: FIRST_CREDIT,
            length: tokens.len(),
            from_context: Vec::new(),
            from_model: Vec::new(),
            idle_rounds: 0,
            idle_tokens: 0,
        });
        let actual = tokens.get(track.length..).unwrap_or_default();
        let was_by_model = !track.from_model.is_empty();
        self.by_repeat.learn(&std::mem::take(&mut track.from_context), actual, |_| {});
        self.by_confidence
            .learn(&std::mem::take(&mut track.from_model), actual, |is_hit| track.acceptance.note(is_hit));
        let saved = if was_by_model { actual.len().saturating_sub(1) } else { 0 };
        track.credit = (track.credit + saved as f64 + RETRY_SHARE).min(MOST_CREDIT);
        track.length = tokens.len();
        track.idle_rounds += 1;
        track.idle_tokens += actual.len();
    }

    fn step_seconds(&self, drafted: usize) -> f64 {
        self.target.seconds(self.sequences * (1 + drafted))
    }

    /// The best length for guesses with these chances, which take `guessing(length)` seconds to make.
    fn choose(&self, survivals: impl Iterator<Item = f64>, guessing: impl Fn(usize) -> f64) -> Choice {
        let mut best = Choice { length: 0, rate: if self.is_timed { MARGIN / self.step_seconds(0) } else { 1.0 } };
        let mut tokens = 1.0;
        for (length, survival) in (1..).zip(survivals) {
            tokens += survival;
            let rate = if self.is_timed { tokens / (self.step_seconds(length) + guessing(length)) } else { tokens };
            let pays = rate > best.rate && (self.is_timed || survival >= LEAST_SURVIVAL);
            if pays || length <= self.least {
                best = Choice { length, rate };
            }
        }
        best
    }

    /// How many of these guesses from the context to check. All are remembered, to learn from.
    pub fn choose_from_context(&mut self, id: SequenceId, guesses: &[Guess]) -> Choice {
        self.track(id).from_context = guesses.to_vec();
        self.choose(self.by_repeat.survivals(guesses), |_| 0.0)
    }

    fn track(&mut self, id: SequenceId) -> &mut Track {
        self.tracks.get_mut(&id).expect("the sequence has been reviewed")
    }

    fn is_warming_up(&self) -> bool {
        self.is_timed && self.model_rounds < FIRST_ROUNDS
    }

    /// Has the model guess up to `most` tokens, if that promises more than the `rival` draft does.
    pub fn plan_model(&mut self, id: SequenceId, most: usize, rival: Choice) -> Option<Growing> {
        self.forgive(id);
        let acceptance = self.tracks[&id].acceptance.get();
        let step = self.model_step_seconds;
        let survivals = (1..=most as i32).map(|length| acceptance.powi(length));
        let choice = self.choose(survivals, |length| if self.model.is_block { step } else { step * length as f64 });
        let floor = match () {
            _ if self.is_fixed => most,
            _ if self.is_warming_up() => FIRST_LENGTH.max(self.least),
            _ => self.least,
        };
        let is_solvent = !self.is_timed || self.tracks[&id].credit > 0.0;
        let is_worth_it = is_solvent && choice.length > 0 && (rival.length == 0 || choice.rate > rival.rate);
        if most == 0 || most < self.least || !(is_worth_it || self.is_fixed || (floor > 0 && rival.length == 0)) {
            return None;
        }
        let threshold = |place: usize| match () {
            _ if place < floor || self.model.is_block => 0.0,
            _ if !self.is_timed => LEAST_SURVIVAL / acceptance,
            _ => choice.rate * (step + self.step_seconds(place + 1) - self.step_seconds(place)) / acceptance,
        };
        // A block's length is settled before any of it is known.
        let most = if self.model.is_block && self.is_timed { most.min(floor.max(choice.length + 2)) } else { most };
        Some(Growing {
            id,
            guesses: Vec::new(),
            thresholds: (0..most).map(threshold).collect(),
            survival: 1.0,
            least_probability: self.least_probability,
            odds: self.by_confidence.clone(),
        })
    }

    /// Lets a model that has stopped drafting start afresh, once trying would take only a small share of the time since.
    fn forgive(&mut self, id: SequenceId) {
        let plain = self.step_seconds(0);
        let row_share = (self.target.seconds(33) / self.target.seconds(1) - 1.0) / 32.0;
        let Track { idle_rounds, idle_tokens, acceptance, .. } = self.tracks[&id];
        let behind = if self.model.falls_behind { idle_tokens as f64 * row_share } else { 0.0 };
        let retrying = self.model_step_seconds * (f64::from(FIRST_ROUNDS) + behind);
        let is_due = idle_rounds > 1 && idle_rounds as f64 * plain * RETRY_SHARE >= retrying;
        if is_due && acceptance.get() < FIRST_ACCEPTANCE.get() {
            self.track(id).acceptance = FIRST_ACCEPTANCE;
        }
    }

    /// The tokens of a grown draft that are worth checking.
    pub fn trim(&mut self, Growing { id, guesses, .. }: Growing) -> Vec<Token> {
        let steps = if self.model.is_block { 1 } else { guesses.len() };
        let spent = self.model_step_seconds * steps as f64;
        let mut length = guesses.len();
        if self.is_timed && !self.is_warming_up() {
            // The time for guessing is spent whatever is checked.
            let tokens = |length: usize| 1.0 + self.by_confidence.survivals(&guesses[..length]).sum::<f64>();
            let rate = |length: &usize| tokens(*length) / (self.step_seconds(*length) + spent);
            length = (self.least.min(length)..=length).max_by(|a, b| rate(a).total_cmp(&rate(b))).unwrap_or(0);
        }
        let tokens = guesses[..length].iter().map(|guess| guess.token).collect();
        let cost =
            if self.is_warming_up() { 0.0 } else { (spent + self.step_seconds(length)) / self.step_seconds(0) - 1.0 };
        let track = self.track(id);
        track.credit -= cost;
        track.from_model = guesses;
        track.idle_rounds = 0;
        track.idle_tokens = 0;
        tokens
    }

    /// A round of the model has taken so long for each of its steps.
    pub fn note_model(&mut self, step_seconds: f64) {
        let known = self.model_step_seconds;
        self.model_step_seconds = match self.model_rounds {
            0 => step_seconds,
            1..FIRST_ROUNDS => step_seconds.min(known),
            _ => 0.8 * known + 0.2 * step_seconds.min(1.5 * known),
        };
        self.model_rounds = self.model_rounds.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sched::RequestId;

    /// The rate with a draft model over that without, for 400 tokens, on a simulated clock. A step of one row takes 1.
    fn gain(acceptance: f64, model_step: f64, row: f64, seed: u64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let id = SequenceId { request: RequestId(0), index: 0 };
        let mut steering = Steering::new(&DraftOptions::default(), ModelCosts { is_block: false, falls_behind: true });
        let mut tokens = Vec::new();
        let mut time = 0.0;
        while tokens.len() < 400 {
            let mut draft = Vec::new();
            if steering.begin(&[id]) {
                steering.review(id, &tokens);
                let rival = steering.choose_from_context(id, &[]);
                if let Some(mut growing) = steering.plan_model(id, 8, rival) {
                    while growing.take(Token(u32::from(rng.f64() >= acceptance)), 0.6) {}
                    time += model_step * growing.guesses.len() as f64;
                    draft = steering.trim(growing);
                    steering.note_model(model_step);
                }
            }
            let step = (1.0 + row * draft.len() as f64) * (0.9 + 0.2 * rng.f64());
            steering.target.note(1 + draft.len(), step);
            time += step;
            tokens.extend(draft.into_iter().take_while(|&token| token == Token(0)).chain([Token(0)]));
        }
        tokens.len() as f64 / time
    }

    #[test]
    fn drafts_gain_nearly_what_the_best_fixed_length_would_and_never_lose_much() {
        for acceptance in [0.0_f64, 0.3, 0.5, 0.7, 0.9] {
            for (model_step, row) in [(0.05, 0.02), (0.15, 0.1), (0.4, 0.1), (0.4, 0.5), (1.0, 0.3)] {
                let fixed = |length: i32| {
                    (0..=length).map(|count| acceptance.powi(count)).sum::<f64>()
                        / (1.0 + f64::from(length) * (model_step + row))
                };
                let best = (0..=8).map(fixed).fold(0.0, f64::max);
                let found = (0..8).map(|seed| gain(acceptance, model_step, row, seed)).sum::<f64>() / 8.0;
                assert!(found >= (0.9 * best).max(0.97), "{acceptance}, {model_step}, {row}: {found} of {best}");
            }
        }
    }
}
