//! The public API: load a model, and stream what it writes or take its embeddings.

use std::path::Path;
use std::sync::{Arc, mpsc};

use serde_json::Map;

use crate::engine::{EmbeddingInput, Engine, Event, Request, Submission};
use crate::error::{Context, Result, bail, ensure};
use crate::fleet::{self, LoadPlan, LoadedModel};
use crate::gguf::Gguf;
use crate::hub::Hub;
use crate::models::{Pooling, normalise};
use crate::sample::{Params, Sampler};
use crate::text::chat::{ChatFormat, Conversation, Message, Role};
use crate::text::{ChatTemplate, PairFormat, Tokenizer};
use crate::{Token, placement};

/// How a model is loaded. Start from the default, and set what differs.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// As `--device` takes it, such as `cpu` or `cuda:0,cuda:1`. By default the best that there is.
    pub device: Option<String>,
    /// The tokens that all replies share. By default the model's own length, or as much of it as fits.
    pub context: Option<usize>,
}

/// How a reply is made. Start from the default, and set what differs.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Sampling {
    /// Zero always takes the likeliest token. By default 0.8.
    pub temperature: Option<f32>,
    /// The same seed gives the same reply. By default a random one.
    pub seed: Option<u32>,
    /// By default a reply goes on until the model ends it or the context is full.
    pub max_tokens: Option<usize>,
}

/// A loaded model with its prefix cache. Threads may share it, and their replies are computed together.
pub struct Model {
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    /// A broken template is no obstacle to plain completions.
    format: Result<ChatFormat>,
    pairs: Result<PairFormat>,
}

impl Model {
    /// Loads a GGUF file.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let gguf = Gguf::open(path.as_ref())?;
        let plan = LoadPlan {
            device: options.device.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            options: placement::Options { context: options.context, ..Default::default() },
            ..LoadPlan::default()
        };
        let LoadedModel { gguf, tokenizer, mut engines, .. } = fleet::load(gguf, &plan)?;
        Ok(Self {
            engine: engines.remove(0),
            format: ChatTemplate::from_gguf(&gguf, &tokenizer).map(ChatFormat::new),
            pairs: PairFormat::from_gguf(&gguf),
            tokenizer,
        })
    }

    /// Loads `OWNER/NAME[:QUANT]` from the Hugging Face hub, or from the cache that `-hf` keeps.
    pub fn from_hub(repository: &str, options: &Options) -> Result<Self> {
        Self::open(Hub::from_env(false)?.resolve(repository)?, options)
    }

    /// Continues a text, in which the spelling of a control token is that token.
    pub fn complete(&self, prompt: &str, sampling: &Sampling) -> Result<Reply> {
        self.reply(self.tokenizer.encode(prompt, true, true), sampling)
    }

    /// Answers a conversation. Each message is a role (`system`, `user` or `assistant`) and a text.
    pub fn chat(&self, messages: &[(&str, &str)], sampling: &Sampling) -> Result<Reply> {
        let message = |&(role, text): &(&str, &str)| match role {
            "system" => Ok(Message::new(Role::System, text)),
            "user" => Ok(Message::new(Role::User, text)),
            "assistant" => Ok(Message::new(Role::Assistant, text)),
            _ => bail!("the role {role:?} is not system, user or assistant"),
        };
        let messages = messages.iter().map(message).collect::<Result<_>>()?;
        let format = self.format.as_ref().map_err(Clone::clone)?;
        let (prompt, _) = format.prepare(Conversation { messages, ..Conversation::default() }, &Map::new())?;
        self.reply(prompt.tokens, sampling)
    }

    /// A vector of length 1 for each text, from a model that is made for embeddings.
    pub fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let embedding = self.engine.embedding().ok().filter(|own| own.score.is_none() && own.pooling != Pooling::None);
        embedding.context(|| "this model is not made for embeddings")?;
        let mut vectors = self.vectors(texts, |text| (self.tokenizer.encode(text, true, true), None))?;
        for vector in &mut vectors {
            normalise(vector, 2);
        }
        Ok(vectors)
    }

    /// For each document in turn, how well it answers the query, from a reranker. Higher is better.
    pub fn rerank(&self, query: &str, documents: &[&str]) -> Result<Vec<f32>> {
        let score =
            self.engine.embedding().ok().and_then(|own| own.score).context(|| "this model is not a reranker")?;
        let pairs = self.pairs.as_ref().map_err(Clone::clone)?;
        let logits = self.vectors(documents, |document| pairs.encode(&self.tokenizer, query, document))?;
        Ok(logits.iter().map(|logits| score.of(logits)).collect())
    }

    fn vectors(&self, texts: &[&str], encode: impl Fn(&str) -> (Vec<Token>, Option<usize>)) -> Result<Vec<Vec<f32>>> {
        let mut inputs = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            ensure!(!text.is_empty(), "texts[{index}]: must not be empty");
            let (tokens, second_start) = encode(text);
            inputs.push(EmbeddingInput { tokens, second_start });
        }
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let (sink, result) = mpsc::channel();
        let _submission = self
            .engine
            .embed("texts", inputs, self.engine.adapters.defaults(), move |vectors| drop(sink.send(vectors)))?;
        result.recv().map_err(|_| self.engine.stopped())?
    }

    fn reply(&self, prompt: Vec<Token>, sampling: &Sampling) -> Result<Reply> {
        let defaults = Params::default();
        let temperature = sampling.temperature.unwrap_or(defaults.temperature);
        let params = Params { temperature, seed: sampling.seed.unwrap_or(defaults.seed), ..defaults };
        let sampler = Sampler::new(&params, &self.tokenizer, None, &prompt)?;
        let (sink, events) = mpsc::channel();
        let request = Request { max_tokens: sampling.max_tokens, ..Request::new(prompt, sampler) };
        Ok(Reply { _submission: self.engine.submit(request, move |event| drop(sink.send(event)))?, events })
    }
}

/// A reply's pieces, as they are made. Dropping it stops the work.
pub struct Reply {
    events: mpsc::Receiver<Event>,
    _submission: Submission,
}

/// One step of a reply.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Absent only from a last piece that gives up on an unfinished character.
    pub token: Option<Token>,
    /// Whole characters, so it is empty for a token that only begins one.
    pub text: String,
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.events.iter().find_map(|event| match event {
            Event::Token { sampled, text, .. } => Some(Ok(Piece { token: Some(sampled.token), text })),
            Event::Done { text, .. } if !text.is_empty() => Some(Ok(Piece { token: None, text })),
            Event::Done { .. } | Event::Progress { .. } => None,
            Event::Failed(error) => Some(Err(error)),
        })
    }
}
