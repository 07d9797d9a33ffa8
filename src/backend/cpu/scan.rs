//! The Mamba, Mamba-2 and gated DeltaNet recurrences, row by row, so that a row's bits do not depend on its span.
//!
//! Mamba has a channel in each lane. The others have a task for each span and head, and share one form:
//! `S = decay S + w bᵀ`, `out = S c`, where `w` is `Δ x`, or for DeltaNet `beta (x - decay S b)`. A tile of the state's
//! lines lies along the lanes and stays in the L1 cache while the span's rows pass. One pass over it updates it, and
//! reads both this row's output and the next row's `S b`. Where each channel has its own decay, `b` takes it in for that.

use super::memory::{Input, Output, Scratch};
use super::pools::State;
use super::simd::{Simd, prefetch};
use super::state_tiles::VECTORS;
use super::{Context, math};
use crate::program::{Scan, ScanKind, Span};

/// Mamba channels in a task.
const STRIP: usize = 64;
/// How many bytes ahead a state is requested from memory.
const AHEAD: usize = 4096;

struct Recurrence<'a, S> {
    s: S,
    op: &'a Scan,
    x: Input<'a>,
    b: Input<'a>,
    c: Input<'a>,
    dt: Input<'a>,
    /// Mamba's gate or DeltaNet's beta.
    extra: Input<'a>,
    state: State<'a>,
    out: Output<'a>,
}

/// What one row does to one head.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Rates {
    decay: f32,
    /// `Δ`, or DeltaNet's `beta`.
    write: f32,
    /// What makes DeltaNet's `b` and `c` into `k` and `q`; otherwise 1.
    b_scale: f32,
    c_scale: f32,
}

pub fn run<S: Simd>(cx: Context<S>, op: &Scan, state: State, out: Output) {
    let extra = match op.kind {
        ScanKind::Mamba { gate: view, .. }
        | ScanKind::DeltaNet { beta: view, .. }
        | ScanKind::ChannelDeltaNet { beta: view, .. } => view,
        ScanKind::Mamba2 { .. } => op.dt,
    };
    let [x, b, c, dt, extra] = [op.x, op.b, op.c, op.dt, extra].map(|view| cx.input(view));
    let scan = Recurrence { s: cx.s, op, x, b, c, dt, extra, state, out };
    let spans = &cx.step.spans;
    let tasks = if let ScanKind::Mamba { .. } = op.kind { op.heads.div_ceil(STRIP) } else { op.heads };
    cx.each(
        spans.len() * tasks,
        #[inline(always)]
        |task, scratch| {
            let span = &spans[task / tasks];
            let task = task % tasks;
            match &op.kind {
                ScanKind::Mamba { skip, .. } => {
                    for first in (task * STRIP..op.heads).take(STRIP).step_by(S::LANES) {
                        scan.mamba(span, first, skip, scratch);
                    }
                }
                ScanKind::Mamba2 { skip } => scan.head::<false, false>(span, task, skip[task], scratch),
                ScanKind::DeltaNet { .. } => scan.head::<true, false>(span, task, 0.0, scratch),
                ScanKind::ChannelDeltaNet { .. } => scan.head::<true, true>(span, task, 0.0, scratch),
            }
        },
    );
}

/// Runs `work` on a tile as `[state_dim][lanes]`. One with fewer lines is copied to `padded` and back.
#[inline(always)]
fn with_whole_tile(tile: &mut [f32], padded: &mut [f32], lanes: usize, work: impl FnOnce(&mut [f32])) {
    let lines = tile.len() * lanes / padded.len();
    if lines < lanes {
        padded.fill(0.0);
        for (to, from) in padded.chunks_exact_mut(lanes).zip(tile.chunks_exact(lines)) {
            to[..lines].copy_from_slice(from);
        }
    }
    work(if lines < lanes { padded } else { tile });
    if lines < lanes {
        for (to, from) in tile.chunks_exact_mut(lines).zip(padded.chunks_exact(lanes)) {
            to.copy_from_slice(&from[..lines]);
        }
    }
}

