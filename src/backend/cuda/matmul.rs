//! The ops that read weights, and the choice among the kernels of kernels/matmul.cu.

use super::driver::{MAX_SHARED, Module, module};
use super::gemm_wide::PEAK;
use super::lower::{Lowering, ROWS, threads_for};
use super::params::{self, Batch, Bundle, Division, Job, Matrix, Mix, Output, arguments};
use super::repack::{Format, SLAB_COLUMNS};
use super::resources::Scratch;
use super::stack::Stack;
use super::tuning::Knob;
use crate::backend::step_layout::FEW_ROWS;
use crate::error::Result;
use crate::program::{Elementwise, Embed, ExpertUnit, Experts, Glu, HeadMatmul, Linear, Lookup, Matmul, OpKind};
use crate::quant::DType;

pub const EXPERTS: Module = module!("experts");
/// The types that have `matvec_route`.
const BESIDE_ROUTER: [DType; 7] = {
    use DType::*;
    [F32, F16, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K]
};
/// Tokens that a block serves.
const SKINNY_TOKENS: usize = 16;
const GEMM_TOKENS: usize = 64;
/// Shared memory in which a warp leaves one token's sums.
const TOKEN_SUMS_BYTES: usize = 4 * 36;
/// Shared memory for `gemm`'s three stages of activations.
const GEMM_STAGES_BYTES: usize = 3 * GEMM_TOKENS * SLAB_COLUMNS * 2;
/// Shared memory for one row's sums of an item of `matvec`.
const ITEM_BYTES: usize = 32;
/// The most items in a `matvec` block.
const MATVEC_ITEMS: usize = 768;
/// A block takes no further row of activations if that would leave it room for fewer items.
const LEAST_MATVEC_ITEMS: usize = 128;

fn module_of(dtype: DType) -> Module {
    macro_rules! by_name {
        ($($name:ident)+) => { match dtype { $(DType::$name => module!("matmul_", stringify!($name))),+ } };
    }
    by_name!(F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S
        IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 Q2_0)
}

/// Rows of activations on their way into one or more matrices.
struct Input {
    x: params::View,
    norm: params::Rms,
    rows: usize,
    /// The most rows in any step.
    max_rows: usize,
    /// How many products each row has: with experts, one for each of its choices.
    share: usize,
    /// How the scratch memory holds these rows, once it does.
    prepared: Option<Order>,
}

/// Which expert each product uses.
#[derive(Default)]
struct Routing {
    route: params::View,
    /// Whether every row uses every expert, in order.
    is_by_head: bool,
    experts: usize,
    bundles: u64,
    order: u64,
    /// The size of the bundles that have been made.
    bundled: Option<usize>,
    /// The sum of the results, which a `matvec` takes if it can.
    mix: Option<Mix>,
}

/// One matrix's part of a `matvec` launch.
struct MatvecPortion {
    job: Job,
    blocks: usize,
    warps: usize,
    shared: usize,
}

/// A router's part of a launch.
pub struct RouterPortion {
    pub job: params::RouterJob,
    pub blocks: usize,
    pub warps: usize,
    pub shared: usize,
}

/// How `prepare` orders a row. Its twin is in kernels/rows.cu.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    F32Pieces,
    F16Pieces,
    F16Pairs,
}

/// How a `matvec` launch divides its rows of activations.
#[derive(Clone, Copy)]
struct MatvecRows {
    all: usize,
    /// Those that share a block, and so one read of the weights.
    together: usize,
    /// As in [`Input`].
    share: usize,
}

impl MatvecRows {
    /// As many together as shared memory holds.
    fn dense(dtype: DType, steps: usize, all: usize) -> Self {
        // A gate's group and its up projection's have at most an item for each slab.
        let row_bytes = staged_bytes(dtype, steps) + ITEM_BYTES * LEAST_MATVEC_ITEMS.max(2 * steps);
        let batches = all.div_ceil(MAX_SHARED / row_bytes);
        Self { all, together: all.div_ceil(batches), share: 1 }
    }

    fn batches(self) -> usize {
        self.all.div_ceil(self.together)
    }
}

impl Routing {
    /// No choices make more bundles than this.
    fn max_bundles(&self, choices: usize, size: usize) -> usize {
        choices.min(choices / size + self.experts)
    }
}

