//! Batches of inputs on their way to embeddings or scores. They take turns, an input each, so none holds another up.
//!
//! An encoder keeps nothing, so its steps are planned here, from whole inputs. A decoder's inputs become requests that
//! generate nothing, and share steps and the prefix cache with all the others.

use std::collections::VecDeque;
use std::sync::mpsc;

use super::adapters::AdapterScales;
use super::readout::{Delivery, Pool};
use super::request::{EmbeddingInput, EmbeddingJob, Event};
use crate::backend::{Device, Limits};
use crate::error::{Error, Result};
use crate::models::{Embedding, HIDDEN, Pooling, SEGMENT_AXIS};
use crate::placement::Stateless;
use crate::program::{HiddenRows, Step};
use crate::sched::RequestId;

/// The pooled rows that the head takes at a time.
const HEAD_ROWS: usize = 64;

/// One input of one batch.
#[derive(Debug, Clone, Copy)]
pub struct InputId {
    pub batch: RequestId,
    index: usize,
}

struct Batch {
    job: EmbeddingJob,
    /// How many of its inputs have been started, and how many are done.
    started: usize,
    done: usize,
    pooled: Vec<Vec<f32>>,
}

/// A decoder's input while it is a request.
struct Running {
    request: RequestId,
    input: InputId,
    delivery: Delivery<f32>,
    events: mpsc::Receiver<Event>,
}

pub struct Embedder {
    pub pooling: Pooling,
    head: Option<Stateless>,
    /// The length of the vector that the head makes of a pooled row.
    width: usize,
    batches: VecDeque<Batch>,
    running: Vec<Running>,
    /// Present for an encoder.
    steps: Option<StepSize>,
}

#[derive(Clone, Copy)]
pub struct StepSize {
    /// A step has more rows only for one input that is longer.
    rows: usize,
    inputs: usize,
}

impl StepSize {
    pub fn new(step_rows: usize, limits: &Limits) -> Self {
        Self { rows: step_rows, inputs: limits.max_spans }
    }
}

impl Embedder {
    pub fn load(embedding: &Embedding, device: &dyn Device, steps: Option<StepSize>) -> Result<Self> {
        let head = embedding.head.as_ref().map(|program| Stateless::load(device, program, HEAD_ROWS)).transpose()?;
        let Embedding { pooling, width, .. } = *embedding;
        Ok(Self { pooling, head, width, batches: VecDeque::new(), running: Vec::new(), steps })
    }

    pub fn submit(&mut self, job: EmbeddingJob) {
        let pooled = vec![Vec::new(); job.inputs.len()];
        self.batches.push_front(Batch { job, started: 0, done: 0, pooled });
    }

    pub fn waiting(&self) -> usize {
        self.batches.len()
    }

    /// Ends a batch, with an error unless its client has left. Returns its requests, which are to be cancelled.
    pub fn abort(&mut self, id: RequestId, error: Option<Error>) -> Vec<RequestId> {
        if let Some((batch, error)) = self.remove(id).zip(error) {
            (batch.job.sink)(Err(error));
        }
        self.running.extract_if(.., |running| running.input.batch == id).map(|running| running.request).collect()
    }

    fn remove(&mut self, id: RequestId) -> Option<Batch> {
        self.batches.remove(self.batches.iter().position(|batch| batch.job.id == id)?)
    }

    /// Starts the input whose turn it is, if it is accepted. Its batch then goes to the back.
    fn next_input(
        &mut self,
        accept: impl FnOnce(&EmbeddingInput) -> bool,
    ) -> Option<(InputId, EmbeddingInput, AdapterScales)> {
        let turn = self.batches.iter().position(|batch| batch.started < batch.job.inputs.len())?;
        let Batch { job, started, .. } = &mut self.batches[turn];
        if !accept(&job.inputs[*started]) {
            return None;
        }
        let id = InputId { batch: job.id, index: *started };
        let input = std::mem::take(&mut job.inputs[*started]);
        let adapters = job.adapters.clone();
        *started += 1;
        self.batches.rotate_left(turn + 1);
        Some((id, input, adapters))
    }

