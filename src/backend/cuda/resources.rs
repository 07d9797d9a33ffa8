//! What a program's kernels read and scribble on: matrices, vectors and scratch memory. Each is put on the device when
//! it is first asked for, and loading a program asks for them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::driver::{Memory, Stream};
use super::params::Matrix;
use super::repack::{Format, GROUP_ROWS, SLAB_COLUMNS};
use super::stack::{self, Stack};
use crate::backend::shared_weights::{SharedWeights, Uploaded};
use crate::error::Result;
use crate::program::{Linear, Vector, Weight};
use crate::quant::{DType, codebook};

/// Memory whose contents last for one step at most.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scratch {
    Arena,
    Prepared,
    Factors,
    Bundles,
    Order,
    Hidden,
    ExpertResults,
    Partials,
    ChunkKeys,
    ChunkMixing,
    BlockScores,
    Maxima,
    Picked,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// By address, which the program that holds the vector keeps from being reused.
    Vector(usize),
    Scales(Vec<String>, bool),
    Bias(Vec<String>, bool),
    Grid(DType),
    Counters(usize),
    Indices(usize),
}

/// A device's one stream. Its programs take turns on it, a whole step each, so they can share their scratch memory.
pub struct Queue {
    pub stream: Stream,
    /// The largest allocation of each kind that any program holds.
    scratch: Mutex<HashMap<Scratch, Weak<Memory>>>,
    weights: SharedWeights<Memory>,
    turn: Mutex<()>,
}

impl Queue {
    pub fn new(stream: Stream) -> Self {
        Self { stream, scratch: Mutex::default(), weights: SharedWeights::default(), turn: Mutex::default() }
    }

    /// Gives this thread the stream, with its context current, until the guard is dropped.
    pub fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.stream.context.bind()?;
        Ok(self.turn.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn with(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let _turn = self.take_turn()?;
        work(&self.stream)
    }
}

pub struct Resources {
    pub queue: Arc<Queue>,
    constants: HashMap<Key, Memory>,
    /// By the names of the weights in them, and whether those are paired.
    slabs: HashMap<(Vec<String>, bool), Arc<Uploaded<Memory>>>,
    scratch: HashMap<Scratch, Arc<Memory>>,
}

impl Resources {
    pub fn new(queue: Arc<Queue>) -> Self {
        Self { queue, constants: HashMap::new(), slabs: HashMap::new(), scratch: HashMap::new() }
    }

    fn get(&mut self, key: Key, bytes: usize, fill: impl FnOnce(&Stream, u64) -> Result<()>) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        if let Some(memory) = self.constants.get(&key) {
            return Ok(memory.address);
        }
        let memory = Memory::new(&self.queue.stream.context, bytes)?;
        fill(&self.queue.stream, memory.address)?;
        Ok(self.constants.entry(key).or_insert(memory).address)
    }

    /// `bytes` is the most that the op needs in any step, so that nothing moves once the program is loaded.
    pub fn scratch(&mut self, kind: Scratch, bytes: usize) -> Result<u64> {
        if let Some(memory) = self.scratch.get(&kind).filter(|memory| memory.bytes >= bytes) {
            return Ok(memory.address);
        }
        self.scratch.remove(&kind);
        let mut shared = self.queue.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let memory = match shared.get(&kind).and_then(Weak::upgrade).filter(|memory| memory.bytes >= bytes) {
            Some(memory) => memory,
            None => Arc::new(Memory::new(&self.queue.stream.context, bytes)?),
        };
        shared.insert(kind, Arc::downgrade(&memory));
        Ok(self.scratch.entry(kind).or_insert(memory).address)
    }

    pub fn poison_scratch(&self) -> Result<()> {
        self.scratch.values().try_for_each(|memory| self.queue.stream.fill(memory.address, memory.bytes, 0xFF))
    }

    /// Words that are zero between launches.
    pub fn counters(&mut self, count: usize) -> Result<u64> {
        self.get(Key::Counters(count), 4 * count, |stream, to| stream.fill(to, 4 * count, 0))
    }

    /// The floats 0, 1, 2 and so on.
    pub fn indices(&mut self, count: usize) -> Result<u64> {
        let indices = || (0..count).map(|index| index as f32).collect::<Vec<_>>();
        self.get(Key::Indices(count), 4 * count, |stream, to| stream.upload(to, bytemuck::cast_slice(&indices())))
    }

    pub fn vector<'a>(&mut self, vector: impl Into<Option<&'a Vector>>) -> Result<u64> {
        let Some(vector) = vector.into() else { return Ok(0) };
        let bytes = bytemuck::cast_slice(vector);
        self.get(Key::Vector(vector.as_ptr() as usize), bytes.len(), |stream, to| stream.upload(to, bytes))
    }

    fn slabs(&mut self, names: &[String], stack: Stack, bytes: usize) -> Result<u64> {
        let key = (names.to_vec(), stack.paired);
        if let Some(known) = self.slabs.get(&key) {
            return Ok(known.copy.address);
        }
        let stream = &self.queue.stream;
        let weights: Vec<&Weight> = stack.parts.iter().map(|part| &part.weight).collect();
        let uploaded = self.queue.weights.get(&weights, stack.paired.into(), || {
            let memory = Memory::new(&stream.context, bytes)?;
            stack::upload(stream, memory.address, stack)?;
            Ok(memory)
        })?;
        Ok(self.slabs.entry(key).or_insert(uploaded).copy.address)
    }

    /// The parts' values for each packed row, and `neutral` where they have none. It is null if no part has any.
    fn by_row(&mut self, key: Key, stack: Stack, of: fn(&Linear) -> &Option<Vector>, neutral: f32) -> Result<u64> {
        let rows = stack.groups() * GROUP_ROWS;
        let is_needed = stack.parts.iter().any(|part| of(part).is_some());
        let count = if is_needed { stack.parts[0].weight.matrices.len() * rows } else { 0 };
        self.get(key, 4 * count, |stream, to| {
            let values: Vec<f32> = (0..count).map(|at| stack.value(at, of).unwrap_or(neutral)).collect();
            stream.upload(to, bytemuck::cast_slice(&values))
        })
    }

    pub fn matrix(&mut self, stack: Stack) -> Result<Matrix> {
        let Weight { dtype, cols, ref matrices, .. } = stack.parts[0].weight;
        let names: Vec<String> = stack.parts.iter().map(|part| part.weight.name.clone()).collect();
        let (groups, (slab_bytes, header_bytes)) =
            (matrices.len() * stack.groups(), Format::of(dtype).group_bytes(cols));
        let slabs = self.slabs(&names, stack, groups * (slab_bytes + header_bytes))?;

        let scales = self.by_row(Key::Scales(names.clone(), stack.paired), stack, |part| &part.scales, 1.0)?;
        let bias = self.by_row(Key::Bias(names, stack.paired), stack, |part| &part.bias, 0.0)?;
        let grid = bytemuck::cast_slice(codebook::grid(dtype));
        Ok(Matrix {
            slabs,
            headers: slabs + (groups * slab_bytes) as u64,
            grid: self.get(Key::Grid(dtype), grid.len(), |stream, to| stream.upload(to, grid))?,
            bias,
            scales,
            values: if matches!(dtype, DType::MXFP4 | DType::NVFP4) {
                codebook::MXFP4_VALUES
            } else {
                codebook::IQ4_VALUES
            },
            groups: stack.groups() as u32,
            steps: cols.div_ceil(SLAB_COLUMNS) as u32,
            outputs: stack.outputs() as u32,
            paired: stack.paired.into(),
        })
    }
}
