//! A request while the engine works on it: the one stream of updates that every dialect renders.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use tokio::sync::mpsc;

use super::{Service, Settings, engines::Task, unix_time};
use crate::Token;
use crate::engine::{Event, Finish, Image, Request, Shift, Submission, Timings};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::sample::{Budget, Constraint, Sampled, Sampler};
use crate::text::chat::{Parser, Part};

const MAX_PROMPTS: usize = 256;
/// The most alternatives in one reply, over all its tokens. Generation ends there.
const MAX_PROBS: usize = 1 << 20;
/// The events that may wait for a slow reader.
const MAX_BACKLOG: usize = 1 << 20;

/// What a dialect asks the engine for.
#[derive(Default)]
pub struct Plan {
    pub prompts: Vec<Vec<Token>>,
    pub constraint: Option<Constraint>,
    pub budget: Option<Budget>,
    /// Without one, all that the model writes is text.
    pub parser: Option<Parser>,
    /// Control tokens that show in the text.
    pub shown: Vec<Token>,
}

impl Plan {
    /// Plain continuations of these prompts.
    pub fn raw(prompts: Vec<Vec<Token>>, settings: &Settings) -> Self {
        Self { prompts, constraint: settings.constraint.clone(), ..Self::default() }
    }
}

/// Dropping it cancels the work.
pub struct Run {
    pub service: Arc<Service>,
    pub settings: Arc<Settings>,
    pub created: u64,
    prompts: Vec<Vec<Token>>,
    /// Each prompt's completions in turn.
    pub choices: Vec<Choice>,
    /// Each comes with the index of its prompt.
    events: mpsc::Receiver<(usize, Event)>,
    submissions: Vec<Submission>,
}

/// A completion so far.
#[derive(Default, Clone)]
pub struct Choice {
    pub parts: Vec<Part>,
    pub sampled: Vec<Sampled>,
    pub timings: Timings,
    pub finish: Option<Finish>,
    pub has_new_line: bool,
    pub reasoning_tokens: usize,
    is_started: bool,
    parser: Option<Parser>,
}

impl Choice {
    pub fn text(&self) -> String {
        text_of(&self.parts)
    }

    pub fn has_calls(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Call(_)))
    }

    /// Whether a limit ended it, and not the model or a stop string.
    pub fn is_cut(&self) -> bool {
        matches!(self.finish, Some(Finish::MaxTokens | Finish::ContextFull))
    }
}

pub fn text_of(parts: &[Part]) -> String {
    parts.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None }).collect()
}

/// A change to one choice, which already shows it.
pub struct Update {
    pub index: usize,
    pub step: Step,
    /// What is new.
    pub parts: Vec<Part>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// It has a slot.
    Started,
    /// More of its prompt is computed.
    Progress,
    Token,
    Done,
}

