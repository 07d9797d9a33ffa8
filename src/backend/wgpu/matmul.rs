//! The ops that read weights: embedding, dense products and experts.

use std::ops::Range;

use super::dispatch::{ArenaView, Compiler, LANES, Params, shader};
use super::gpu::WeightRun;
use super::product::{Shape, most_tiles};
use super::weights::{self, rows_per_run};
use crate::backend::step_layout::FEW_ROWS;
use crate::error::Result;
use crate::program::{
    Activation, BufferId, Embed, ExpertUnit, Experts, Glu, HeadMatmul, Linear, Lookup, Matmul, Rms, Rows, Step, Vector,
};

/// All of a product but its weights.
#[derive(Clone, Copy)]
struct Product<'a> {
    x: ArenaView,
    out: ArenaView,
    rows: Rows,
    norm: Option<&'a Rms>,
    glu: Option<Glu>,
    scale: f32,
    residual: Option<ArenaView>,
    routing: Option<Routing>,
}

#[derive(Clone, Copy)]
struct Routing {
    /// Without one, every row uses every expert, in order.
    route: Option<ArenaView>,
    top_k: usize,
    experts: usize,
    /// How many slots read one row of the input.
    slots_per_input: usize,
    order: usize,
    tiles: usize,
}

/// Some rows of a [`Linear`].
struct LinearRun {
    run: WeightRun,
    scales: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
}

/// The matrices that a run of a stack holds, where each has so many rows.
fn matrices_in(run: &WeightRun, rows: usize) -> Range<usize> {
    run.rows.start / rows..run.rows.end / rows
}

/// The floats of hidden values, results, order and tiles that an experts op needs for so many rows.
pub fn experts_scratch(op: &Experts, rows: usize) -> [usize; 4] {
    let slots = rows * op.top_k();
    [
        slots * op.up.weight.rows,
        slots * op.down.weight.rows,
        slots,
        1 + 3 * most_tiles(slots, op.up.weight.matrices.len()),
    ]
}

