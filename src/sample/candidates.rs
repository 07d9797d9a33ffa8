//! The tokens still in the running, and the filters that need no history.

use std::cmp::Ordering;

use crate::Token;

/// Logits compared in one go. Wide enough for the compiler to vectorise, narrow enough to skip most chunks.
const CHUNK: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub token: Token,
    pub logit: f32,
    /// Valid only after [`Candidates::softmax`].
    pub p: f32,
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Starts as the bare logits, and becomes a list at the first filter, so that the usual chain never copies the
/// vocabulary. Logits of NaN or minus infinity never enter the list.
pub struct Candidates<'a> {
    logits: &'a mut [f32],
    list: &'a mut Vec<Candidate>,
    listed: bool,
    min_keep: usize,
}

impl<'a> Candidates<'a> {
    pub fn new(logits: &'a mut [f32], list: &'a mut Vec<Candidate>, min_keep: usize) -> Self {
        list.clear();
        Self { logits, list, listed: false, min_keep: min_keep.max(1) }
    }

    pub fn list(&mut self) -> &mut Vec<Candidate> {
        self.gather(f32::NEG_INFINITY, usize::MAX);
        self.list
    }

    /// Lists the logits above `floor`, raising it whenever more than `enough` are known to beat it.
    fn gather(&mut self, mut floor: f32, enough: usize) {
        if std::mem::replace(&mut self.listed, true) {
            return;
        }
        for (chunk, first) in self.logits.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
            if !chunk.iter().fold(false, |any, &logit| any | (logit > floor)) {
                continue;
            }
            let above = chunk.iter().zip(first..).filter(|&(&logit, _)| logit > floor);
            self.list.extend(above.map(|(logit, id)| Candidate {
                token: Token(id),
                logit: logit.min(f32::MAX),
                p: 0.0,
            }));
            if self.list.len() / 2 > enough {
                floor = self.list.select_nth_unstable_by(enough - 1, best_first).1.logit;
                self.list.truncate(enough);
            }
        }
    }

    /// Rewrites the logits of a few tokens. `lookup` finds in `few` what is known about a token.
    pub fn adjust<T>(
        &mut self,
        few: impl Iterator<Item = (Token, T)>,
        lookup: impl Fn(Token) -> Option<T>,
        change: impl Fn(f32, T) -> f32,
    ) {
        let apply = |logit: &mut f32, known| {
            if logit.is_finite() {
                *logit = change(*logit, known).clamp(f32::MIN, f32::MAX);
            }
        };
        if self.listed {
            for c in self.list.iter_mut() {
                if let Some(known) = lookup(c.token) {
                    apply(&mut c.logit, known);
                }
            }
        } else {
            for (token, known) in few {
                if let Some(logit) = self.logits.get_mut(token.0 as usize) {
                    apply(logit, known);
                }
            }
        }
    }

    /// The logits that remain, which before any filter include the banned ones.
    fn values(&self) -> impl Iterator<Item = f32> {
        let dense = if self.listed { &[] } else { &*self.logits };
        dense.iter().copied().chain(self.list.iter().map(|candidate| candidate.logit))
    }

    fn max(&self) -> f32 {
        self.values().fold(f32::NEG_INFINITY, f32::max).min(f32::MAX)
    }

    /// The best logit, and the sum of `exp(logit - best)`.
    pub fn normaliser(&self) -> (f32, f64) {
        let max = self.max();
        let weight = |logit: f32| f64::from((logit.min(max) - max).exp());
        (max, self.values().filter(|&logit| logit > f32::NEG_INFINITY).map(weight).sum())
    }

    pub fn softmax(&mut self) -> &mut Vec<Candidate> {
        let max = self.max();
        let list = self.list();
        for candidate in list.iter_mut() {
            candidate.p = (candidate.logit - max).exp();
        }
        let scale = list.iter().map(|candidate| f64::from(candidate.p)).sum::<f64>().recip() as f32;
        for candidate in list.iter_mut() {
            candidate.p *= scale;
        }
        list
    }

    /// Moves the best `count` to the front, in order, and returns them.
    pub fn best(&mut self, count: usize) -> &[Candidate] {
        let list = self.list();
        let count = count.min(list.len());
        if count < list.len() {
            list.select_nth_unstable_by(count, best_first);
        }
        list[..count].sort_unstable_by(best_first);
        &list[..count]
    }

    /// `k` is at least 1.
    pub fn top_k(&mut self, k: usize) {
        self.gather(f32::NEG_INFINITY, k);
        self.best(k);
        self.list.truncate(k);
    }

    /// Keeps the fewest tokens whose probabilities reach `mass`.
    pub fn top_p(&mut self, mass: f32) {
        let (max, total) = self.normaliser();
        let was_listed = self.listed;
        let mut head = 256;
        // The head is usually short, so the tail is listed and sorted only when needed.
        loop {
            self.gather(f32::NEG_INFINITY, head);
            let best = self.best(head);
            let mut sum = 0.0;
            let reached = best.iter().position(|candidate| {
                sum += f64::from((candidate.logit - max).exp());
                sum >= f64::from(mass) * total
            });
            let keep = reached.or((best.len() < head).then_some(best.len()));
            if !was_listed {
                self.list.clear();
                self.listed = false;
            }
            match keep {
                Some(last) => return self.top_k((last + 1).max(self.min_keep)),
                None => head *= 16,
            }
        }
    }

    /// Keeps the tokens that are at least `ratio` times as likely as the best.
    pub fn min_p(&mut self, ratio: f32) {
        let floor = self.max() + ratio.ln();
        if self.values().filter(|&logit| logit >= floor).take(self.min_keep).count() < self.min_keep {
            return self.top_k(self.min_keep);
        }
        self.keep_from(floor);
    }

    /// Keeps the logits within `n` standard deviations of the best.
    pub fn top_n_sigma(&mut self, n: f32) {
        let finite = self.values().filter(|logit| logit.is_finite()).map(f64::from);
        let (count, sum, squares) =
            finite.fold((0.0, 0.0, 0.0), |(n, sum, squares), x| (n + 1.0, sum + x, squares + x * x));
        let deviation = (squares / count - (sum / count).powi(2)).max(0.0).sqrt();
        self.keep_from(self.max() - n * deviation as f32);
    }

    fn keep_from(&mut self, floor: f32) {
        self.gather(floor.next_down(), usize::MAX);
        self.list.retain(|candidate| candidate.logit >= floor);
    }

    /// Keeps `mass` of the tokens whose surprise is nearest the entropy (Meister et al., 2022).
    pub fn typical(&mut self, mass: f32) {
        let entropy = self.entropy();
        // The bits of a non-negative float sort as the float does.
        self.list.sort_by_cached_key(|candidate| ((candidate.p.ln() + entropy).abs().to_bits(), candidate.token));
        let mut sum = 0.0;
        let within = self.list.iter().take_while(|candidate| {
            sum += candidate.p;
            sum <= mass
        });
        let keep = (within.count() + 1).max(self.min_keep);
        self.list.truncate(keep);
    }

    /// Of the tokens with probability `threshold` or more, keeps only the least likely.
    pub fn exclude_top_choices(&mut self, threshold: f32) {
        let likely = self.softmax().iter().filter(|candidate| candidate.p >= threshold).count();
        if likely > 1 && self.list.len() - (likely - 1) >= self.min_keep {
            self.best(likely);
            self.list.drain(..likely - 1);
        }
    }

    /// With a `range`, the temperature rises with the entropy from `base - range` to `base + range`.
    pub fn temperature(&mut self, base: f32, range: f32, exponent: f32) {
        let mut temperature = base;
        if range > 0.0 && self.list().len() > 1 {
            let low = (base - range).max(0.0);
            let high = base + range;
            temperature = low + (high - low) * (self.entropy() / (self.list.len() as f32).ln()).powf(exponent);
        }
        if temperature <= 0.0 || temperature.is_nan() {
            return self.top_k(1);
        }
        // Scaling about the maximum keeps a tiny temperature from overflowing.
        let max = self.max();
        for c in self.list().iter_mut() {
            c.logit = (max + (c.logit - max) / temperature).max(f32::MIN);
        }
    }

    fn entropy(&mut self) -> f32 {
        self.softmax().iter().filter(|c| c.p > 0.0).map(|c| -f64::from(c.p * c.p.ln())).sum::<f64>() as f32
    }

    /// The candidate at which the cumulative probability passes `uniform`, which is in [0, 1).
    pub fn draw(&mut self, uniform: f64) -> Option<Candidate> {
        let mut sum = 0.0;
        let mut chosen = None;
        for candidate in self.softmax().iter().filter(|candidate| candidate.p > 0.0) {
            chosen = Some(*candidate);
            sum += f64::from(candidate.p);
            if sum > uniform {
                break;
            }
        }
        chosen
    }
}
