//! Checks and queues a batch of inputs to embed or to rank.

use std::time::Instant;

use super::command::Command;
use super::request::{EmbeddingInput, EmbeddingJob};
use super::{AdapterScales, Engine, Submission};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::models::{Embedding, Pooling};

/// The most inputs in a batch, as in OpenAI's API.
pub const MAX_INPUTS: usize = 2048;
/// The most values in the result of a batch.
const MAX_VALUES: usize = 1 << 23;

impl Engine {
    /// How the model embeds or ranks.
    pub fn embedding(&self) -> Result<&Embedding> {
        let refusal = "This server does not support embeddings or reranking. Start it with `--embeddings` and \
                       `--pooling`, or with a model that is made for them";
        self.embedding.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, refusal))
    }

    pub fn is_encoder(&self) -> bool {
        self.is_encoder
    }

    /// Gives `sink` a vector for each input, or without pooling one for each of its tokens, unnormalised. If the engine
    /// stops first, `sink` is dropped and [`Self::stopped`] says why. An error calls the inputs `name`.
    pub fn embed(
        &self,
        name: &str,
        mut inputs: Vec<EmbeddingInput>,
        adapters: AdapterScales,
        sink: impl FnOnce(Result<Vec<Vec<f32>>>) + Send + 'static,
    ) -> Result<Submission> {
        let Embedding { pooling, width, segments, .. } = *self.embedding()?;
        ensure!(!inputs.is_empty(), "{name}: must not be empty");
        ensure!(inputs.len() <= MAX_INPUTS, "{name}: a request holds at most {MAX_INPUTS} inputs");
        for (index, input) in inputs.iter_mut().enumerate() {
            self.check_input(input).map_err(|error| error.during(format_args!("{name}[{index}]")))?;
            input.second_start.take_if(|_| segments < 2);
        }
        let vectors: usize =
            inputs.iter().map(|input| if pooling == Pooling::None { input.tokens.len() } else { 1 }).sum();
        ensure!(vectors * width <= MAX_VALUES, "{name}: a reply holds at most {MAX_VALUES} values: send fewer inputs");
        let (id, open) = self.open_request()?;
        let tokens: usize = inputs.iter().map(|input| input.tokens.len()).sum();
        let summary = format!("{} inputs with {tokens} tokens", inputs.len());
        let start = Instant::now();
        let sink = move |result: Result<Vec<Vec<f32>>>| {
            let rate = tokens as f64 / start.elapsed().as_secs_f64();
            match &result {
                Ok(_) => tracing::info!("request {} ended: {summary} read at {rate:.1} a second", id.0),
                Err(error) => tracing::info!("request {} ended: {summary}; it failed: {error}", id.0),
            }
            sink(result);
        };
        self.send(Command::Embed(EmbeddingJob { id, inputs, adapters, sink: Box::new(sink), _open: open }))?;
        Ok(Submission { id, commands: self.commands.clone() })
    }

    fn check_input(&self, input: &EmbeddingInput) -> Result<()> {
        let prompt_tokens = input.tokens.len();
        ensure!(prompt_tokens > 0, "must not be empty");
        // A decoder keeps a cell for the token after its prompt.
        let most = self.context - usize::from(!self.is_encoder);
        if prompt_tokens > most {
            let message = format_args!("has {prompt_tokens} tokens, and the model takes {most}: cut it into parts");
            return Err(Error::new(ErrorKind::ContextExceeded { prompt_tokens, context: self.context }, message));
        }
        let stray = input.tokens.iter().find(|token| token.0 as usize >= self.vocabulary);
        stray.map_or(Ok(()), |token| {
            Err(Error::invalid(format_args!("token {} is outside the vocabulary of {}", token.0, self.vocabulary)))
        })
    }
}