    /// An encoder's next step, with the input in each of its spans.
    pub fn plan(&mut self) -> Option<(Step, Vec<InputId>)> {
        let size = self.steps?;
        let mut step = Step::default();
        let mut ids = Vec::new();
        let mut scales = Vec::new();
        while ids.len() < size.inputs {
            let rows = step.tokens.len();
            let Some((id, input, adapters)) =
                self.next_input(|input| rows == 0 || rows + input.tokens.len() <= size.rows)
            else {
                break;
            };
            step.push(&input.tokens, 0, Vec::new(), None, 0);
            for (cell, position) in step.positions[rows..].iter_mut().enumerate() {
                position[SEGMENT_AXIS] = u32::from(input.second_start.is_some_and(|start| cell >= start));
            }
            ids.push(id);
            scales.push(adapters.scales);
        }
        step.set_adapters(scales.iter().map(|scales| &scales[..]));
        step.hidden.push(HiddenRows { name: HIDDEN, rows: 0..step.tokens.len() });
        (!ids.is_empty()).then_some((step, ids))
    }

    /// Takes the hidden states of a step from [`Self::plan`].
    pub fn complete(&mut self, step: &Step, ids: &[InputId], states: &[f32]) -> Result<()> {
        let width = states.len() / step.tokens.len();
        for (span, &id) in step.spans.iter().zip(ids) {
            let mut pool = Pool::new(self.pooling, span.rows.len());
            let cells = pool.cells();
            pool.add(&states[(span.rows.start + cells.start) * width..][..cells.len() * width], cells.len());
            self.deliver(id, pool.take())?;
        }
        Ok(())
    }

    /// A decoder's next input, unless `most` are running.
    pub fn next_for_decoder(&mut self, most: usize) -> Option<(InputId, EmbeddingInput, AdapterScales)> {
        let has_room = self.steps.is_none() && self.running.len() < most;
        self.next_input(|_| has_room)
    }

    /// An input runs as this request, which is to send its events to the result.
    pub fn follow(&mut self, input: InputId, request: RequestId, delivery: Delivery<f32>) -> mpsc::Sender<Event> {
        let (sink, events) = mpsc::channel();
        self.running.push(Running { request, input, delivery, events });
        sink
    }

    /// Takes in the requests that have ended. Returns the batches in which one has failed.
    pub fn collect(&mut self) -> Result<Vec<(RequestId, Error)>> {
        let mut ended = Vec::new();
        let mut failed = Vec::new();
        self.running.retain(|running| {
            for event in running.events.try_iter() {
                match event {
                    Event::Done { .. } => ended.push((running.input, running.delivery.clone())),
                    Event::Failed(error) => failed.push((running.input.batch, error)),
                    _ => continue,
                }
                return false;
            }
            true
        });
        for (input, delivery) in ended {
            self.deliver(input, delivery.get().expect("a prompt is read before its request ends").clone())?;
        }
        Ok(failed)
    }

    fn deliver(&mut self, id: InputId, pooled: Vec<f32>) -> Result<()> {
        let Some(batch) = self.batches.iter_mut().find(|batch| batch.job.id == id.batch) else { return Ok(()) };
        batch.pooled[id.index] = pooled;
        batch.done += 1;
        if batch.done == batch.pooled.len() {
            let Batch { job, pooled, .. } = self.remove(id.batch).expect("it was just found");
            (job.sink)(Ok(self.through_head(pooled)?));
        }
        Ok(())
    }

    fn through_head(&mut self, pooled: Vec<Vec<f32>>) -> Result<Vec<Vec<f32>>> {
        let Some(head) = &mut self.head else { return Ok(pooled) };
        let mut results = Vec::new();
        for rows in pooled.concat().chunks(HEAD_ROWS * head.width) {
            results.extend_from_slice(&head.run(rows.to_vec())?.to_host()?);
        }
        let mut results = results.into_iter();
        Ok(pooled.iter().map(|rows| results.by_ref().take(rows.len() / head.width * self.width).collect()).collect())
    }
}