impl<'a, S: Simd> Recurrence<'a, S> {
    /// One vector of channels, from `first`.
    #[inline(always)]
    fn mamba(&self, span: &Span, first: usize, skip: &[f32], scratch: &mut Scratch) {
        let Self { s, op, .. } = *self;
        let n = op.state_dim;
        let width = S::LANES.min(op.heads - first);
        // SAFETY: one task has this span and these channels.
        let tile = unsafe { self.state.begin(span, first * n, width * n) };
        let [padded, rates] = scratch.floats([n * S::LANES; 2]);
        for channel in 0..S::LANES {
            for (i, &rate) in op.a[(first + channel.min(width - 1)) * n..][..n].iter().enumerate() {
                rates[i * S::LANES + channel] = rate;
            }
        }
        with_whole_tile(
            tile,
            padded,
            S::LANES,
            #[inline(always)]
            |tile| {
                for row in span.rows.clone() {
                    let x = s.load_some(&self.x.row(row)[first..]);
                    let dt = s.load_some(&self.dt.row(row)[first..]) + s.load_some(&op.dt_bias[first..]);
                    let delta = math::softplus(s, dt);
                    let mut y = x * s.load_some(&skip[first..]);
                    let dimensions = tile.chunks_exact_mut(S::LANES).zip(rates.chunks_exact(S::LANES));
                    for ((lanes, rates), (&b, &c)) in dimensions.zip(self.b.row(row).iter().zip(self.c.row(row))) {
                        let value = s.fma(math::exp(s, delta * s.load(rates)), s.load(lanes), delta * x * s.splat(b));
                        s.store(lanes, value);
                        y = s.fma(value, s.splat(c), y);
                    }
                    let y = y * math::silu(s, s.load_some(&self.extra.row(row)[first..]));
                    // SAFETY: as above.
                    s.store_some(unsafe { self.out.part(row, first, width) }, y);
                }
            },
        );
    }

