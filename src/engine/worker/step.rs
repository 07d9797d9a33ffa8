//! One step of the target: computing it, sampling from it, and taking back the drafts that were wrong.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Worker, check_files};
use crate::Token;
use crate::backend::{Results, Ticket};
use crate::engine::draft::Computed;
use crate::engine::generation::{Next, Reading};
use crate::engine::readout::Share;
use crate::engine::request::Finish;
use crate::engine::runner::ModelRunner;
use crate::error::{Error, Result};
use crate::program::{HiddenRows, RowBlock, Span, Step, Want};
use crate::sched::{Outcome, RequestId, Scheduler, SequenceId};

/// How long a step waits for each sequence's grammar before the others go on without it. A sequence that is left behind
/// loses its drafts, so one that is alone is given longer.
const GRAMMAR_PATIENCE: Duration = Duration::from_millis(2);
const GRAMMAR_PATIENCE_ALONE: Duration = Duration::from_millis(50);

/// What has become of one sequence's rows in a step.
struct Verdict {
    id: SequenceId,
    span: usize,
    /// Those that it has now, with its accepted drafts.
    cells: usize,
    accepted: usize,
    rejected: usize,
    next: Result<Next>,
}

/// A step that the device has been given.
pub(super) struct Submitted {
    pub step: Step,
    pub ticket: Ticket,
    /// When the device could begin with it.
    pub start: Instant,
    pub shares: Vec<(RequestId, Share)>,
    /// Where the drafter's hidden rows begin among the step's.
    pub first_tap: usize,
}

/// The tokens that the device has drawn in a step, if any, and when the host had them.
pub(super) struct Drawn {
    pub tokens: Vec<Token>,
    pub at: Instant,
}

impl Worker {
    pub(super) fn submit(&mut self, mut step: Step) -> Result<Submitted> {
        step.set_adapters(self.target.sched.in_flight().map(|id| &self.requests[&id.request].adapters.scales[..]));
        let unread = usize::from(!step.chained.is_empty());
        let shares = self.ask_for_outputs(&mut step, unread);
        step.samplings = self.samplings(&step, unread).unwrap_or_default();
        let first_tap = step.hidden.len();
        let taps = self.drafter.taps();
        for span in &step.spans {
            step.hidden.extend(taps.iter().map(|&name| HiddenRows { name, rows: span.rows.clone() }));
        }
        let ModelRunner { sched, tiers, .. } = &mut self.target;
        if let Some(images) = &mut self.images {
            images.fill(&mut step, sched, &self.requests);
        }
        let start = Instant::now();
        let ticket = self.shared_cache.lend(&mut sched.cache, || tiers.backend.submit(&step))?;
        Ok(Submitted { step, ticket, start, shares, first_tap })
    }

    pub(super) fn finish_step(
        &mut self,
        Submitted { step, ticket, start, shares, first_tap }: Submitted,
    ) -> Result<Drawn> {
        self.counters.steps += 1;
        self.counters.sequences_in_steps += step.spans.len() as u64;
        let ModelRunner { sched, tiers, vocabulary } = &mut self.target;
        let result = self.shared_cache.lend(&mut sched.cache, || tiers.backend.wait(ticket));
        let mut drawn = Drawn { tokens: Vec::new(), at: Instant::now() };
        check_files(&self.files)?;
        let read = |results: &Results| {
            for (id, share) in shares {
                let readout = self.requests.get_mut(&id).and_then(|request| request.readout.as_mut());
                readout.expect("it has just asked").read(share, results, *vocabulary, self.tokenizer.vocab_size())?;
            }
            Ok(())
        };
        let Results { logits, hidden, summaries } = match result.and_then(|results| read(&results).map(|()| results)) {
            Ok(results) => results,
            Err(error) => return self.fail_step(error).map(|()| drawn),
        };
        drawn.tokens.extend(summaries[..step.samplings.len()].iter().map(|summary| Token(summary.best)));
        let mix = sched.mix();
        let mut time = start.elapsed();
        self.prefill.note(mix, time);
        let outcomes = sched.complete();
        for (id, admission) in sched.take_admissions() {
            self.requests.get_mut(&id.request).expect("a forked request is open").admit(id, admission);
        }
        let mut verdicts = Vec::new();
        let is_alone = self.requests.len() == 1;
        let patience = if is_alone { GRAMMAR_PATIENCE_ALONE } else { GRAMMAR_PATIENCE };
        for Outcome { id, span, cells, output, drafts } in outcomes {
            let request = self.requests.get_mut(&id.request).expect("a running request is open");
            request.advance(id.index, cells);
            let Some(output) = output else {
                verdicts.push(Verdict { id, span, cells, accepted: 0, rejected: 0, next: Ok(Next::Wait) });
                continue;
            };
            let mut logits = &mut logits[output * *vocabulary..][..(1 + drafts.len()) * *vocabulary];
            if request.has_forks() {
                logits.clone_into(&mut self.shared_logits);
                logits = &mut self.shared_logits;
            }
            let reading =
                Reading { tokenizer: &self.tokenizer, context: self.context, deadline: Instant::now() + patience };
            let (accepted, next) = request.read(id, logits, &drafts, &self.drafter.chances, reading);
            self.counters.drafts += u64::from(!drafts.is_empty());
            verdicts.push(Verdict {
                id,
                span,
                cells: cells + accepted,
                accepted,
                rejected: drafts.len() - accepted,
                next,
            });
        }

        let rewinding = Instant::now();
        let is_rewound = self.rewind(&step.spans, &verdicts)?;
        time += rewinding.elapsed();
        if mix.prefill == 0 {
            self.drafter.note_step(step.tokens.len(), time);
        }
        self.settle(&step.spans, verdicts, is_rewound, &hidden[first_tap..]);
        Ok(drawn)
    }

