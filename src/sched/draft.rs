//! Speculation. Drafted tokens are computed on a *trial*: a second hold on a sequence's cells, which replaces the
//! first only as far as the drafts prove right.
//!
//! Attention cells can be cut back. After a rejection the backend rewinds the trial's recurrent state. Where it cannot,
//! the sequence keeps its earlier state and computes the accepted tokens again in its next step.

use super::{Life, Scheduler, Sequence, SequenceId};
use crate::Token;
use crate::program::Step;

/// A sequence with more accepted tokens than this to compute again catches up before it speculates further.
pub(super) const MOST_REPLAYED: usize = 8;

impl Scheduler {
    /// A running sequence's tokens, if it is ready to check drafts after them.
    pub fn draftable(&self, id: SequenceId) -> Option<&[Token]> {
        let sequence = self.active.iter().find(|sequence| sequence.id == id)?;
        (sequence.drafts.is_empty() && (1..=MOST_REPLAYED).contains(&sequence.pending())).then_some(&sequence.tokens)
    }

    /// A sequence's tokens, computed or not. One that is not active has none.
    pub fn tokens(&self, id: SequenceId) -> &[Token] {
        self.active.iter().find(|sequence| sequence.id == id).map_or(&[], |sequence| &sequence.tokens)
    }

    /// The most drafted tokens in a step.
    pub fn draft_rows(&self) -> usize {
        self.config.draft_rows
    }

    /// Whether a sequence has tokens that it has not computed.
    pub fn is_behind(&self, id: SequenceId) -> bool {
        let is_behind = |sequence: &Sequence| sequence.pending() > 0 || !matches!(sequence.life, Life::Running(_));
        self.active.iter().any(|sequence| sequence.id == id && is_behind(sequence))
    }

    /// Whether any sequence is computing its prompt.
    pub fn is_prefilling(&self) -> bool {
        self.active.iter().any(|sequence| !sequence.is_replying && sequence.pending() > 0)
    }

    /// Forgets the drafts that no step has taken.
    pub fn withdraw_drafts(&mut self) {
        for sequence in &mut self.active {
            sequence.drafts.clear();
        }
    }

    /// The next step checks as many of these as it has room for.
    pub fn propose(&mut self, id: SequenceId, drafts: Vec<Token>) {
        let index = self.position(id);
        self.active[index].drafts = drafts;
    }

    /// Cuts a sequence's drafts to what fits beside `rows` of its own, and starts a trial if any are left.
    pub(super) fn fit_drafts(&mut self, index: usize, rows: usize, spare_rows: usize) -> usize {
        // Speculation must not cost any sequence its next page.
        let spare_pages = self.cache.available_pages().saturating_sub(self.promised_pages());
        let sequence = &mut self.active[index];
        let end = sequence.tokens.len();
        let mut count = if rows == sequence.pending() { sequence.drafts.len().min(spare_rows) } else { 0 };
        if let Some(&(checkpoint, _)) =
            self.cache.recurrent_group().and(sequence.checkpoints(end - 1, end + count).first())
        {
            count = checkpoint - end;
        }
        let Life::Running(hold) = &sequence.life else { return 0 };
        if self.cache.pages_to_reach(hold, end + count) > spare_pages {
            count = 0;
        }
        sequence.drafts.truncate(count);
        sequence.trial = (count > 0).then(|| self.cache.trial(hold));
        count
    }

    /// The first `accepted` of the drafts that the last step checked were right, and any recurrent state `is_rewound` to
    /// their end or not. Returns whether the sequence has computed them all for good.
    pub fn verify(&mut self, id: SequenceId, accepted: usize, is_rewound: bool) -> bool {
        let index = self.position(id);
        let sequence = &mut self.active[index];
        let drafts = std::mem::take(&mut sequence.drafts);
        let Some(mut trial) = sequence.trial.take() else { return true };
        sequence.tokens.extend(&drafts[..accepted]);
        if accepted < drafts.len() && !is_rewound && self.cache.recurrent_group().is_some() {
            self.cache.release(trial);
            return false;
        }
        let checkpoints = sequence.checkpoints(trial.cells(), sequence.tokens.len());
        self.cache.advance(&mut trial, sequence.namespace, &sequence.tokens, sequence.slot, &checkpoints);
        if let Life::Running(before) = std::mem::replace(&mut sequence.life, Life::Running(trial)) {
            self.cache.release(before);
        }
        true
    }

    /// The sequences of this, a draft model's scheduler, that `leader` has ended or cut.
    pub fn left_behind(&self, leader: &Self) -> Vec<SequenceId> {
        let led = |own: &Sequence| leader.active.iter().any(|other| other.id == own.id && other.shifts == own.shifts);
        self.active.iter().filter(|own| !led(own)).map(|own| own.id).collect()
    }

    /// Makes it hold the same sequences in the same slots as `leader`. Of each one's tokens it takes as many as `length`
    /// says, which is given their number.
    pub fn follow(&mut self, leader: &Self, length: impl Fn(SequenceId, usize) -> usize) {
        for id in self.left_behind(leader) {
            self.finish(id);
        }
        for other in leader.active.iter().filter(|other| matches!(other.life, Life::Running(_))) {
            let tokens = &other.tokens[..length(other.id, other.tokens.len()).min(other.tokens.len())];
            if let Some(own) = self.active.iter_mut().find(|own| own.id == other.id) {
                own.tokens.extend(tokens.get(own.tokens.len()..).unwrap_or_default());
                continue;
            }
            if tokens.is_empty() {
                continue;
            }
            self.occupy(other.slot, other.id);
            let sequence = Sequence::new(other.id, other.slot, tokens.to_vec(), other.stops.clone());
            self.active.push(Sequence {
                namespace: other.namespace,
                shifts: other.shifts,
                history: other.history,
                ..sequence
            });
        }
    }

    /// A step that continues each of these sequences by one token on trial, and those that it has room for. They have
    /// computed all their own tokens, and any earlier such step has run.
    pub fn speculate(&mut self, next: &[(SequenceId, Token)]) -> (Step, Vec<SequenceId>) {
        let mut step = Step::default();
        let mut included = Vec::new();
        for &(id, token) in next {
            let index = self.position(id);
            let Sequence { life: Life::Running(hold), trial, .. } = &mut self.active[index] else { continue };
            if self.cache.available_pages() < 2 {
                continue;
            }
            if let Some(trial) = trial {
                self.cache.settle(trial, trial.cells() + 1);
            }
            let trial = trial.get_or_insert_with(|| self.cache.trial(hold));
            let (tables, state) = self.cache.extend(trial, 1);
            step.push(&[token], trial.cells(), tables, state, 1);
            included.push(id);
        }
        (step, included)
    }

    /// Forgets all that [`Self::speculate`] computed.
    pub fn end_speculation(&mut self) {
        for trial in self.active.iter_mut().filter_map(|sequence| sequence.trial.take()) {
            self.cache.release(trial);
        }
    }
}