/// The token counts of a whole request. A prompt counts once, however many completions it has.
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl Run {
    pub fn start(service: &Arc<Service>, settings: Settings, plan: Plan, images: &[Image]) -> Result<Self> {
        let Service { engines, tokenizer, features, .. } = &**service;
        let Plan { prompts, constraint, budget, parser, mut shown } = plan;
        let (completions, slots) = (settings.completions, engines.slots());
        ensure!((1..=slots).contains(&completions), "n (n_cmpl): must be from 1 to {slots}, the number of slots (-np)");
        ensure!(prompts.len() <= MAX_PROMPTS, "prompt: a batch holds at most {MAX_PROMPTS} prompts");
        let count = prompts.len() * completions;
        let by_probs = MAX_PROBS.checked_div(settings.sampling.n_probs.min(tokenizer.vocab_size()) * count);
        ensure!(by_probs != Some(0), "n_probs: a reply holds at most {MAX_PROBS} probabilities");
        shown.extend(settings.preserved_tokens.iter().filter_map(|spelling| tokenizer.special(spelling)));

        let (sender, events) = mpsc::channel(MAX_BACKLOG);
        let submit = |(index, prompt): (usize, &Vec<Token>)| {
            let sampler = |completion: usize| {
                let params = settings.sampling.for_completion(completion);
                Ok(Sampler::new(&params, tokenizer, constraint.as_ref(), prompt)?.with_budget(budget.clone()))
            };
            let keep = settings.keep.map_or(prompt.len(), |keep| keep + usize::from(tokenizer.adds_bos()));
            let request = Request {
                samplers: (0..completions).map(sampler).collect::<Result<_>>()?,
                max_tokens: settings.max_tokens.into_iter().chain(by_probs).min(),
                stop: settings.stop.clone(),
                lines: settings.lines,
                slot: settings.slot,
                cache_prompt: settings.cache_prompt,
                show_special: features.show_special,
                shown: shown.clone(),
                shift: features.context_shift.then_some(Shift { keep, discard: settings.discard }),
                prompt: prompt.clone(),
                images: images.to_vec(),
            };
            // After one event is lost none may follow, so the channel closes.
            let mut sender = Some(sender.clone());
            let sink = move |event| drop(sender.take_if(|sender| sender.try_send((index, event)).is_err()));
            let locate =
                |error: Error| if prompts.len() > 1 { error.during(format_args!("prompt[{index}]")) } else { error };
            engines.submit(request, sink).map_err(locate)
        };
        let submissions = prompts.iter().enumerate().map(submit).collect::<Result<_>>()?;
        let (choices, created) = (vec![Choice { parser, ..Choice::default() }; count], unix_time(SystemTime::now()));
        Ok(Self {
            service: service.clone(),
            settings: Arc::new(settings),
            created,
            prompts,
            choices,
            events,
            submissions,
        })
    }

    pub fn prompt(&self, choice: usize) -> &[Token] {
        &self.prompts[choice / self.settings.completions]
    }

    pub fn is_done(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    pub fn usage(&self) -> Usage {
        Usage {
            prompt: self.prompts.iter().map(Vec::len).sum(),
            cached: self.choices.iter().step_by(self.settings.completions).map(|choice| choice.timings.cached).sum(),
            generated: self.choices.iter().map(|choice| choice.timings.generated).sum(),
        }
    }

    /// To be called until the run is done or has failed.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Result<Update>> {
        let lost = || Error::new(ErrorKind::Unavailable, "the reply was read too slowly, and has been dropped");
        let (prompt, event) = ready!(self.events.poll_recv(context)).ok_or_else(lost)?;
        let (index, timings, text, sampled, finish) = match event {
            Event::Progress { index, timings } => (index, timings, String::new(), None, None),
            Event::Token { index, sampled, text, timings } => (index, timings, text, Some(sampled), None),
            Event::Done { index, finish, text, timings } => (index, timings, text, None, Some(finish)),
            Event::Failed(error) => return Poll::Ready(Err(error)),
        };
        let index = prompt * self.settings.completions + index;
        let choice = &mut self.choices[index];
        let step = match (&sampled, &finish, std::mem::replace(&mut choice.is_started, true)) {
            (Some(_), ..) => Step::Token,
            (_, Some(_), _) => Step::Done,
            (.., true) => Step::Progress,
            (.., false) => Step::Started,
        };
        choice.has_new_line |= text.contains('\n');
        let was_reasoning = choice.parser.as_ref().is_some_and(Parser::is_reasoning);
        choice.reasoning_tokens += usize::from(was_reasoning && step == Step::Token);
        let parts = match &mut choice.parser {
            Some(parser) => parser.push(&text, step == Step::Done),
            None => Vec::from_iter((!text.is_empty()).then_some(Part::Text(text))),
        };
        parts.iter().for_each(|part| part.clone().append_to(&mut choice.parts));
        choice.sampled.extend(sampled);
        (choice.timings, choice.finish) = (timings, finish);
        let (id, settings) = (self.submissions[prompt].id(), self.settings.clone());
        self.service.engines.note(Task { id, settings, timings, has_new_line: choice.has_new_line });
        Poll::Ready(Ok(Update { index, step, parts }))
    }

    pub async fn complete(&mut self) -> Result<()> {
        while !self.is_done() {
            std::future::poll_fn(|context| self.poll(context)).await?;
        }
        Ok(())
    }
}
