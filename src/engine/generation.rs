//! A request while it runs: its samplers, its text, its clock, and when it ends.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::adapters::AdapterScales;
use super::checker::{Checker, OnChecked, Verdict};
use super::draft::synthetic;
use super::readout::Readout;
use super::request::{Event, Finish, Request, Shift, Timings};
use super::status::{Counters, Served, Status, log_end, why_stopped};
use crate::Token;
use crate::error::{Error, Result};
use crate::media::PromptImages;
use crate::program::Sampling;
use crate::sample::{Draw, Sampled, Sampler, TextStream};
use crate::sched::{Admission, RequestId, SequenceId};
use crate::text::Tokenizer;

pub struct Generation {
    /// For the log, once it has been admitted.
    id: Option<u64>,
    completions: Vec<Completion>,
    prompt_tokens: usize,
    /// Kept to the end, since a preempted sequence may have to compute them again.
    pub images: PromptImages,
    pub readout: Option<Readout>,
    pub adapters: AdapterScales,
    max_tokens: usize,
    cache_prompt: bool,
    show_special: bool,
    shown: Vec<Token>,
    stop_tokens: Vec<Token>,
    shift: Option<Shift>,
    /// Taken when the request is over, so that nothing follows its last event.
    sink: Option<Box<dyn FnMut(Event) + Send>>,
    _open: Arc<()>,
    status: Arc<Mutex<Status>>,
    on_checked: OnChecked,
}

struct Completion {
    /// Away while the checker has it.
    sampler: Option<Box<Sampler>>,
    checker: Option<Checker>,
    stream: TextStream,
    timings: Timings,
    phase: Phase,
    last_token: Token,
}

enum Phase {
    Queued,
    Prefilling(Instant),
    Generating(Instant),
    /// It is over, but a rejected draft has cost it the state after its last tokens, which the cache should have.
    Settling(Finish),
    Done,
}

/// What the scheduler is to do with a sequence whose logits have been read.
pub enum Next {
    Push(Token),
    ShiftAndPush(Range<usize>, Token),
    Finish(Finish),
    /// Its grammar is still looking at the token: see [`Generation::resume`].
    Wait,
    /// Its grammar needs more than the shortlist, so its last token is to be computed again.
    Recompute,
}

/// What reading logits takes besides them.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub tokenizer: &'a Tokenizer,
    pub context: usize,
    /// The engine waits for a grammar until then, and then goes on without its sequence.
    pub deadline: Instant,
}

impl Generation {
    pub fn new(
        request: Request,
        sink: Box<dyn FnMut(Event) + Send>,
        open: Arc<()>,
        status: Arc<Mutex<Status>>,
        on_checked: OnChecked,
    ) -> Self {
        let Request {
            prompt, images, samplers, max_tokens, stop, lines, cache_prompt, show_special, shown, shift, ..
        } = request;
        let completion = |sampler| Completion {
            sampler: Some(Box::new(sampler)),
            checker: None,
            stream: TextStream::new(&stop).with_limits(lines),
            timings: Timings::default(),
            phase: Phase::Queued,
            last_token: Token(0),
        };
        let completions = samplers.into_iter().map(completion).collect();
        let prompt_tokens = prompt.len();
        let images = PromptImages::new(&prompt, &images);
        let max_tokens = max_tokens.unwrap_or(usize::MAX);
        Self {
            id: None,
            completions,
            prompt_tokens,
            max_tokens,
            cache_prompt,
            show_special,
            shown,
            stop_tokens: request.stop_tokens,
            // A shift could cut an image in two.
            shift: shift.filter(|_| images.is_empty()),
            images,
            readout: request.readout,
            adapters: request.adapters.unwrap_or_default(),
            sink: Some(sink),
            _open: open,
            status,
            on_checked,
        }
    }

    fn emit(&mut self, event: Event) {
        if let Some(sink) = &mut self.sink {
            sink(event);
        }
    }

    pub fn timings(&self, index: usize) -> Timings {
        self.completions[index].timings
    }

    pub fn is_over(&self) -> bool {
        self.sink.is_none()
    }

    pub fn has_forks(&self) -> bool {
        self.completions.len() > 1
    }

    /// See [`Sampler::logits_needed`]. Forks sample from the same logits, so every completion counts.
    pub fn logits_needed(&self, later: usize) -> Option<usize> {
        let mut samplers = self.completions.iter().filter_map(|own| own.sampler.as_ref());
        samplers.try_fold(0, |most, sampler| Some(sampler.logits_needed(later)?.max(most)))
    }

