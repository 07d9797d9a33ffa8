//! How likely a guessed token is to be right, learnt from what sequences then went on with.

use crate::Token;

/// A share of successes in which recent trials count most, and which starts as if from a few.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    hits: f64,
    trials: f64,
    /// What is left of a trial's weight after the next.
    memory: f64,
}

impl Share {
    pub const fn new(share: f64, trials: f64, memory: f64) -> Self {
        Self { hits: share * trials, trials, memory }
    }

    pub fn get(self) -> f64 {
        self.hits / self.trials
    }

    pub fn note(&mut self, is_hit: bool) {
        self.hits = self.hits * self.memory + f64::from(is_hit);
        self.trials = self.trials * self.memory + 1.0;
    }
}

/// The chance that a guess is right if those before it were, by some evidence for it.
#[derive(Clone)]
pub struct Odds {
    /// Each with the least evidence that it is for, in rising order.
    classes: Vec<(f32, Share)>,
}

impl Odds {
    fn new(first: &[(f32, f64)]) -> Self {
        Self { classes: first.iter().map(|&(least, chance)| (least, Share::new(chance, 4.0, 0.985))).collect() }
    }

    /// The evidence is the probability that the guess had in the model that made it.
    pub fn by_confidence() -> Self {
        Self::new(&[(0.0, 0.2), (0.2, 0.35), (0.35, 0.5), (0.5, 0.6), (0.65, 0.75), (0.8, 0.85), (0.95, 0.95)])
    }

    /// The evidence is how many tokens before the guess repeat earlier ones.
    pub fn by_repeat() -> Self {
        Self::new(&[(0.0, 0.3), (4.0, 0.4), (5.0, 0.5), (7.0, 0.65), (10.0, 0.75), (16.0, 0.85), (32.0, 0.95)])
    }

    fn class(&self, evidence: f32) -> usize {
        self.classes.partition_point(|&(least, _)| least <= evidence).saturating_sub(1)
    }

    pub fn chance(&self, evidence: f32) -> f64 {
        self.classes[self.class(evidence)].1.get()
    }

    /// For each of some guesses, the chance that it and all before it are right.
    pub fn survivals<'a>(&'a self, guesses: &'a [Guess]) -> impl Iterator<Item = f64> + 'a {
        guesses.iter().scan(1.0, |survival, guess| {
            *survival *= self.chance(guess.evidence);
            Some(*survival)
        })
    }

    /// Learns from guesses up to the first wrong one, whether they were checked or not, and tells of each.
    pub fn learn(&mut self, guesses: &[Guess], actual: &[Token], mut tell: impl FnMut(bool)) {
        for (guess, &token) in guesses.iter().zip(actual) {
            let class = self.class(guess.evidence);
            self.classes[class].1.note(guess.token == token);
            tell(guess.token == token);
            if guess.token != token {
                return;
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Guess {
    pub token: Token,
    pub evidence: f32,
}

#[test]
fn nothing_is_learnt_from_guesses_after_a_wrong_one() {
    let guesses = [(1, 40.0), (2, 4.0), (3, 8.0)].map(|(token, evidence)| Guess { token: Token(token), evidence });
    let mut odds = Odds::by_repeat();
    for _ in 0..100 {
        odds.learn(&guesses, &[1, 9, 3].map(Token), |_| {});
    }
    assert!(odds.chance(40.0) > 0.99 && odds.chance(4.0) < 0.01);
    assert_eq!(odds.chance(8.0), Odds::by_repeat().chance(8.0));
}