impl Lowering<'_> {
    pub fn embed(&mut self, op: &Embed) -> Result<()> {
        let table = self.resources.matrix(Stack { parts: &[&Linear::new(op.table.clone())], paired: false })?;
        let indices = match op.index {
            Lookup::Token => self.layout.word(self.shape.tokens_at()),
            Lookup::Position(axis) => self.layout.word(self.shape.positions_at(axis)),
            Lookup::Listed(list) => self.table_rows(list, op.table.rows)?,
        };
        let units = op.table.cols.div_ceil(32);
        let arguments = arguments![table, indices, params::View::dense(self.out.data, op.table.cols), op.scale];
        let grid = [self.rows * op.lookups(), units.div_ceil(128), 1];
        self.launch((module_of(op.table.dtype), "embed"), grid, threads_for(units, 128), 0, arguments)?;
        let Some(media) = op.media.filter(|_| self.shape.has_media) else { return Ok(()) };
        self.fill("take_media", arguments![self.out, self.layout.view(media), self.layout.word(self.shape.media_at())])
    }

    pub fn matmul(&mut self, op: &Matmul) -> Result<()> {
        self.matmul_into(op, self.out)
    }

    fn output(&self, op: &Matmul, out: params::View) -> Output {
        Output { residual: self.layout.view(op.residual), scale: op.scale, ..plain(out) }
    }

    pub fn matmul_into(&mut self, op: &Matmul, out: params::View) -> Result<()> {
        let (x, norm) = self.normed(op.x, op.norm.as_ref())?;
        let mut input = Input { norm, ..self.input(x, 1, 1) };
        let output = self.output(op, out);
        let parts: Vec<&Linear> = op.parts.iter().collect();
        if let Some(glu) = op.glu {
            return self.gated(&parts, glu, &mut input, &mut Routing::default(), output);
        }
        let mut column = 0;
        let mut products = Vec::new();
        for parts in parts.chunk_by(|a, b| a.weight.dtype == b.weight.dtype) {
            let output = Output { out: output.out.skip(column), residual: output.residual.skip(column), ..output };
            products.push((Stack { parts, paired: false }, output));
            column += parts.iter().map(|part| part.weight.rows).sum::<usize>();
        }
        if let [first, second] = products[..]
            && (first.0.dtype(), second.0.dtype()) == (DType::Q4_K, DType::Q6_K)
            && self.rows <= FEW_ROWS
            && fits_matvec(DType::Q6_K, op.x.width.div_ceil(SLAB_COLUMNS))
        {
            return self.matvec_pair([first, second], &input);
        }
        products
            .into_iter()
            .try_for_each(|(stack, output)| self.product(stack, &mut input, &mut Routing::default(), output))
    }

    /// Launches a GLU's two products together with a router, or says that it cannot.
    pub fn matvec_beside_router(&mut self, op: &Matmul, out: params::View, router: &RouterPortion) -> Result<bool> {
        let (Some(glu), [gate, up]) = (op.glu, &op.parts[..]) else { return Ok(false) };
        let dtype = gate.weight.dtype;
        let steps = op.x.width.div_ceil(SLAB_COLUMNS);
        if up.weight.dtype != dtype || !BESIDE_ROUTER.contains(&dtype) || !fits_matvec(dtype, steps) {
            return Ok(false);
        }
        let matrix = self.resources.matrix(Stack { parts: &[gate, up], paired: true })?;
        self.announce(Some(&matrix));
        let rows = MatvecRows::dense(dtype, steps, self.rows);
        let left = self.matvec_blocks().saturating_sub(router.blocks).max(self.matvec_blocks() / 2);
        let output = Output { glu: glu.into(), ..self.output(op, out) };
        let mut own = self.divide(dtype, matrix, output, rows, (left / rows.batches()).max(1));
        own.job.division.first_block = router.blocks as u32;
        let (x, norm) = self.normed(op.x, op.norm.as_ref())?;
        self.launch(
            (module_of(dtype), "matvec_route"),
            [router.blocks + own.blocks, rows.batches(), 1],
            32 * own.warps.max(router.warps),
            own.shared.max(router.shared),
            arguments![own.job, x, norm, router.job],
        )?;
        self.look_ahead();
        Ok(true)
    }

    /// For at most so many choices in a step.
    fn routing(&mut self, route: params::View, experts: usize, choices: usize) -> Result<Routing> {
        let mut routing = Routing { route, experts, ..Routing::default() };
        let bundles = routing.max_bundles(choices, SKINNY_TOKENS);
        routing.bundles = self.resources.scratch(Scratch::Bundles, bundles * size_of::<Bundle>())?;
        routing.order = self.resources.scratch(Scratch::Order, 4 * choices)?;
        Ok(routing)
    }

    /// Heads are experts that every row has chosen.
    pub fn head_matmul(&mut self, op: &HeadMatmul) -> Result<()> {
        let heads = op.heads();
        let weight = &op.stack.weight;
        let route = params::View { data: self.resources.indices(heads)?, stride: 0, width: 2 * heads as u32 };
        let mut routing = Routing { is_by_head: true, ..self.routing(route, heads, self.max_rows * heads)? };
        let x = params::View { stride: op.stride() as u32, ..self.layout.view(op.x.columns(op.first, weight.cols)) };
        let out = plain(params::View::dense(self.out.data, weight.rows));
        self.product(Stack { parts: &[&op.stack], paired: false }, &mut self.input(x, heads, 1), &mut routing, out)
    }

    pub fn experts(&mut self, op: &Experts) -> Result<()> {
        let top_k = op.top_k();
        let route = self.layout.view(op.route);
        let choices = self.max_rows * top_k;
        let mut routing = self.routing(route, op.down.weight.matrices.len(), choices)?;
        let mut by_choice =
            |kind, width| self.resources.scratch(kind, 4 * choices * width).map(|at| params::View::dense(at, width));
        let hidden = by_choice(Scratch::Hidden, op.up.weight.rows)?;
        let results = by_choice(Scratch::ExpertResults, op.down.weight.rows)?;

        let (x, norm) = self.normed(op.x, None)?;
        let mut input = Input { norm, ..self.input(x, 1, top_k) };
        match op.unit {
            ExpertUnit::Gated(ref gate, glu) => {
                self.gated(&[gate, &op.up], glu, &mut input, &mut routing, plain(hidden))?;
            }
            ExpertUnit::Plain(activation) => {
                self.product(Stack { parts: &[&op.up], paired: false }, &mut input, &mut routing, plain(hidden))?;
                let arguments = arguments![hidden, hidden, activation as u32];
                self.fill_rows("activate", self.rows * top_k, op.up.weight.rows, arguments)?;
            }
        }
        let down = Stack { parts: &[&op.down], paired: false };
        routing.mix = Some(self.mix(op, down.groups())?);
        self.product(down, &mut self.input(hidden, top_k, 1), &mut routing, plain(results))?;
        let Some(mix) = routing.mix else { return Ok(()) };
        let width = op.down.weight.rows;
        let grid = [self.rows, width.div_ceil(256), 1];
        self.launch((EXPERTS, "mix_experts"), grid, threads_for(width, 256), 0, arguments![mix, results, route])
    }

    /// A `matvec` has at most a block for each of the down projection's `groups`.
    fn mix(&mut self, op: &Experts, groups: usize) -> Result<Mix> {
        let layout = self.layout;
        let arrivals = self.resources.counters(FEW_ROWS * groups)?;
        let mix = Mix { out: self.out, arrivals, scale: op.scale, ..Mix::default() };
        Ok(match op.residual.and_then(|residual| self.put_off_writer(residual)).map(|op| &op.kind) {
            Some(&OpKind::Elementwise(Elementwise::GatedAdd { base, x, gate })) => {
                Mix { residual: layout.view(base), shared: layout.view(x), gate: layout.view(gate), ..mix }
            }
            _ => Mix { residual: layout.view(op.residual), ..mix },
        })
    }

    /// `each` rows of `x` for every row of the op.
    fn input(&self, x: params::View, each: usize, share: usize) -> Input {
        let rows = self.rows * each;
        let max_rows = self.max_rows * each;
        Input { x, norm: params::Rms::default(), rows, max_rows, share, prepared: None }
    }

    fn gated(
        &mut self,
        parts: &[&Linear],
        glu: Glu,
        input: &mut Input,
        routing: &mut Routing,
        output: Output,
    ) -> Result<()> {
        let paired = Stack::pairs(parts[0], parts[1]);
        if !paired {
            self.product(Stack { parts: &parts[..1], paired }, input, routing, plain(output.out))?;
        }
        let rest = Stack { parts: &parts[usize::from(!paired)..], paired };
        self.product(rest, input, routing, Output { glu: glu.into(), ..output })
    }

    fn product(&mut self, stack: Stack, input: &mut Input, routing: &mut Routing, output: Output) -> Result<()> {
        let dtype = stack.dtype();
        let matrix = self.resources.matrix(stack)?;
        let steps = matrix.steps as usize;
        let tokens = input.rows * input.share;
        let as_f32 = dtype == DType::F32;
        let row_bytes = steps * SLAB_COLUMNS * if as_f32 { 4 } else { 2 };
        let x = self.resources.scratch(Scratch::Prepared, input.max_rows * row_bytes)?;
        let factors = self.resources.scratch(Scratch::Factors, 4 * input.max_rows)?;

        let wide = if routing.experts == 0 { self.wide_kernel(dtype)? } else { None };

        // With so few choices that they seldom share an expert, nothing is gained by sorting them.
        let alone = self.rows <= FEW_ROWS || 2 * tokens <= routing.experts;
        self.announce((routing.experts == 0).then_some(&matrix));
        if alone && fits_matvec(dtype, steps) {
            let rows = match routing.experts {
                0 => MatvecRows::dense(dtype, steps, tokens),
                _ => MatvecRows { all: tokens, together: 1, share: input.share },
            };
            let wave = (self.matvec_blocks() / rows.batches()).max(1);
            let MatvecPortion { job, blocks, warps, shared } = self.divide(dtype, matrix, output, rows, wave);
            let mix = routing.mix.take_if(|_| self.rows <= FEW_ROWS).unwrap_or_default();
            let arguments = arguments![job, input.x, input.norm, routing.route, mix];
            self.launch((module_of(dtype), "matvec"), [blocks, rows.batches(), 1], 32 * warps, shared, arguments)?;
            self.look_ahead();
            return Ok(());
        }

        let row_tiles = (matrix.groups as usize).div_ceil(4);
        let use_gemm = !as_f32 && self.gemm_pays(tokens, routing.experts, row_tiles, steps);
        let wide = wide.filter(|_| use_gemm && tokens > GEMM_TOKENS);
        let (order, peak) = match wide {
            Some(wide) => (Order::F16Pairs, wide.peak),
            None => (if as_f32 { Order::F32Pieces } else { Order::F16Pieces }, PEAK),
        };
        if input.prepared.replace(order) != Some(order) {
            let arguments = arguments![input.x, input.norm, x, factors, matrix.steps, order as u32, peak];
            let threads = (32 * steps).min(if input.rows > self.card().multiprocessors { 256 } else { 1024 });
            self.launch((ROWS, "prepare"), [input.rows, 1, 1], threads, 0, arguments)?;
        }
        let token_tiles = self.bundle(routing, tokens, if use_gemm { GEMM_TOKENS } else { SKINNY_TOKENS })?;
        let Routing { bundles, order, .. } = *routing;
        let batch = Batch { x, factors, bundles, order, tokens: tokens as u32, share: input.share as u32 };
        if let Some(wide) = wide {
            return self.gemm_wide(wide, matrix, batch, output);
        }
        let multiprocessors = self.card().multiprocessors;
        let (kernel, blocks, warps, shared) = if use_gemm {
            // Larger blocks read the activations less often, but there must be about one for each multiprocessor.
            let large = 10 * token_tiles * (row_tiles / 8) >= 9 * multiprocessors;
            let warps = if large { self.layout.tuning[Knob::GemmWarps] } else { 4 };
            ("gemm", row_tiles.div_ceil(warps), warps, GEMM_STAGES_BYTES.max(warps * GEMM_TOKENS * TOKEN_SUMS_BYTES))
        } else {
            // Enough warps to fill the card, each with an equal share of the columns.
            let most = (self.layout.tuning[Knob::SkinnyWarps] * multiprocessors)
                .div_ceil(token_tiles * row_tiles)
                .next_power_of_two()
                .clamp(4, if matches!(dtype, DType::F16 | DType::BF16) { 8 } else { 16 });
            let warps = steps.div_ceil(steps.div_ceil(most));
            ("skinny", row_tiles, warps, warps * SKINNY_TOKENS * TOKEN_SUMS_BYTES)
        };
        let arguments = arguments![matrix, batch, output];
        self.launch((module_of(dtype), kernel), [token_tiles, blocks, 1], 32 * warps, shared, arguments)?;
        if !use_gemm {
            self.look_ahead();
        }
        Ok(())
    }

    /// The `matvec` blocks that the card runs at once.
    fn matvec_blocks(&self) -> usize {
        self.card().multiprocessors * self.layout.tuning[Knob::MatvecBlocks]
    }

    /// The most warps that one of them has.
    pub fn matvec_warps(&self) -> usize {
        self.layout.tuning.share_of(32) / self.layout.tuning[Knob::MatvecBlocks]
    }

    /// Two matrices in one launch, with blocks in proportion to their bytes.
    fn matvec_pair(&mut self, products: [(Stack, Output); 2], input: &Input) -> Result<()> {
        let matrices = [self.resources.matrix(products[0].0)?, self.resources.matrix(products[1].0)?];
        self.announce(Some(&matrices[0]));
        let rows = MatvecRows::dense(products[0].0.dtype(), matrices[0].steps as usize, input.rows);
        let bytes = matrices.map(|matrix| (matrix.headers - matrix.slabs) as usize);
        let all = (self.matvec_blocks() / rows.batches()).max(1);
        let own = (all * bytes[0] / (bytes[0] + bytes[1])).max(1);
        let [first, mut second] = [(0, own), (1, (all - own).max(1))]
            .map(|(i, wave)| self.divide(products[i].0.dtype(), matrices[i], products[i].1, rows, wave));
        second.job.division.first_block = first.blocks as u32;
        let grid = [first.blocks + second.blocks, rows.batches(), 1];
        let warps = first.warps.max(second.warps);
        let arguments = arguments![first.job, second.job, input.x, input.norm];
        let kernel = (module_of(products[0].0.dtype()), "matvec_pair");
        self.launch(kernel, grid, 32 * warps, first.shared.max(second.shared), arguments)?;
        self.look_ahead();
        Ok(())
    }

    /// Divides a matrix among whole waves of `matvec` blocks.
    fn divide(&self, dtype: DType, matrix: Matrix, output: Output, rows: MatvecRows, wave: usize) -> MatvecPortion {
        // Slabs in an item, as in the kernel.
        let depth = match Format::of(dtype).record {
            ..=24 => 4,
            25..=34 => 2,
            _ => 1,
        };
        let steps = matrix.steps as usize;
        let chunks = matrix.steps.div_ceil(depth);
        // A gate's group and its up projection's stay together.
        let units = (matrix.groups >> matrix.paired) as usize;
        let items_each = (chunks << matrix.paired) as usize;
        let staged = staged_bytes(dtype, steps);
        let most_items = MATVEC_ITEMS.min((MAX_SHARED / rows.together - staged) / ITEM_BYTES);
        let blocks = units.div_ceil(most_items / items_each).next_multiple_of(wave).min(units);
        let items = units.div_ceil(blocks) * items_each;
        let division = Division {
            each: (units / blocks) as u32,
            longer: (units % blocks) as u32,
            chunks,
            inverse_chunks: (1_u32 << 16).div_ceil(chunks),
            share: rows.share as u32,
            first_block: 0,
            rows: rows.together as u32,
            all_rows: rows.all as u32,
        };
        // Enough warps to stage the rows in a few turns, too.
        let warps = items.max(rows.together * steps / 2).min(self.matvec_warps());
        MatvecPortion {
            job: Job { matrix, output, division },
            blocks,
            warps,
            shared: rows.together * (staged + ITEM_BYTES * items),
        }
    }

    /// `gemm` wastes tensor-core work on a part-filled tile, and cannot divide long rows among idle multiprocessors.
    fn gemm_pays(&self, tokens: usize, experts: usize, row_tiles: usize, steps: usize) -> bool {
        if experts > 0 {
            return 4 * tokens >= 3 * SKINNY_TOKENS * experts;
        }
        let warps = tokens.div_ceil(GEMM_TOKENS) * row_tiles;
        tokens > 2 * SKINNY_TOKENS
            && (steps <= 8 || warps >= self.layout.tuning[Knob::GemmFrom] * self.card().multiprocessors)
    }

    /// Cuts the tokens into bundles of `size`, and returns how many blocks that may take.
    fn bundle(&mut self, routing: &mut Routing, tokens: usize, size: usize) -> Result<usize> {
        if routing.experts == 0 {
            return Ok(tokens.div_ceil(size));
        }
        if routing.is_by_head {
            let Routing { order, bundles, experts: heads, .. } = *routing;
            let arguments = arguments![order, bundles, self.rows as u32, size as u32];
            self.launch((EXPERTS, "bundle_heads"), [heads, 1, 1], threads_for(self.rows, 1024), 0, arguments)?;
            return Ok(heads * self.rows.div_ceil(size));
        }
        let capacity = routing.max_bundles(tokens, size);
        if routing.bundled.replace(size) != Some(size) {
            let Routing { route, order, bundles, experts, .. } = *routing;
            let arguments = arguments![route, order, bundles, tokens as u32, size as u32, capacity as u32];
            self.launch((EXPERTS, "bundle_choices"), [1; 3], threads_for(experts.max(tokens), 1024), 0, arguments)?;
        }
        Ok(capacity)
    }
}

/// Shared memory for one of `matvec`'s rows of activations, and for the sum of squares of each slab of it.
fn staged_bytes(dtype: DType, steps: usize) -> usize {
    let pieces = if dtype.is_float() { 9 } else { 3 };
    steps * (4 * 16 * pieces + 4)
}

fn fits_matvec(dtype: DType, steps: usize) -> bool {
    staged_bytes(dtype, steps) + ITEM_BYTES * MATVEC_ITEMS <= MAX_SHARED
}

fn plain(out: params::View) -> Output {
    Output { out, scale: 1.0, ..Output::default() }
}
