//! Plain scalar Rust: the specification that every other backend is tested against.
//!
//! Sums are taken in f64 and rows never influence each other, so a result does not depend on the batch's shape.

mod attend;
mod compress;
mod conv;
mod elementwise;
mod experts;
mod matmul;
mod ngrams;
mod norm;
mod rope_store;
mod scan;
mod select_blocks;
mod store_blocks;
mod streams;

use std::collections::HashMap;
use std::sync::Arc;

use super::results::Synchronous;
use super::{Backend, Device, DeviceInfo, Limits, Results, Summary, Ticket};
use crate::error::Result;
use crate::program::*;
use crate::quant::{self, DType};

pub struct Reference {
    info: DeviceInfo,
    rounds_to_bf16: bool,
}

impl Reference {
    pub fn new() -> Self {
        let description = "plain scalar code, for tests".into();
        Self { info: DeviceInfo { id: "reference".into(), description, hardware: false }, rounds_to_bf16: false }
    }

    /// The one to hold a device to.
    pub fn of(device: &dyn Device) -> Self {
        Self { rounds_to_bf16: device.rounds_to_bf16(), ..Self::new() }
    }
}

impl Device for Reference {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let pools = Pools { spec: program.cache.clone(), types: limits.cache_type, pages: HashMap::new() };
        Ok(Box::new(Loaded {
            program: program.clone(),
            rounds_to_bf16: self.rounds_to_bf16,
            pools,
            logits: Vec::new(),
            tickets: Synchronous::default(),
        }))
    }
}

struct Loaded {
    program: Program,
    rounds_to_bf16: bool,
    pools: Pools,
    logits: Vec<f32>,
    tickets: Synchronous,
}

/// The buffers written so far in a step.
struct Activations<'a> {
    program: &'a Program,
    rounds_to_bf16: bool,
    buffers: Vec<Vec<f32>>,
}

impl Activations<'_> {
    fn row(&self, view: View, row: usize) -> &[f32] {
        &self.buffers[view.buffer.0][row * self.program.buffer(view.buffer).width + view.offset..][..view.width]
    }

    /// `residual + scale * y`
    fn add(&self, mut y: Vec<f32>, scale: f32, residual: Option<View>, row: usize) -> Vec<f32> {
        for (column, y) in y.iter_mut().enumerate() {
            *y = residual.map_or(0.0, |view| self.row(view, row)[column]) + scale * *y;
        }
        y
    }
}

/// Pages in their portable form, made when first touched.
struct Pools {
    spec: CacheSpec,
    types: CacheType,
    pages: HashMap<(usize, PageId), Vec<u8>>,
}

/// Keys or values, as an index into `CacheSpec::layer_bytes`.
#[derive(Clone, Copy)]
enum Half {
    K = 0,
    V = 1,
}

impl Pools {
    fn page(&mut self, group: usize, page: PageId) -> &mut [u8] {
        self.pages.entry((group, page)).or_insert_with(|| vec![0; self.spec.page_bytes(group, self.types)])
    }

    /// One head's key or value in one cell, or in a compressed layer the entry that goes with that cell.
    fn cell(&mut self, span: &Span, layer: usize, half: Half, head: usize, cell: usize) -> (DType, &mut [u8]) {
        let shape @ KvLayer { group, head_dim, .. } = self.spec.layers[layer];
        let dtype = shape.dtypes(self.types)[half as usize];
        let length = dtype.row_bytes(head_dim);
        let start = self.spec.layer_bytes(layer, self.types)[half as usize].start;
        let page = self.page(group, span.tables[group].page_of(cell));
        let entry = (head * PAGE_CELLS + cell % PAGE_CELLS) / shape.entry_cells();
        (dtype, &mut page[start + entry * length..][..length])
    }

    fn read(&mut self, span: &Span, layer: usize, half: Half, head: usize, cell: usize) -> Vec<f32> {
        let head_dim = self.spec.layers[layer].head_dim;
        let (dtype, bytes) = self.cell(span, layer, half, head, cell);
        decode(dtype, bytes, head_dim)
    }

    /// A block's entry in a compressed layer.
    fn entry(&mut self, span: &Span, layer: usize, block: usize) -> Vec<f32> {
        self.read(span, layer, Half::K, 0, (block + 1) * self.spec.layers[layer].block - 1)
    }

    /// Runs `update` on a span's recurrent state, between its two slots.
    fn with_state(&mut self, span: &Span, state: usize, update: impl FnOnce(&mut [f32])) {
        let group = self.spec.recurrent_group().expect("a program with states has a recurrent group");
        let slots = span.state.expect("a span of a recurrent program has state slots");
        let floats = self.spec.state_floats(state);
        let bytes = floats.start * 4..floats.end * 4;
        let mut values = vec![0.0; floats.len()];
        if let Some(from) = slots.from {
            quant::decode(DType::F32, &self.page(group, from)[bytes.clone()], &mut values);
        }
        update(&mut values);
        self.page(group, slots.to)[bytes].copy_from_slice(bytemuck::cast_slice(&values));
    }
}

