//! A request while the engine works on it: the one stream of updates that every dialect renders.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Instant, SystemTime};

use tokio::sync::mpsc;

use super::engines::Task;
use super::pace::Pacer;
use super::{Service, Settings, unix_time};
use crate::Token;
use crate::engine::{AdapterScales, Delivery, Event, Finish, Readout, Request, Shift, Submission, Timings};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::fleet::Claim;
use crate::media::Image;
use crate::sample::{Budget, Progress, Sampled, Sampler, Watch};
use crate::text::chat::{Parser, ReplyPart};

const MAX_PROMPTS: usize = 256;
const MAX_BIASES: usize = 1 << 20;
/// The most alternatives in one reply, over all its tokens. Generation ends there.
const MAX_PROBS: usize = 1 << 20;
/// The events that may wait for a slow reader.
const MAX_BACKLOG: usize = 1 << 20;

/// What a dialect asks the engine for.
#[derive(Default)]
pub struct Plan {
    pub prompts: Vec<Vec<Token>>,
    pub constraint: Option<Progress>,
    pub watch: Option<Watch>,
    pub budget: Option<Budget>,
    /// Without one, all that the model writes is text.
    pub parser: Option<Parser>,
    /// Control tokens that show in the text.
    pub shown: Vec<Token>,
    /// The first token of each prompt that is scored, if any are. The token at 0 has nothing to be scored by.
    pub scored_from: Option<usize>,
}

impl Plan {
    /// Plain continuations of these prompts.
    pub fn raw(service: &Service, prompts: Vec<Vec<Token>>, settings: &Settings) -> Result<Self> {
        Ok(Self { prompts, constraint: settings.compiled(&service.tokenizer)?, ..Self::default() })
    }
}

/// Dropping it cancels the work.
pub struct Run {
    pub service: Arc<Service>,
    pub settings: Arc<Settings>,
    pub created: u64,
    plan: Plan,
    images: Vec<Image>,
    adapters: AdapterScales,
    /// One for each prompt.
    prompt_scores: Vec<Delivery<Sampled>>,
    max_tokens: Option<usize>,
    /// Each prompt's completions in turn.
    pub choices: Vec<Choice>,
    /// Each comes with the index of its prompt.
    events: mpsc::Receiver<(usize, Event)>,
    /// Kept for as long as a prompt may have to move.
    sender: Option<mpsc::Sender<(usize, Event)>>,
    claim: Arc<Claim>,
    /// For each prompt, with its replica.
    submissions: Vec<(usize, Submission)>,
}

/// A completion so far.
#[derive(Default, Clone)]
pub struct Choice {
    pub parts: Vec<ReplyPart>,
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

    /// The last token, if there is one yet.
    pub fn latest(&self) -> &[Sampled] {
        &self.sampled[self.sampled.len().saturating_sub(1)..]
    }

    pub fn has_calls(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, ReplyPart::Call(_)))
    }

    /// Whether a limit ended it, or anything ended it in the middle of a call.
    pub fn is_cut(&self) -> bool {
        let is_in_call = matches!(self.parts.last(), Some(ReplyPart::Call(call)) if !call.is_whole);
        self.finish.as_ref().is_some_and(|finish| is_limit(finish) || is_in_call)
    }
}

fn is_limit(finish: &Finish) -> bool {
    matches!(finish, Finish::MaxTokens | Finish::ContextFull)
}

pub fn text_of(parts: &[ReplyPart]) -> String {
    parts.iter().filter_map(|part| if let ReplyPart::Text(text) = part { Some(text.as_str()) } else { None }).collect()
}

/// A change to one choice, which already shows it.
pub struct Update {
    pub index: usize,
    pub step: Step,
    /// What is new.
    pub parts: Vec<ReplyPart>,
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
    /// Among those that were generated.
    pub reasoning: usize,
}

impl Run {
    pub fn start(service: &Arc<Service>, settings: Settings, mut plan: Plan, images: Vec<Image>) -> Result<Self> {
        let Service { engines, tokenizer, .. } = &**service;
        let completions = settings.completions;
        let slots = engines.first().slots();
        ensure!((1..=slots).contains(&completions), "n (n_cmpl): must be from 1 to {slots}, the number of slots (-np)");
        ensure!(plan.prompts.len() <= MAX_PROMPTS, "prompt: a batch holds at most {MAX_PROMPTS} prompts");
        let count = plan.prompts.len() * completions;
        let by_probs = MAX_PROBS.checked_div(settings.sampling.n_probs.min(tokenizer.vocab_size()) * count);
        ensure!(by_probs != Some(0), "n_probs: a reply holds at most {MAX_PROBS} probabilities");
        let biases: usize = settings.sampling.logit_bias.iter().map(|bias| bias.size()).sum();
        ensure!(
            biases * count <= MAX_BIASES,
            "logit_bias: all completions together take at most {MAX_BIASES} ids and bytes"
        );
        if let Some(first) = plan.scored_from {
            ensure!(images.is_empty(), "a prompt with images cannot be scored");
            let scored: usize = plan.prompts.iter().map(|prompt| prompt.len().saturating_sub(first)).sum();
            let probabilities = scored * completions * (1 + settings.top_probs.min(tokenizer.vocab_size()));
            ensure!(probabilities <= MAX_PROBS, "logprobs: a reply holds at most {MAX_PROBS} probabilities of prompts");
        }
        plan.shown.extend(settings.preserved_tokens.iter().filter_map(|spelling| tokenizer.special(spelling)));

        let adapters = engines.first().adapters.choose(&settings.lora)?;
        let (sender, events) = mpsc::channel(MAX_BACKLOG);
        let mut run = Self {
            service: service.clone(),
            created: unix_time(SystemTime::now()),
            choices: vec![Choice { parser: plan.parser.take(), ..Choice::default() }; count],
            claim: engines.route(adapters.namespace, &plan.prompts, &settings)?,
            adapters,
            max_tokens: settings.max_tokens.into_iter().chain(by_probs).min(),
            settings: Arc::new(settings),
            submissions: Vec::new(),
            sender: Some(sender),
            prompt_scores: plan.prompts.iter().map(|_| Delivery::default()).collect(),
            plan,
            images,
            events,
        };
        run.submissions = (0..run.plan.prompts.len()).map(|index| run.submit(index)).collect::<Result<_>>()?;
        Ok(run)
    }