    /// See [`Sampler::on_device`]. There is none for a completion's last token, which no step follows.
    pub fn sampling(&self, index: usize, later: usize) -> Option<Sampling> {
        let Completion { sampler, timings, .. } = &self.completions[index];
        sampler.as_ref().filter(|_| timings.generated + later + 1 < self.max_tokens)?.on_device(later)
    }

    /// What a completion has sampled last.
    pub fn last_token(&self, index: usize) -> Token {
        self.completions[index].last_token
    }

    /// Each completion that is generating, with the most drafted tokens that it could use.
    pub fn draft_room(&self, request: RequestId) -> impl Iterator<Item = (SequenceId, usize)> {
        let generating = self
            .completions
            .iter()
            .enumerate()
            .filter(|(_, own)| matches!(own.phase, Phase::Generating(_)) && own.sampler.is_some());
        generating.map(move |(index, own)| (SequenceId { request, index }, self.max_tokens - own.timings.generated - 1))
    }

    pub fn admit(&mut self, id: SequenceId, admission: Admission) -> Served {
        let Admission { slot, reused, .. } = admission;
        self.id = Some(id.request.0);
        let completion = &mut self.completions[id.index];
        completion.timings = Timings { slot: slot.0, cached: reused, cells: reused, ..Timings::default() };
        completion.phase = Phase::Prefilling(Instant::now());
        let timings = completion.timings;
        self.emit(Event::Progress { index: id.index, timings });
        Served::new(id.request.0, self.prompt_tokens, admission, self.cache_prompt)
    }

    /// A step has brought a completion to `cells`.
    pub fn advance(&mut self, index: usize, cells: usize) {
        let Completion { timings, phase, sampler, .. } = &mut self.completions[index];
        // While its token is being checked, a sequence can only compute again what it has lost.
        if sampler.is_some() {
            timings.cells = cells;
        }
        if let Phase::Prefilling(start) = *phase {
            // After a preemption it may be behind where it was.
            timings.computed = timings.computed.max(cells.saturating_sub(timings.cached));
            timings.prompt_time = start.elapsed();
            let timings = *timings;
            self.emit(Event::Progress { index, timings });
        }
    }

    /// Samples from each row of `logits` for as long as the result is the next of `drafts`. Returns how many of them
    /// were accepted, and what follows those.
    pub fn read(
        &mut self,
        id: SequenceId,
        logits: &mut [f32],
        drafts: &[Token],
        chances: &[f64],
        reading: Reading,
    ) -> (usize, Result<Next>) {
        let index = id.index;
        if self.completions[index].sampler.is_none() {
            return (0, Ok(Next::Wait));
        }
        if let Phase::Settling(finish) = &self.completions[index].phase {
            return (0, Ok(Next::Finish(finish.clone())));
        }
        self.completions[index].timings.drafted += drafts.len();
        let width = logits.len() / (1 + drafts.len());
        let mut accepted = 0;
        loop {
            let row = &mut logits[accepted * width..][..width];
            let mut draft = drafts.get(accepted);
            if let Some(&chance) = chances.get(accepted) {
                draft = draft
                    .filter(|_| self.completions[index].sampler.as_ref().is_some_and(|sampler| sampler.toss(chance)));
                if let Some(&token) = draft {
                    synthetic::favour(row, token);
                }
            }
            let next = self.sample(id, row, reading);
            let timings = &mut self.completions[index].timings;
            if !matches!(next, Ok(Next::Push(token)) if draft == Some(&token)) {
                return (accepted, next);
            }
            accepted += 1;
            timings.accepted += 1;
            timings.cells += 1;
        }
    }

    pub fn finish_after_next_step(&mut self, index: usize, finish: Finish) {
        self.completions[index].phase = Phase::Settling(finish);
    }