fn decode(dtype: DType, bytes: &[u8], length: usize) -> Vec<f32> {
    let mut values = vec![0.0; length];
    quant::decode(dtype, bytes, &mut values);
    values
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// Rows that the step leaves out are NaN.
fn input(op: &Input, step: &Step) -> Result<Vec<f32>> {
    let mut values = vec![f32::NAN; step.tokens.len() * op.width];
    for given in step.inputs.iter().filter(|given| given.name == op.name) {
        values[given.first_row * op.width..][..given.rows.floats()].copy_from_slice(&given.rows.to_host()?);
    }
    Ok(values)
}

fn summary(logits: &[f32], step: &Step, output: usize) -> Summary {
    if let Some(sampling) = step.samplings.get(output) {
        return Summary::of_drawn(sampling.token(logits));
    }
    let best = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
    let total: f64 = logits.iter().map(|logit| f64::from(logit - logits[best]).exp()).sum();
    let log_total = logits[best] + total.ln() as f32;
    let scored = step.want(output).scored().map_or(0, |token| token.0 as usize);
    Summary { best: best as u32, log_total, score: logits[scored] - log_total }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let step = &*self.tickets.begin(step, &self.logits)?;
        let program = &self.program;
        let pools = &mut self.pools;
        let mut x = Activations {
            rounds_to_bf16: self.rounds_to_bf16,
            program,
            buffers: vec![Vec::new(); program.buffers.len()],
        };
        let of_outputs = step.of_outputs();
        for op in &program.ops {
            let rows = 0..step.count(program.rows(op));
            let step = if program.attends_on_outputs(op) { &of_outputs } else { step };
            let spans = step.spans.iter();
            let out: Vec<Vec<f32>> = match &op.kind {
                OpKind::Embed(op) => rows.map(|row| matmul::embed(op, &x, step, row)).collect(),
                OpKind::Input(op) => vec![input(op, step)?],
                OpKind::SelfAttend(op) => spans.flat_map(|span| attend::within(op, &x, step, span)).collect(),
                OpKind::Norm(op) => rows.map(|row| norm::run(op, &x, row)).collect(),
                OpKind::Matmul(op) => matmul::run(op, &x, rows.len()),
                OpKind::HeadMatmul(op) => matmul::by_head(op, &x, rows.len()),
                OpKind::RopeStore(op) => rope_store::run(op, &x, step, pools)?,
                OpKind::Attend(op) => spans.flat_map(|span| attend::run(op, &x, span, pools)).collect(),
                OpKind::Conv(op) => spans.flat_map(|span| conv::run(op, &x, span, pools)).collect(),
                OpKind::Scan(op) => spans.flat_map(|span| scan::run(op, &x, span, pools)).collect(),
                OpKind::Route(op) => rows.map(|row| experts::route(op, &x, row)).collect(),
                OpKind::Experts(op) => rows.map(|row| experts::run(op, &x, row)).collect(),
                OpKind::GatherRows(view) => step.outputs.iter().map(|&row| x.row(*view, row as usize).into()).collect(),
                OpKind::Elementwise(op) => rows.map(|row| elementwise::run(op, &x, row)).collect(),
                OpKind::Streams(op) => rows.map(|row| streams::run(op, &x, row)).collect(),
                OpKind::Ngrams(op) => spans.flat_map(|span| ngrams::run(op, &x, span, pools)).collect(),
                OpKind::Compress(op) => spans.flat_map(|span| compress::run(op, &x, span, pools)).collect(),
                OpKind::StoreBlocks(op) => store_blocks::run(op, &x, step, pools)?,
                OpKind::SelectBlocks(op) => spans.flat_map(|span| select_blocks::run(op, &x, span, pools)).collect(),
            };
            x.buffers[op.out.0] = out.concat();
        }
        let mut hidden: Vec<Arc<dyn RowBlock>> = Vec::new();
        for HiddenRows { name, rows } in &step.hidden {
            let buffer = program.hidden_output(name)?;
            let width = program.buffer(buffer).width;
            hidden.push(Arc::new(x.buffers[buffer.0][rows.start * width..rows.end * width].to_vec()));
        }
        self.logits = x.buffers.swap_remove(program.output.0);
        let summarised = self.logits.chunks(program.output_width()).enumerate().filter(|_| step.wants_summaries());
        let summaries = summarised.map(|(output, logits)| summary(logits, step, output)).collect();
        self.tickets.end(summaries, hidden)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        Ok(self.tickets.redeem(ticket, &mut self.logits))
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        let bytes = self.pools.page(group, from).to_vec();
        self.write_pages(group, &[to], &bytes)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        let size = self.pools.spec.page_bytes(group, self.pools.types);
        for (&id, out) in pages.iter().zip(out.chunks_mut(size)) {
            out.copy_from_slice(self.pools.page(group, id));
        }
        Ok(())
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        let size = self.pools.spec.page_bytes(group, self.pools.types);
        for (&id, data) in pages.iter().zip(data.chunks(size)) {
            self.pools.page(group, id).copy_from_slice(data);
        }
        Ok(())
    }
}