    /// One head's part of `b` or `c` in a row.
    #[inline(always)]
    fn of_head(&self, input: Input<'a>, row: usize, head: usize) -> &'a [f32] {
        &input.row(row)[self.op.group_of(head) * self.op.state_dim..][..self.op.state_dim]
    }

    #[inline(always)]
    fn rates(&self, row: usize, head: usize) -> Rates {
        let Self { s, op, .. } = *self;
        let delta = s.max_lane(math::softplus(s, s.splat(self.dt.row(row)[head] + op.dt_bias[head])));
        let mut rates = Rates { decay: (delta * op.a[head]).exp(), write: delta, b_scale: 1.0, c_scale: 1.0 };
        if let ScanKind::DeltaNet { eps, .. } | ScanKind::ChannelDeltaNet { eps, .. } = op.kind {
            let b_squares = math::sum_of_squares(s, self.of_head(self.b, row, head));
            let c_squares = math::sum_of_squares(s, self.of_head(self.c, row, head));
            rates.write = (1.0 + (-self.extra.row(row)[head]).exp()).recip();
            rates.b_scale = (b_squares + eps).sqrt().recip();
            rates.c_scale = ((c_squares + eps) * op.state_dim as f32).sqrt().recip();
        }
        rates
    }

    /// Each channel's decay in a row, and then that times `b`.
    #[inline(always)]
    fn channel_decays(&self, row: usize, head: usize, out: &mut [f32]) {
        let Self { s, op, .. } = *self;
        let (decays, decayed_b) = out.split_at_mut(op.state_dim);
        let first = head * op.state_dim;
        update!(s, decays, |i, _| {
            let dt = s.load(&self.dt.row(row)[first + i..]) + s.load(&op.dt_bias[first + i..]);
            let log_decay = match op.kind {
                ScanKind::ChannelDeltaNet { floor: Some(floor), .. } => {
                    math::gated(s, s.splat(floor), dt * s.splat(-op.a[head]))
                }
                _ => math::softplus(s, dt) * s.splat(op.a[head]),
            };
            math::exp(s, log_decay)
        });
        let b = self.of_head(self.b, row, head);
        update!(s, decayed_b, |i, _| s.load(&decays[i..]) * s.load(&b[i..]));
    }

    /// `CORRECTS` is for DeltaNet, and `BY_CHANNEL` for its decays. So much of `x` as `skip` says goes straight to the
    /// output.
    #[inline(always)]
    fn head<const CORRECTS: bool, const BY_CHANNEL: bool>(
        &self,
        span: &Span,
        head: usize,
        skip: f32,
        scratch: &mut Scratch,
    ) {
        let Scan { head_dim, state_dim, .. } = *self.op;
        let lines = VECTORS * S::LANES;
        let rows = span.rows.len();
        let decay_floats = if BY_CHANNEL { 2 * rows * state_dim } else { 0 };
        let [padded, rates, decays] = scratch.floats([lines * state_dim, rows * size_of::<Rates>() / 4, decay_floats]);
        let rates: &mut [Rates] = bytemuck::cast_slice_mut(rates);
        for (rates, row) in rates.iter_mut().zip(span.rows.clone()) {
            *rates = self.rates(row, head);
            if BY_CHANNEL {
                rates.decay = 1.0;
                self.channel_decays(row, head, &mut decays[2 * (row - span.rows.start) * state_dim..][..2 * state_dim]);
            }
        }
        for first in (0..head_dim).step_by(lines) {
            let column = head * head_dim + first;
            let width = lines.min(head_dim - first);
            // SAFETY: one task has this span and head.
            let tile = unsafe { self.state.begin(span, column * state_dim, width * state_dim) };
            with_whole_tile(
                tile,
                padded,
                lines,
                #[inline(always)]
                |tile| {
                    self.pass_rows::<CORRECTS, BY_CHANNEL>(
                        span,
                        head,
                        column..column + width,
                        skip,
                        (rates, decays),
                        tile,
                    )
                },
            );
        }
    }

    #[inline(always)]
    fn pass_rows<const CORRECTS: bool, const BY_CHANNEL: bool>(
        &self,
        span: &Span,
        head: usize,
        columns: std::ops::Range<usize>,
        skip: f32,
        (rates, decays): (&[Rates], &[f32]),
        tile: &mut [f32],
    ) {
        let s = self.s;
        let lines = VECTORS * S::LANES;
        let ahead = |lanes: &[f32]| {
            for line in (0..4 * lines).step_by(64) {
                prefetch::<2>(lanes.as_ptr().cast::<u8>().wrapping_add(AHEAD + line));
            }
        };
        // Part 0 or 1 of a row's `channel_decays`. Without those, `b`.
        let by_channel = |row: usize, part: usize| match self.op.state_dim {
            n if BY_CHANNEL => &decays[(2 * (row - span.rows.start) + part) * n..][..n],
            _ => self.of_head(self.b, row, head),
        };
        // `S b`, for the row to come.
        let mut held = [s.splat(0.0); VECTORS];
        if CORRECTS {
            for (lanes, &b) in tile.chunks_exact(lines).zip(by_channel(span.rows.start, 1)) {
                ahead(lanes);
                held = each!(v in [0 1] => s.fma(s.load(&lanes[v * S::LANES..]), s.splat(b), held[v]));
            }
        }
        for (row, rates) in span.rows.clone().zip(rates) {
            let x = &self.x.row(row)[columns.clone()];
            let x = each!(v in [0 1] => s.load_some(&x[(v * S::LANES).min(x.len())..]));
            let known = s.splat(rates.decay * rates.b_scale);
            let w = each!(v in [0 1] => s.splat(rates.write * rates.b_scale) * (x[v] - known * held[v]));
            let b = self.of_head(self.b, row, head);
            let c = self.of_head(self.c, row, head);
            let next_b = by_channel((row + 1).min(span.rows.end - 1), 1);
            let channels = b.iter().zip(c).zip(next_b).zip(by_channel(row, 0));
            let mut y = [s.splat(0.0); VECTORS];
            held = y;
            for (lanes, (((&b, &c), &next_b), &own_decay)) in tile.chunks_exact_mut(lines).zip(channels) {
                let decay = if BY_CHANNEL { own_decay } else { rates.decay };
                if !CORRECTS {
                    ahead(lanes);
                }
                each!(v in [0 1] => {
                    let lanes = &mut lanes[v * S::LANES..];
                    let value = s.fma(w[v], s.splat(b), s.splat(decay) * s.load(lanes));
                    s.store(lanes, value);
                    y[v] = s.fma(value, s.splat(c), y[v]);
                    if CORRECTS {
                        held[v] = s.fma(value, s.splat(next_b), held[v]);
                    }
                });
            }
            // SAFETY: one task has this row and head.
            let out = unsafe { self.out.part(row, columns.start, columns.len()) };
            each!(v in [0 1] => {
                let out = &mut out[(v * S::LANES).min(columns.len())..];
                s.store_some(out, s.fma(y[v], s.splat(rates.c_scale), s.splat(skip) * x[v]));
            });
        }
    }
}