    /// Gives a prompt to the claimed replica.
    fn submit(&self, index: usize) -> Result<(usize, Submission)> {
        let Service { engines, tokenizer, features, .. } = &*self.service;
        let settings = &self.settings;
        let Plan { prompts, constraint, watch, budget, shown, .. } = &self.plan;
        let prompt = &self.plan.prompts[index];
        let sampler = |completion: usize| {
            let params = settings.sampling.for_completion(completion);
            Ok(Sampler::new(&params, tokenizer, constraint.as_ref(), prompt)?.watched(watch.clone(), budget.clone()))
        };
        let keep = settings.keep.map_or(prompt.len(), |keep| keep + usize::from(tokenizer.adds_bos()));
        let scores = |first| Readout::scores(prompt, first, settings.top_probs, self.prompt_scores[index].clone());
        let request = Request {
            adapters: Some(self.adapters.clone()),
            readout: self.plan.scored_from.filter(|&first| first < prompt.len()).map(scores),
            samplers: (0..settings.completions).map(sampler).collect::<Result<_>>()?,
            max_tokens: self.max_tokens,
            stop: settings.stop.clone(),
            stop_tokens: settings.stop_tokens.clone(),
            lines: settings.lines,
            slot: settings.slot,
            cache_prompt: settings.cache_prompt,
            show_special: features.show_special || !settings.skip_special_tokens,
            shown: shown.clone(),
            shift: features.context_shift.then_some(Shift { keep, discard: settings.discard }),
            prompt: prompt.clone(),
            images: self.images.clone(),
        };
        // After one event is lost none may follow, so the channel closes.
        let mut sender = self.sender.clone();
        let mut pacer = Pacer::new(settings);
        let sink = move |event| {
            for event in pacer.push(event, Instant::now()) {
                sender.take_if(|sender| sender.try_send((index, event)).is_err());
            }
        };
        let locate =
            |error: Error| if prompts.len() > 1 { error.during(format_args!("prompt[{index}]")) } else { error };
        Ok((self.claim.replica, engines.submit(&self.claim, request, sink).map_err(locate)?))
    }

    /// Moves a prompt that has not started away from a replica that has failed. Otherwise `error` stands.
    fn relocate(&mut self, index: usize, error: Error) -> Result<()> {
        let engines = &self.service.engines;
        let has_failed = |replica: usize| engines.all()[replica].has_failed();
        let is_free = self.settings.slot.is_none() && !self.choices[index * self.settings.completions].is_started;
        if !is_free || !has_failed(self.submissions[index].0) || (0..engines.all().len()).all(has_failed) {
            return Err(error);
        }
        if has_failed(self.claim.replica) {
            self.claim = engines.route(self.adapters.namespace, &self.plan.prompts, &self.settings)?;
        }
        self.submissions[index] = self.submit(index)?;
        Ok(())
    }

    pub fn prompt(&self, choice: usize) -> &[Token] {
        &self.plan.prompts[choice / self.settings.completions]
    }

    /// Those from [`Plan::scored_from`] on, once the choice has a token or is done.
    pub fn prompt_scores(&self, choice: usize) -> &[Sampled] {
        self.prompt_scores[choice / self.settings.completions].get().map_or(&[], Vec::as_slice)
    }

    pub fn is_done(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    pub fn usage(&self) -> Usage {
        Usage {
            prompt: self.plan.prompts.iter().map(Vec::len).sum(),
            cached: self.choices.iter().step_by(self.settings.completions).map(|choice| choice.timings.cached).sum(),
            generated: self.choices.iter().map(|choice| choice.timings.generated).sum(),
            reasoning: self.choices.iter().map(|choice| choice.reasoning_tokens).sum(),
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
            Event::Failed(error) => {
                tokio::task::block_in_place(|| self.relocate(prompt, error))?;
                return self.poll(context);
            }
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
        let parts = match (&mut choice.parser, &finish) {
            (Some(parser), Some(finish)) => parser.finish(&text, is_limit(finish)),
            (Some(parser), None) => parser.push(&text),
            (None, _) => Vec::from_iter((!text.is_empty()).then_some(ReplyPart::Text(text))),
        };
        for part in parts.iter() {
            part.clone().append_to(&mut choice.parts);
        }
        choice.sampled.extend(sampled);
        choice.timings = timings;
        choice.finish = finish;
        let id = self.submissions[prompt].1.id();
        let settings = self.settings.clone();
        self.service.engines.note(Task { id, settings, timings, has_new_line: choice.has_new_line });
        if step == Step::Started && self.choices.iter().all(|choice| choice.is_started) {
            self.sender = None;
        }
        Poll::Ready(Ok(Update { index, step, parts }))
    }

    pub async fn complete(&mut self) -> Result<()> {
        while !self.is_done() {
            std::future::poll_fn(|context| self.poll(context)).await?;
        }
        Ok(())
    }
}
