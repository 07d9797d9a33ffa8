//! LoRA adapters, applied without merging: `y = W x + Σ scale · B (A x)`, where each row has its own scales.
//!
//! All adapters' `A` of one product are stacked, as are their `B`, so any number of adapters costs three more ops.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use crate::error::{Context, Result, bail, ensure};
use crate::gguf::{Gguf, Tensor};
use crate::program::*;
use crate::quant::{self, DType};

/// `factor · up · down`, which is added to one matrix of the model.
#[derive(Clone)]
struct LowRank {
    rank: usize,
    /// `[rank][cols]`; for the embedding, `[token][rank]`.
    down: Vec<f32>,
    /// `[rows][rank]`, times the factor.
    up: Vec<f32>,
}

/// The adapters of a model under construction.
#[derive(Default)]
pub struct Adapters {
    /// For each adapter, its terms by the names of the matrices.
    terms: Vec<BTreeMap<String, LowRank>>,
    applied: HashSet<String>,
    scales: Option<View>,
}

const OTHER_MODEL: &str = "use an adapter that was made for this model";
const EMBEDDING: &str = "token_embd.weight";

/// Columns and rows. A file may leave out a last size of 1.
fn shape(tensor: &Tensor) -> [usize; 2] {
    [tensor.dims[0], tensor.dims[1..].iter().product()]
}