    /// Lets a sequence go on that has waited for its grammar.
    pub(super) fn resume(&mut self, id: SequenceId) {
        let Some(request) = self.requests.get_mut(&id.request) else { return };
        let reading = Reading { tokenizer: &self.tokenizer, context: self.context, deadline: Instant::now() };
        match request.resume(id.index, reading).map(|next| proceed(&mut self.target.sched, id, next)) {
            Ok(None) => {}
            Ok(Some(finish)) => self.finish(id, finish),
            Err(error) => self.abort(id.request, Some(error)),
        }
    }

    /// Takes the rejected drafts out of the recurrent states, and says whether the backend could.
    fn rewind(&mut self, spans: &[Span], verdicts: &[Verdict]) -> Result<bool> {
        let rejected = verdicts.iter().filter(|verdict| verdict.rejected > 0 && spans[verdict.span].state.is_some());
        let lengths: Vec<_> =
            rejected.map(|verdict| (verdict.span, verdict.cells - spans[verdict.span].start)).collect();
        Ok(!lengths.is_empty() && self.target.tiers.backend.rewind(&lengths)?)
    }

    /// Tells the scheduler and the drafter how each sequence of a step goes on. `taps` are the drafter's, span by span.
    fn settle(&mut self, spans: &[Span], verdicts: Vec<Verdict>, is_rewound: bool, taps: &[Arc<dyn RowBlock>]) {
        let sched = &mut self.target.sched;
        let mut finished = Vec::new();
        let mut failed = Vec::new();
        let mut computed = Vec::new();
        let each = taps.len() / spans.len();
        for Verdict { id, span, cells, accepted, next, .. } in verdicts {
            let request = self.requests.get_mut(&id.request).expect("a running request is open");
            let is_whole = sched.verify(id, accepted, is_rewound);
            if each > 0 && !matches!(next, Ok(Next::ShiftAndPush(..) | Next::Recompute)) {
                let taps = taps[span * each..][..each].to_vec();
                computed.push(Computed {
                    id,
                    cells: spans[span].start..cells,
                    taps,
                    sampled: request.last_token(id.index),
                });
            }
            match next.map(|next| proceed(sched, id, next)) {
                Ok(None) => {}
                Ok(Some(finish)) if is_whole => finished.push((id, finish)),
                Ok(Some(finish)) => request.finish_after_next_step(id.index, finish),
                Err(error) => failed.push((id.request, error)),
            }
        }
        self.drafter.absorb(sched, computed);
        // The first completion goes last, which makes its slot the most recently used.
        for (id, finish) in finished.into_iter().rev() {
            self.finish(id, finish);
        }
        for (id, error) in failed {
            self.abort(id, Some(error));
        }
    }

    /// Says what each request needs of its outputs, and adds those that are read of prompts. The samplers have `unread`
    /// tokens to take first.
    fn ask_for_outputs(&self, step: &mut Step, unread: usize) -> Vec<(RequestId, Share)> {
        // Logits beyond the tokenizer's last token are never sampled, yet may be the largest.
        let padding = self.target.vocabulary.saturating_sub(self.tokenizer.vocab_size());
        for (span, id) in step.spans.iter().zip(self.target.sched.in_flight()) {
            let outputs = step.outputs.iter().filter(|&&row| span.rows.contains(&(row as usize))).count();
            let needed = self.requests[&id.request].logits_needed(unread + outputs.saturating_sub(1));
            let want = needed.map_or(Want::Logits, |needed| Want::Shortlist(needed + padding));
            step.wants.extend(std::iter::repeat_n(want, outputs));
        }
        let ask = |(span, id): (usize, SequenceId)| {
            Some((id.request, self.requests[&id.request].readout.as_ref()?.ask(step, span)?))
        };
        self.target.sched.in_flight().enumerate().filter_map(ask).collect()
    }

    /// If the device still answers, only this step's requests are lost.
    pub(super) fn fail_step(&mut self, error: Error) -> Result<()> {
        check_files(&self.files)?;
        self.target.tiers.probe().map_err(|_| error.clone())?;
        tracing::error!("{error}");
        for id in self.target.sched.fail_step() {
            self.abort(id, Some(Error::system(&error)));
        }
        Ok(())
    }
}

/// Tells the scheduler how a sequence goes on, unless it ends.
fn proceed(sched: &mut Scheduler, id: SequenceId, next: Next) -> Option<Finish> {
    match next {
        Next::Push(token) => sched.push(id, token),
        Next::ShiftAndPush(removed, token) => {
            sched.shift(id, removed);
            sched.push(id, token);
        }
        // It resumes from the cache, and that always leaves the last token to compute.
        Next::Recompute => sched.shift(id, 0..0),
        Next::Wait => {}
        Next::Finish(finish) => return Some(finish),
    }
    None
}