impl Compiler<'_> {
    pub fn embed(&mut self, op: &Embed, out: BufferId) -> Result<()> {
        let cols = op.table.cols;
        let lookups = op.lookups();
        let (indices, list) = match op.index {
            Lookup::Token => (0, None),
            Lookup::Position(axis) => (1 + axis, None),
            Lookup::Listed(list) => (0, Some(list)),
        };
        for run in self.upload(&[&op.table], rows_per_run(self.gpu, &op.table))? {
            let params = self
                .params(out)
                .int("first_row", run.rows.start)
                .int("rows", run.rows.len())
                .float("scale", op.scale)
                .view("list", self.places(list))
                .int("all_rows", op.table.rows)
                .int("indices", indices);
            let (params, source) = weights::read(self.gpu, params, [&run, &run], cols);
            let grid = move |step: &Step| [cols.div_ceil(32 * LANES), step.tokens.len(), lookups];
            self.add(&self.bind(params), "main", &[&source, shader!(self.gpu, "embed")], grid);
        }
        if let Some(media) = op.media {
            self.take_media(media, out);
        }
        Ok(())
    }

    /// Parts of one type, in runs of `each` rows.
    fn runs(&mut self, parts: &[&Linear], each: usize) -> Result<Vec<LinearRun>> {
        let by_row = |of: fn(&Linear) -> &Option<Vector>, neutral: f32| {
            let none = |part: &Linear| vec![neutral; part.weight.rows * part.weight.matrices.len()];
            let all = parts.iter().flat_map(|part| of(part).as_deref().map_or_else(|| none(part), <[f32]>::to_vec));
            parts.iter().any(|part| of(part).is_some()).then(|| all.collect::<Vec<f32>>())
        };
        let vectors = [by_row(|part| &part.scales, 1.0), by_row(|part| &part.bias, 0.0)];
        let runs = self.upload(&parts.iter().map(|part| &part.weight).collect::<Vec<_>>(), each)?;
        let with_vectors = |run: WeightRun| {
            let [scales, bias] = vectors.each_ref().map(|all| Some(all.as_ref()?[run.rows.clone()].to_vec()));
            LinearRun { run, scales, bias }
        };
        Ok(runs.into_iter().map(with_vectors).collect())
    }

    /// Gate and up, cut at the same rows.
    fn pairs(&mut self, gate: &Linear, up: &Linear) -> Result<Vec<(LinearRun, LinearRun)>> {
        let each = rows_per_run(self.gpu, &gate.weight).min(rows_per_run(self.gpu, &up.weight));
        Ok(self.runs(&[gate], each)?.into_iter().zip(self.runs(&[up], each)?).collect())
    }

    pub fn matmul(&mut self, op: &Matmul, out: BufferId) -> Result<()> {
        let Matmul { x, glu, scale, residual, .. } = *op;
        let rows = self.program.buffer(out).rows;
        let out = [self.plan.offset(out), self.program.buffer(out).width];
        let norm = op.norm.as_ref();
        let residual = self.places(residual);
        let product = Product { x: self.place(x), out, rows, norm, glu, scale, residual, routing: None };
        if glu.is_some() {
            for (gate, up) in self.pairs(&op.parts[0], &op.parts[1])? {
                self.product(product, &gate, Some(&up), x.width, gate.run.rows.start, 0..1);
            }
            return Ok(());
        }
        let mut runs = Vec::new();
        for parts in op.parts.iter().collect::<Vec<_>>().chunk_by(|a, b| a.weight.dtype == b.weight.dtype) {
            runs.extend(self.runs(parts, rows_per_run(self.gpu, &parts[0].weight))?);
        }
        let mut column = 0;
        for pair in runs.chunks(2) {
            self.product(product, &pair[0], pair.get(1), x.width, column, 0..1);
            column += pair.iter().map(|part| part.run.rows.len()).sum::<usize>();
        }
        Ok(())
    }

    /// Heads are experts that every row has chosen.
    pub fn head_matmul(&mut self, op: &HeadMatmul, out: BufferId) -> Result<()> {
        let heads = op.heads();
        let weight = &op.stack.weight;
        let product = Product {
            x: [self.place(op.x)[0] + op.first, op.stride()],
            out: [self.plan.offset(out), weight.rows],
            rows: self.program.buffer(out).rows,
            norm: None,
            glu: None,
            scale: 1.0,
            residual: None,
            routing: Some(Routing {
                route: None,
                top_k: heads,
                experts: heads,
                slots_per_input: 1,
                order: 0,
                tiles: 0,
            }),
        };
        for run in self.runs(&[&op.stack], rows_per_run(self.gpu, weight))? {
            self.product(product, &run, None, weight.cols, 0, matrices_in(&run.run, weight.rows));
        }
        Ok(())
    }

    pub fn experts(&mut self, op: &Experts, out: BufferId) -> Result<()> {
        let rows = self.program.buffer(out).rows;
        let top_k = op.top_k();
        let experts = op.up.weight.matrices.len();
        let mut next = self.scratch();
        let [hidden, results, order, tiles] = experts_scratch(op, self.limits.max_rows).map(|floats| {
            next += floats;
            next - floats
        });
        let (route, hidden, results) =
            (self.place(op.route), [hidden, op.up.weight.rows], [results, op.down.weight.rows]);
        let routing = Routing { route: Some(route), top_k, experts, slots_per_input: top_k, order, tiles };

        let params = Params::default().view("route", route).int("top_k", top_k).int("experts", experts);
        let bound = self.bind(params.int("order", order).int("tiles", tiles).row_count(rows));
        self.add(&bound, "main", &[shader!(self.gpu, "group")], move |step| {
            [usize::from(step.count(rows) > FEW_ROWS), 1, 1]
        });

        let x = self.place(op.x);
        let up =
            Product { x, out: hidden, rows, norm: None, glu: None, scale: 1.0, residual: None, routing: Some(routing) };
        let activation = if let ExpertUnit::Plain(activation) = op.unit { activation } else { Activation::Identity };
        let params = self
            .params(out)
            .view("route", route)
            .view("hidden", hidden)
            .view("slots", results)
            .view("residual", self.places(op.residual))
            .int("activation", activation as usize)
            .int("top_k", top_k)
            .float("scale", op.scale);
        if let ExpertUnit::Gated(ref gate, glu) = op.unit {
            for (gate, second) in self.pairs(gate, &op.up)? {
                let gated = Product { glu: Some(glu), ..up };
                self.product(gated, &gate, Some(&second), op.x.width, 0, matrices_in(&gate.run, hidden[1]));
            }
        } else {
            for run in self.runs(&[&op.up], rows_per_run(self.gpu, &op.up.weight))? {
                self.product(up, &run, None, op.x.width, 0, matrices_in(&run.run, hidden[1]));
            }
            let grid = move |step: &Step| [hidden[1].div_ceil(LANES), step.count(rows), top_k];
            self.add(&self.bind(params.clone()), "activate", &[shader!(self.gpu, "experts")], grid);
        }
        let down = Product { x: hidden, out: results, routing: Some(Routing { slots_per_input: 1, ..routing }), ..up };
        for run in self.runs(&[&op.down], rows_per_run(self.gpu, &op.down.weight))? {
            self.product(down, &run, None, hidden[1], 0, matrices_in(&run.run, results[1]));
        }
        self.add_by_value(params, shader!(self.gpu, "experts"), out);
        Ok(())
    }

    /// Adds both forms of one product, of which a step runs one. The runs hold the matrices of `experts`.
    fn product(
        &mut self,
        product: Product,
        a: &LinearRun,
        b: Option<&LinearRun>,
        cols: usize,
        column: usize,
        experts: Range<usize>,
    ) {
        let Product { rows, norm, glu, routing, .. } = product;
        let [rows_a, rows_b] = [Some(a), b].map(|run| run.map_or(0, |part| part.run.rows.len() / experts.len()));
        let top_k = routing.map_or(1, |routing| routing.top_k);
        let slots_per_input = routing.map_or(1, |routing| routing.slots_per_input);
        let params = Params::default()
            .view("x", product.x)
            .view("out", product.out)
            .view("residual", product.residual)
            .view("route", routing.and_then(|routing| routing.route))
            .row_count(rows)
            .int("first_column", column)
            .int("rows_a", rows_a)
            .int("rows_b", rows_b)
            .int("top_k", top_k)
            .int("slots_per_input", slots_per_input)
            .int("order", routing.map_or(0, |routing| routing.order))
            .int("tiles", routing.map_or(0, |routing| routing.tiles))
            .int("first_expert", experts.start)
            .int("experts", experts.len())
            .vector("norm", norm.map(|norm| &*norm.weight))
            .float("eps", norm.map_or(1.0, |norm| norm.eps))
            .vector("scales_a", a.scales.as_deref())
            .vector("scales_b", b.and_then(|b| b.scales.as_deref()))
            .vector("bias_a", a.bias.as_deref())
            .vector("bias_b", b.and_then(|b| b.bias.as_deref()))
            .float("scale", product.scale)
            .glu(glu)
            .flag("GLU", glu.is_some())
            .flag("PAIR", b.is_some())
            .flag("RAGGED", !cols.is_multiple_of(32));
        let runs = [&a.run, &b.unwrap_or(a).run];
        let (params, source) = weights::read(self.gpu, params, runs, cols);
        let shape = Shape {
            rows,
            cols,
            weight_rows: [rows_a, rows_b],
            is_glu: glu.is_some(),
            top_k,
            slots_per_input,
            routed_experts: routing.filter(|routing| routing.route.is_some()).map(|routing| routing.experts),
        };
        self.matvec(params.clone(), &source, runs, shape);
        self.gemm(params, &source, runs, shape);
    }
}