fn read(adapter: &Gguf, model: &Gguf) -> Result<BTreeMap<String, LowRank>> {
    let kind = adapter.opt::<String>("adapter.type")?;
    ensure!(kind.as_deref() == Some("lora"), "it is not a LoRA adapter: convert it with convert_lora_to_gguf.py");
    let own: String = adapter.req("general.architecture")?;
    let wanted: String = model.req("general.architecture")?;
    ensure!(own == wanted, "it is for {own:?} models, and this one is {wanted:?}: {OTHER_MODEL}");
    let is_activated = adapter.metadata().any(|(key, _)| key == "adapter.alora.invocation_tokens");
    ensure!(!is_activated, "it is an activated LoRA, which is not supported");
    let alpha = adapter.opt::<f32>("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);

    let mut terms = BTreeMap::new();
    for tensor in adapter.tensors() {
        let Some((name, half @ ("lora_a" | "lora_b"))) = tensor.name.rsplit_once('.') else {
            bail!("its tensor {} is not part of a low-rank pair: merge the adapter into the model", tensor.name);
        };
        let [down, up] = ["lora_a", "lora_b"].map(|half| adapter.tensor(&format!("{name}.{half}")));
        let (down, up) = down.zip(up).context(|| format!("its tensor {} has no partner", tensor.name))?;
        if half == "lora_b" {
            continue;
        }
        let base = model.tensor(name).context(|| format!("the model has no tensor {name}: {OTHER_MODEL}"))?;
        let is_matrix = base.dims.iter().skip(2).all(|&size| size == 1);
        ensure!(is_matrix, "it adapts the experts in {name}, which is not supported: merge the adapter into the model");
        let [cols, rows] = shape(base);
        let rank = up.dims[0];
        let wanted = if name == EMBEDDING { [[rank, rows], [rank, cols]] } else { [[cols, rank], [rank, rows]] };
        let fits = rank > 0 && [shape(down), shape(up)] == wanted;
        ensure!(
            fits,
            "its pair for {name} is {:?} and {:?}, and the model has {:?}: {OTHER_MODEL}",
            down.dims,
            up.dims,
            base.dims
        );
        let factor = alpha.map_or(1.0, |alpha| alpha / rank as f32);
        let up = up.floats().into_iter().map(|value| factor * value).collect();
        terms.insert(name.to_owned(), LowRank { rank, down: down.floats(), up });
    }
    ensure!(!terms.is_empty(), "it has no tensors");
    Ok(terms)
}

fn linear(name: String, cols: usize, values: &[f32]) -> Linear {
    let mut bytes = Vec::new();
    quant::encode(DType::F16, values, &mut bytes).expect("any floats can be encoded as F16");
    let weight = Weight { name, dtype: DType::F16, rows: values.len() / cols, cols, matrices: vec![bytes.into()] };
    Linear::new(weight)
}

/// Writes a matrix `width` wide into a wider one, from this row and column.
fn place(whole: &mut [f32], stride: usize, [row, column]: [usize; 2], values: &[f32], width: usize) {
    for (to, from) in whole[row * stride..].chunks_mut(stride).zip(values.chunks(width)) {
        to[column..][..width].copy_from_slice(from);
    }
}

impl Adapters {
    /// Each file comes with what to call it in an error.
    pub fn new(files: &[(String, Gguf)], model: &Gguf) -> Result<Self> {
        let read_one = |(name, file): &(String, Gguf)| {
            read(file, model).map_err(|error| error.during(format_args!("cannot use the adapter {name}")))
        };
        Ok(Self { terms: files.iter().map(read_one).collect::<Result<_>>()?, ..Self::default() })
    }

    /// Fails if the model has left a term unused.
    pub fn finish(&self) -> Result<()> {
        match self.terms.iter().flat_map(BTreeMap::keys).find(|name| !self.applied.contains(*name)) {
            Some(name) => bail!("an adapter changes {name}, which cannot be adapted: merge the adapter into the model"),
            None => Ok(()),
        }
    }

    /// The weight `name` is these runs of the rows of `from`.
    pub fn select_rows(&mut self, from: &str, runs: &[Range<usize>], name: &str) {
        self.applied.insert(from.to_owned());
        for terms in &mut self.terms {
            let Some(term) = terms.get(from).cloned() else { continue };
            let up =
                runs.iter().flat_map(|run| &term.up[run.start * term.rank..run.end * term.rank]).copied().collect();
            terms.insert(name.to_owned(), LowRank { up, ..term });
        }
    }

    /// The adapters' scales times `reduced`, which has an equal run of columns for each, and then times `up`.
    fn expand(&mut self, ops: &mut Builder, reduced: View, up: Linear, scale: f32, residual: Option<View>) -> View {
        let factors = self.scales.expect("a model starts with a look-up");
        let x = ops.push(OpKind::Elementwise(Elementwise::Multiply { x: reduced, factors }));
        ops.push(OpKind::Matmul(Matmul { x, norm: None, parts: vec![up], glu: None, scale, residual }))
    }

    /// Adds a look-up, with what the adapters add to it. It comes before any product, so it is also where their scales
    /// enter the program.
    pub fn embed(&mut self, ops: &mut Builder, op: Embed) -> Result<View> {
        let name = op.table.name.clone();
        if !self.terms.is_empty() && self.scales.is_none() {
            self.scales = Some(ops.input(ADAPTER_SCALES, self.terms.len()));
        }
        let terms = self.terms.iter().map(|terms| terms.get(&name).filter(|_| name == EMBEDDING));
        let Some(run) = terms.clone().flatten().map(|term| term.rank).max() else {
            return Ok(ops.push(OpKind::Embed(op)));
        };
        ensure!(op.media.is_none(), "an adapter of the embedding cannot be used with images: give --no-mmproj");
        let ranks = run * self.terms.len();
        let mut down = vec![0.0; op.table.rows * ranks];
        let mut up = vec![0.0; op.table.cols * ranks];
        for (adapter, term) in terms.enumerate().filter_map(|(adapter, term)| Some((adapter, term?))) {
            place(&mut down, ranks, [0, adapter * run], &term.down, term.rank);
            place(&mut up, ranks, [0, adapter * run], &term.up, term.rank);
        }
        let scale = op.scale;
        let base = ops.push(OpKind::Embed(op));
        let reduced = ops.push(OpKind::Embed(Embed::new(linear(format!("{name}.lora_a"), ranks, &down).weight, 1.0)));
        let up = linear(format!("{name}.lora_b"), ranks, &up);
        self.applied.insert(name);
        Ok(self.expand(ops, reduced, up, scale, Some(base)))
    }

    /// Adds a product, with what the adapters add to it.
    pub fn matmul(&mut self, ops: &mut Builder, op: Matmul) -> View {
        // A head that shares the embedding's matrix does not share its adapter.
        let term_of = |adapter: usize, part: &Linear| {
            self.terms[adapter].get(&part.weight.name).filter(|_| part.weight.name != EMBEDDING)
        };
        let ranks_of =
            |adapter: usize| op.parts.iter().filter_map(|part| term_of(adapter, part)).map(|term| term.rank).sum();
        let run: usize = (0..self.terms.len()).map(ranks_of).max().unwrap_or(0);
        if run == 0 {
            return ops.push(OpKind::Matmul(op));
        }
        let ranks = run * self.terms.len();
        let cols = op.x.width;
        let rows: usize = op.parts.iter().map(|part| part.weight.rows).sum();
        let mut down = vec![0.0; ranks * cols];
        let mut up = vec![0.0; rows * ranks];
        for adapter in 0..self.terms.len() {
            let mut first_rank = adapter * run;
            let mut first_row = 0;
            for part in &op.parts {
                if let Some(term) = term_of(adapter, part) {
                    place(&mut down, cols, [first_rank, 0], &term.down, cols);
                    place(&mut up, ranks, [first_row, first_rank], &term.up, term.rank);
                    first_rank += term.rank;
                }
                first_row += part.weight.rows;
            }
        }
        self.applied.extend(op.parts.iter().map(|part| part.weight.name.clone()));

        let name = &op.parts[0].weight.name;
        let down = vec![linear(format!("{name}.lora_a"), cols, &down)];
        let up = linear(format!("{name}.lora_b"), ranks, &up);
        let reduced =
            ops.push(OpKind::Matmul(Matmul { parts: down, glu: None, scale: 1.0, residual: None, ..op.clone() }));
        let residual = Some(self.expand(ops, reduced, up, op.scale, op.residual));
        let Some(glu) = op.glu else { return ops.push(OpKind::Matmul(Matmul { residual, ..op })) };
        assert!(op.residual.is_none() && op.scale == 1.0, "no model scales a gated product or adds to it");
        let [gate, up] = ops.push(OpKind::Matmul(Matmul { residual, glu: None, ..op })).split([rows / 2; 2]);
        ops.push(OpKind::Elementwise(Elementwise::Glu { glu, gate, up }))
    }
}