    fn sample(&mut self, id: SequenceId, logits: &mut [f32], reading: Reading) -> Result<Next> {
        if self.max_tokens == 0 {
            return Ok(Next::Finish(Finish::MaxTokens));
        }
        let Completion { sampler, checker, phase, .. } = &mut self.completions[id.index];
        if !matches!(phase, Phase::Generating(_)) {
            *phase = Phase::Generating(Instant::now());
        }
        let mut sampler = sampler.take().expect("only a sampler that is here is asked");
        let proposal = match sampler.draw(logits)? {
            Draw::Taken(sampled) => return self.settle(id.index, (sampler, Ok(Some(sampled))), reading),
            Draw::Unchecked(proposal) => proposal,
        };
        let checker = match checker {
            Some(checker) => checker,
            None => checker.insert(Checker::start(id, self.on_checked.clone())?),
        };
        checker.submit(sampler, proposal)?;
        match checker.wait(reading.deadline.saturating_duration_since(Instant::now()))? {
            Some(verdict) => self.settle(id.index, verdict, reading),
            None => Ok(Next::Wait),
        }
    }

    /// What follows for a completion that was told to wait, if its grammar has answered by now.
    pub fn resume(&mut self, index: usize, reading: Reading) -> Result<Next> {
        let checker = self.completions[index].checker.as_ref();
        match checker.map_or(Ok(None), |checker| checker.wait(Duration::ZERO))? {
            Some(verdict) => self.settle(index, verdict, reading),
            None => Ok(Next::Wait),
        }
    }

    fn settle(&mut self, index: usize, (sampler, outcome): Verdict, reading: Reading) -> Result<Next> {
        let is_aside = sampler.is_aside();
        self.completions[index].sampler = Some(sampler);
        Ok(outcome?.map_or(Next::Recompute, |sampled| self.add(index, sampled, is_aside, reading)))
    }

    /// Adds a token to the text. No stop string counts in a token that `is_aside`.
    fn add(&mut self, index: usize, sampled: Sampled, is_aside: bool, reading: Reading) -> Next {
        let Reading { tokenizer, context, .. } = reading;
        let Completion { stream, timings, phase, last_token, .. } = &mut self.completions[index];
        let token = sampled.token;
        *last_token = token;
        let is_stop = self.stop_tokens.contains(&sampled.token);
        let ended = is_stop || tokenizer.is_end_of_generation(token);
        let piece = tokenizer.piece(token, self.show_special || self.shown.contains(&token));
        let piece = if is_stop { &[] } else { piece };
        let text = if is_aside { stream.pass(piece) } else { stream.push(piece) };
        timings.generated += 1;
        if let Phase::Generating(start) = phase {
            timings.generation_time = start.elapsed();
        }

        let next = match (stream.stopped(), self.shift) {
            _ if ended => Next::Finish(Finish::End),
            (Some(stop), _) => Next::Finish(Finish::Stop(stop.to_owned())),
            _ if timings.generated >= self.max_tokens || stream.is_cut() => Next::Finish(Finish::MaxTokens),
            _ if timings.cells + 1 < context => Next::Push(token),
            (None, None) => Next::Finish(Finish::ContextFull),
            (None, Some(Shift { keep, discard })) => {
                timings.shifted = true;
                let keep = keep.min(timings.cells.saturating_sub(4));
                let movable = timings.cells - keep;
                let discard = if discard == 0 { movable.div_ceil(2) } else { discard.min(movable) };
                Next::ShiftAndPush(keep..keep + discard, token)
            }
        };
        let timings = *timings;
        self.emit(Event::Token { index, sampled, text, timings });
        next
    }

    /// Ends a completion, and gives the event for [`Self::report`].
    pub fn finish(&mut self, index: usize, finish: Finish, counters: &mut Counters) -> Event {
        let Completion { stream, timings, phase, .. } = &mut self.completions[index];
        *phase = Phase::Done;
        counters.add(timings);
        log_end(self.id, timings, Some(&finish), None);
        Event::Done { index, finish, text: stream.finish(), timings: *timings }
    }

    pub fn report(&mut self, done: Event) {
        self.emit(done);
        if self.completions.iter().all(|completion| matches!(completion.phase, Phase::Done)) {
            self.sink = None;
        }
    }

    /// Ends the request early: with an error, or silently because its client has left.
    pub fn abort(mut self, error: Option<Error>, counters: &mut Counters) {
        let unfinished = self.completions.iter().filter(|completion| !matches!(completion.phase, Phase::Done));
        for completion in unfinished {
            counters.add(&completion.timings);
            log_end(self.id, &completion.timings, None, error.as_ref());
        }
        if let Some(error) = error {
            self.emit(Event::Failed(error));
        }
        self.sink = None;
    }
}

/// However the engine ends, no client is left waiting, nor without the cause.
impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(sink) = &mut self.sink {
            sink(Event::Failed(why_stopped(&self.status)));
        }
    }
}
