//! The one request that every dialect makes, and the one stream of events that each renders.

use std::sync::Arc;
use std::time::Duration;

use super::adapters::AdapterScales;
use super::readout::Readout;
use crate::Token;
use crate::error::{Error, Result};
use crate::media::Image;
use crate::sample::{LineLimits, Sampled, Sampler};
use crate::sched::RequestId;

pub struct Request {
    pub prompt: Vec<Token>,
    /// Those whose tokens stand in the prompt.
    pub images: Vec<Image>,
    /// One for each completion. The prompt is computed once for all of them.
    pub samplers: Vec<Sampler>,
    /// Zero only fills the cache. The context is a limit too.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// They end a completion as the model's own end does, and add no text.
    pub stop_tokens: Vec<Token>,
    /// They end a completion as `max_tokens` does.
    pub lines: LineLimits,
    /// The slot of the first completion; the request waits while it is busy.
    pub slot: Option<usize>,
    /// Whether the prompt may come from the cache.
    pub cache_prompt: bool,
    /// Whether control tokens show in the text.
    pub show_special: bool,
    /// Control tokens that show in any case.
    pub shown: Vec<Token>,
    /// What to do when the context is full, instead of stopping.
    pub shift: Option<Shift>,
    pub readout: Option<Readout>,
    /// Without any, the engine's defaults.
    pub adapters: Option<AdapterScales>,
}

impl Request {
    pub fn new(prompt: Vec<Token>, sampler: Sampler) -> Self {
        Self {
            prompt,
            images: Vec::new(),
            samplers: vec![sampler],
            max_tokens: None,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            lines: LineLimits::default(),
            slot: None,
            cache_prompt: true,
            show_special: false,
            shown: Vec::new(),
            shift: None,
            readout: None,
            adapters: None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct EmbeddingInput {
    pub tokens: Vec<Token>,
    /// Of a query and a document, where the document starts.
    pub second_start: Option<usize>,
}

pub(super) type EmbeddingSink = Box<dyn FnOnce(Result<Vec<Vec<f32>>>) + Send>;

pub(super) struct EmbeddingJob {
    pub id: RequestId,
    pub inputs: Vec<EmbeddingInput>,
    pub adapters: AdapterScales,
    pub sink: EmbeddingSink,
    pub _open: Arc<()>,
}

/// Drops tokens from a full context and computes the rest again.
#[derive(Debug, Clone, Copy)]
pub struct Shift {
    /// The tokens at the start that stay.
    pub keep: usize,
    /// How many go after those; zero means half.
    pub discard: usize,
}

/// `index` tells a request's completions apart.
#[derive(Debug, Clone)]
pub enum Event {
    /// The completion has a slot, and later, more of its prompt is computed.
    Progress {
        index: usize,
        timings: Timings,
    },
    /// `text` is what has become certain, so it may be empty or take in earlier tokens.
    Token {
        index: usize,
        sampled: Sampled,
        text: String,
        timings: Timings,
    },
    /// `text` is what was still held back.
    Done {
        index: usize,
        finish: Finish,
        text: String,
        timings: Timings,
    },
    Failed(Error),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    End,
    Stop(String),
    MaxTokens,
    ContextFull,
}

/// A completion so far.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Timings {
    pub slot: usize,
    /// Prompt tokens that came from the cache: `cache_n`.
    pub cached: usize,
    /// Prompt tokens that were computed: `prompt_n`.
    pub computed: usize,
    pub prompt_time: Duration,
    pub generated: usize,
    pub generation_time: Duration,
    /// Drafted tokens that were checked, and those among them that were right.
    pub drafted: usize,
    pub accepted: usize,
    /// The tokens that the slot holds.
    pub cells: usize,
    /// Whether the context has been shifted.
    pub shifted: bool,
}
