//! The Mamba, Mamba-2 and gated DeltaNet recurrences.
//!
//! Mamba runs row by row with a channel in each lane. The others have a task for each span and head, and share one
//! form: `S = decay S + w bᵀ`, `out = S c`, where `w` is `Δ x`, or for DeltaNet `beta (x - decay S b)`. A short
//! span takes one fused pass over the state for each row. A longer one goes by chunks, in which every sum is a
//! matrix product and the state is read and written once.

use super::gemm::Gemm;
use super::memory::{Input, Output, Scratch};
use super::pools::State;
use super::simd::{MAX_LANES, Simd};
use super::{Context, math};
use crate::program::{Scan, ScanKind, Span};

/// Rows in a chunk. Work within a chunk grows with its square, and one vector of rows already fills the lanes.
const CHUNK: usize = MAX_LANES;
/// Fewer rows than this are faster one by one.
const MIN_CHUNK: usize = 6;
/// Mamba channels in a task.
const STRIP: usize = 64;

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
#[derive(Clone, Copy, Default)]
struct Rates {
    log_decay: f32,
    /// `Δ`, or DeltaNet's `beta`.
    write: f32,
    /// What makes DeltaNet's `b` and `c` into `k` and `q`; otherwise 1.
    b_scale: f32,
    c_scale: f32,
}

pub fn run<S: Simd>(cx: Context<S>, op: &Scan, state: State, out: Output) {
    let extra = match op.kind {
        ScanKind::Mamba { gate: view, .. } | ScanKind::DeltaNet { beta: view, .. } => view,
        ScanKind::Mamba2 { .. } => op.dt,
    };
    let [x, b, c, dt, extra] = [op.x, op.b, op.c, op.dt, extra].map(|view| cx.input(view));
    let (scan, spans) = (Recurrence { s: cx.s, op, x, b, c, dt, extra, state, out }, &cx.step.spans);
    if let ScanKind::Mamba { skip, .. } = &op.kind {
        let strips = op.heads.div_ceil(STRIP);
        return cx.each(
            spans.len() * strips,
            #[inline(always)]
            |task, scratch| {
                for first in (task % strips * STRIP..op.heads).take(STRIP).step_by(S::LANES) {
                    scan.mamba(&spans[task / strips], first, skip, scratch);
                }
            },
        );
    }
    cx.each(
        spans.len() * op.heads,
        #[inline(always)]
        |task, scratch| {
            let (span, head, len) = (&spans[task / op.heads], task % op.heads, op.head_dim * op.state_dim);
            // SAFETY: one task has this span and head.
            let state = unsafe { state.begin(span, head * len, len) };
            for first in span.rows.clone().step_by(CHUNK) {
                match CHUNK.min(span.rows.end - first) {
                    rows @ MIN_CHUNK.. => scan.chunk(first, rows, head, state, scratch),
                    rows => {
                        for row in first..first + rows {
                            scan.step(row, head, state);
                        }
                    }
                }
            }
        },
    );
}

impl<'a, S: Simd> Recurrence<'a, S> {
    /// One vector of channels, from `first`.
    #[inline(always)]
    fn mamba(&self, span: &Span, first: usize, skip: &[f32], scratch: &mut Scratch) {
        let (s, op, n) = (self.s, self.op, self.op.state_dim);
        let width = S::LANES.min(op.heads - first);
        // SAFETY: one task has this span and these channels.
        let state = unsafe { self.state.begin(span, first * n, width * n) };
        let [lanes, rates] = scratch.floats([n * S::LANES; 2]);
        for channel in 0..S::LANES {
            let from = channel.min(width - 1) * n;
            for (i, (&value, &rate)) in state[from..from + n].iter().zip(&op.a[first * n + from..]).enumerate() {
                (lanes[i * S::LANES + channel], rates[i * S::LANES + channel]) = (value, rate);
            }
        }
        for row in span.rows.clone() {
            let x = s.load_some(&self.x.row(row)[first..]);
            let delta = math::softplus(s, s.load_some(&self.dt.row(row)[first..]) + s.load_some(&op.dt_bias[first..]));
            let mut y = x * s.load_some(&skip[first..]);
            let dimensions = lanes.chunks_exact_mut(S::LANES).zip(rates.chunks_exact(S::LANES));
            for ((lanes, rates), (&b, &c)) in dimensions.zip(self.b.row(row).iter().zip(self.c.row(row))) {
                let value = s.fma(math::exp(s, delta * s.load(rates)), s.load(lanes), delta * x * s.splat(b));
                s.store(lanes, value);
                y = s.fma(value, s.splat(c), y);
            }
            let y = y * math::silu(s, s.load_some(&self.extra.row(row)[first..]));
            // SAFETY: as above.
            s.store_some(unsafe { self.out.part(row, first, width) }, y);
        }
        for (channel, line) in state.chunks_exact_mut(n).enumerate() {
            line.iter_mut().enumerate().for_each(|(i, value)| *value = lanes[i * S::LANES + channel]);
        }
    }

