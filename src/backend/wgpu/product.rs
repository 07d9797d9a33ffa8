//! The two forms of a product, of which a step runs one: `matvec` for a few rows, and `gemm` for more.

use super::dispatch::{Compiler, LANES, Params, shader};
use super::gpu::{MatrixUnits, WeightRun};
use super::weights;
use crate::backend::step_layout::FEW_ROWS;
use crate::program::{Rows, Step};
use crate::quant::DType;

pub const TILE: usize = 64;
const GEMM_THREADS: usize = 2 * TILE;
const MATVEC_THREADS: usize = 256;
/// A chunk of rounded activations is four planes of 16 bytes.
const ROUNDED_BYTES: usize = 64;

/// What decides a product's grids.
#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: Rows,
    pub cols: usize,
    /// Of one matrix of each of the two weights.
    pub weight_rows: [usize; 2],
    pub is_glu: bool,
    /// The slots of each row, and how many of them read the same input.
    pub top_k: usize,
    pub slots_per_input: usize,
    /// The experts that a route chooses among, if there is one.
    pub routed_experts: Option<usize>,
}

impl Shape {
    /// The workgroups that cover the weights, if one takes so many rows.
    fn groups(&self, each: usize) -> usize {
        let [a, b] = self.weight_rows;
        if self.is_glu { a.div_ceil(each / 2) } else { a.div_ceil(each) + b.div_ceil(each) }
    }

    fn has_few_rows(&self, step: &Step) -> bool {
        step.count(self.rows) <= FEW_ROWS
    }
}

pub fn most_tiles(slots: usize, experts: usize) -> usize {
    slots / TILE + experts.min(slots)
}

/// The share of its threads that have a chunk, over all passes of a team along a row.
pub fn busy_share(cols: usize, team: usize) -> f64 {
    let chunks = cols.div_ceil(32);
    chunks as f64 / chunks.next_multiple_of(team) as f64
}

/// The threads that share a weight row in `matvec`: as many as stay busy, and at least one for each slot.
pub fn team_size(cols: usize) -> usize {
    [32, 16].into_iter().find(|&team| busy_share(cols, team) >= 0.9).unwrap_or(FEW_ROWS)
}

impl Compiler<'_> {
    /// `source` reads the two runs.
    pub fn matvec(&mut self, params: Params, source: &str, runs: [&WeightRun; 2], shape: Shape) {
        let gpu = self.gpu;
        let is_packed = gpu.variants.packed_dot && runs.iter().all(|run| !run.dtype.is_float());
        let rounds_once = is_packed && gpu.variants.round_once;
        // Floats take more room in workgroup memory.
        let most_together = if is_packed { FEW_ROWS } else { FEW_ROWS / 2 };
        let together = if shape.routed_experts.is_some() { 1 } else { most_together };
        let team = team_size(shape.cols);
        let chunks = shape.cols.div_ceil(32);
        let inputs_per_row = shape.top_k / shape.slots_per_input;
        let plane_items = FEW_ROWS * inputs_per_row * chunks;
        let mut params = params
            .int("team", team)
            .int("together", together)
            .int("plane_items", plane_items)
            .size("TOGETHER", most_together)
            .flag("ROUNDS_ONCE", rounds_once);
        if rounds_once {
            params = params.pool(self.rounded_activations(ROUNDED_BYTES * plane_items));
        }
        let bound = self.bind(params).audited();
        let dot = if is_packed { shader!(gpu, "dot_packed") } else { shader!(gpu, "dot_floats") };
        let products = weights::products(gpu, runs);
        let pieces = [source, dot, &products, shader!(gpu, "matmul"), shader!(gpu, "matvec")];
        if rounds_once {
            self.add(&bound, "prepare", &pieces, move |step| {
                let inputs = step.count(shape.rows) * inputs_per_row;
                [(2 * chunks).div_ceil(LANES), inputs, usize::from(shape.has_few_rows(step))]
            });
        }
        self.add(&bound, "main", &pieces, move |step| {
            let slot_groups = step.count(shape.rows).div_ceil(together) * shape.top_k;
            [slot_groups, shape.groups(2 * MATVEC_THREADS / team), usize::from(shape.has_few_rows(step))]
        });
    }

    /// One buffer serves every product, unless a later one needs more.
    fn rounded_activations(&mut self, bytes: usize) -> &wgpu::Buffer {
        self.rounded.take_if(|buffer| buffer.size() < bytes as u64);
        self.rounded.get_or_insert_with(|| self.gpu.buffer(bytes))
    }

    pub fn gemm(&mut self, params: Params, source: &str, runs: [&WeightRun; 2], shape: Shape) {
        let most_rows = if shape.rows == Rows::Outputs { self.limits.max_outputs } else { self.limits.max_rows };
        if most_rows <= FEW_ROWS {
            return;
        }
        let gpu = self.gpu;
        let fits_f16 = runs.iter().all(|run| ![DType::F32, DType::BF16].contains(&run.dtype));
        let (types, tiles) = match gpu.matrix_units.filter(|_| gpu.variants.cooperative && fits_f16) {
            Some(units) => (cooperative_types(units), shader!(gpu, "gemm_cooperative")),
            None if gpu.variants.f16 && fits_f16 => ("alias Stored = f16;".into(), shader!(gpu, "gemm_plain")),
            None => ("alias Stored = f32;".into(), shader!(gpu, "gemm_plain")),
        };
        let pieces = [&types, source, shader!(gpu, "matmul"), tiles, shader!(gpu, "gemm")];
        self.add(&self.bind(params).audited(), "main", &pieces, move |step| {
            let rows = step.count(shape.rows);
            let tiles = match shape.routed_experts {
                Some(experts) => most_tiles(rows * shape.top_k, experts),
                None => shape.top_k * rows.div_ceil(TILE),
            };
            [tiles, shape.groups(TILE), usize::from(!shape.has_few_rows(step))]
        });
    }
}

fn cooperative_types(MatrixUnits { side, widest_subgroup }: MatrixUnits) -> String {
    let squares = (TILE / side).pow(2).div_ceil(GEMM_THREADS.div_ceil(widest_subgroup));
    let matrix = format!("coop_mat{side}x{side}");
    format!(
        "const SIDE = {side}u; const SQUARES = {squares}u;
        alias Inputs = {matrix}<f16, A>; alias Weights = {matrix}<f16, B>; alias Totals = {matrix}<f32, C>;"
    )
}