    /// One head's `x`, `b`, `c` and output in a row, and its rates.
    #[inline(always)]
    fn operands(&self, row: usize, head: usize) -> ([&'a [f32]; 3], Rates) {
        let (s, op, n) = (self.s, self.op, self.op.state_dim);
        let (b, c) = (&self.b.row(row)[op.group_of(head) * n..][..n], &self.c.row(row)[op.group_of(head) * n..][..n]);
        let delta = s.max_lane(math::softplus(s, s.splat(self.dt.row(row)[head] + op.dt_bias[head])));
        let mut rates = Rates { log_decay: delta * op.a[head], write: delta, b_scale: 1.0, c_scale: 1.0 };
        if let ScanKind::DeltaNet { eps, .. } = op.kind {
            rates.write = (1.0 + (-self.extra.row(row)[head]).exp()).recip();
            rates.b_scale = (math::sum_of_squares(s, b) + eps).sqrt().recip();
            rates.c_scale = ((math::sum_of_squares(s, c) + eps) * n as f32).sqrt().recip();
        }
        ([&self.x.row(row)[head * op.head_dim..][..op.head_dim], b, c], rates)
    }

    /// Whether the recurrence is DeltaNet's, and how much of `x` goes straight to the output.
    #[inline(always)]
    fn kind(&self, head: usize) -> (bool, f32) {
        match &self.op.kind {
            ScanKind::Mamba { skip, .. } | ScanKind::Mamba2 { skip } => (false, skip[head]),
            ScanKind::DeltaNet { .. } => (true, 0.0),
        }
    }

    #[inline(always)]
    fn step(&self, row: usize, head: usize, state: &mut [f32]) {
        let (s, ([x, b, c], rates), (corrects, skip)) = (self.s, self.operands(row, head), self.kind(head));
        let decay = rates.log_decay.exp();
        // SAFETY: one task has this row and head.
        let out = unsafe { self.out.part(row, head * x.len(), x.len()) };
        for ((line, &x), out) in state.chunks_exact_mut(b.len()).zip(x).zip(out) {
            let mut held = s.splat(0.0);
            if corrects {
                for (line, b) in line.chunks_exact(S::LANES).zip(b.chunks_exact(S::LANES)) {
                    super::simd::prefetch::<2>(line.as_ptr().wrapping_add(2048).cast());
                    held = s.fma(s.load(line), s.load(b), held);
                }
            }
            let w = s.splat(rates.write * rates.b_scale * (x - decay * rates.b_scale * s.sum_lanes(held)));
            let mut y = s.splat(0.0);
            let vectors = b.chunks_exact(S::LANES).zip(c.chunks_exact(S::LANES));
            for (line, (b, c)) in line.chunks_exact_mut(S::LANES).zip(vectors) {
                let value = s.fma(w, s.load(b), s.splat(decay) * s.load(line));
                s.store(line, value);
                y = s.fma(value, s.load(c), y);
            }
            *out = rates.c_scale * s.sum_lanes(y) + skip * x;
        }
    }

    /// Up to [`CHUNK`] rows at once. With `L[t]` the log of the decay from the chunk's start through row `t`:
    ///
    /// - `w[t] = write[t] x[t]`, less for DeltaNet `write[t] (e^L[t] S b[t] + Σ_{u<t} e^(L[t]-L[u]) (b[u]·b[t]) w[u])`
    /// - `out[t] = e^L[t] S c[t] + Σ_{u≤t} e^(L[t]-L[u]) (b[u]·c[t]) w[u]`
    /// - `S = e^L[last] S + Σ_u e^(L[last]-L[u]) w[u] b[u]ᵀ`
    ///
    /// The rows of the chunk lie along the lanes.
    #[inline(always)]
    fn chunk(&self, first: usize, rows: usize, head: usize, state: &mut [f32], scratch: &mut Scratch) {
        /// The stride of matrices that have the columns for `c`, then those for `b`.
        const BOTH: usize = 2 * CHUNK;
        let (s, p, n, (corrects, skip)) = (self.s, self.op.head_dim, self.op.state_dim, self.kind(head));
        let [b, across, gram, reads, plain, solved, inverse] =
            scratch.floats([CHUNK * n, n * BOTH, CHUNK * BOTH, p * BOTH, p * CHUNK, p * CHUNK, CHUNK * CHUNK]);
        if rows < CHUNK {
            across.fill(0.0);
            plain.fill(0.0);
        }
        let (mut logs, mut writes, mut log) = ([0.0; CHUNK], [0.0; CHUNK], 0.0);
        for (t, b) in b.chunks_exact_mut(n).take(rows).enumerate() {
            let ([x, raw_b, c], rates) = self.operands(first + t, head);
            update!(s, b, |i, _| s.load(&raw_b[i..]) * s.splat(rates.b_scale));
            for ((line, b), c) in across.as_chunks_mut::<BOTH>().0.iter_mut().zip(&*b).zip(c) {
                (line[t], line[CHUNK + t]) = (rates.c_scale * c, *b);
            }
            plain.as_chunks_mut::<CHUNK>().0.iter_mut().zip(x).for_each(|(line, x)| line[t] = rates.write * x);
            log += rates.log_decay;
            (logs[t], writes[t]) = (rates.log_decay, rates.write);
        }
        let width = if corrects { BOTH } else { CHUNK };
        Gemm::new(p, n, width, 0.0).run(s, (state, n), (across, BOTH), (reads, BOTH));
        Gemm::new(rows, n, width, 0.0).run(s, (b, n), (across, BOTH), (gram, BOTH));

        // Each span of log-decay is summed from its own terms: a difference of two long sums would lose digits.
        let decays_from = |start: usize| {
            let mut sums = [0.0; CHUNK];
            (start..CHUNK).fold(0.0, |sum, t| {
                sums[t] = sum + logs[t];
                sums[t]
            });
            sums
        };
        let (mut since_start, mut until_end) = (decays_from(0), [0.0; CHUNK]);
        update!(s, since_start, |_, log| math::exp(s, log));
        for (u, line) in gram.chunks_exact_mut(BOTH).take(rows).enumerate() {
            let mut decays = decays_from(u + 1);
            update!(s, decays, |_, log| math::exp(s, log));
            decays[..u].fill(0.0);
            until_end[u] = decays[CHUNK - 1];
            update!(s, line[..width], |i, dot| dot * s.load(&decays[i % CHUNK..]));
        }

        let mut w = plain;
        if corrects {
            for (w, reads) in w.chunks_exact_mut(CHUNK).zip(reads.chunks_exact(BOTH)) {
                update!(s, w, |t, w| w - s.load(&reads[CHUNK + t..])
                    * (s.load(&writes[t..]) * s.load(&since_start[t..])));
            }
            // Inverts the unit triangular matrix that ties each `w` to the earlier ones, from its last row up.
            for u in (0..rows).rev() {
                let (line, later) = inverse[u * CHUNK..rows * CHUNK].split_at_mut(CHUNK);
                line.fill(0.0);
                line[u] = 1.0;
                for (t, later) in (u + 1..).zip(later.chunks_exact(CHUNK)) {
                    let tie = s.splat(-writes[t] * gram[u * BOTH + CHUNK + t]);
                    update!(s, line, |i, value| s.fma(tie, s.load(&later[i..]), value));
                }
            }
            Gemm::new(p, rows, CHUNK, 0.0).run(s, (w, CHUNK), (inverse, CHUNK), (solved, CHUNK));
            w = solved;
        }

        for reads in reads.chunks_exact_mut(BOTH) {
            update!(s, reads[..CHUNK], |t, y| y * s.load(&since_start[t..]));
        }
        Gemm::new(p, rows, CHUNK, 1.0).run(s, (w, CHUNK), (gram, BOTH), (reads, BOTH));
        for t in 0..rows {
            // SAFETY: one task has this row and head.
            let out = unsafe { self.out.part(first + t, head * p, p) };
            let lines = reads.as_chunks::<BOTH>().0.iter().zip(&self.x.row(first + t)[head * p..]);
            out.iter_mut().zip(lines).for_each(|(out, (line, x))| *out = line[t] + skip * x);
        }
        update!(s, w, |i, w| w * s.load(&until_end[i % CHUNK..]));
        Gemm::new(p, rows, n, log.exp()).run(s, (w, CHUNK), (b, n), (state, n));
    }
}
