//! Launches for kernels/conv.cu and kernels/scan.cu.

use super::driver::module;
use super::fusion::{SCAN_LINES, SHORT_TAPS};
use super::lower::{Lowering, threads_for};
use super::params::{self, arguments};
use super::resources::Scratch;
use crate::backend::step_layout::{WIDE_ROWS, max_wide_tiles};
use crate::error::Result;
use crate::program::{Conv, OpKind, Scan, ScanKind};

const CHUNK: usize = 32;
/// The size of the kernel's `Mixing`.
const MIXING_BYTES: usize = 4 * CHUNK * (2 * (CHUNK + 8) + 3);

impl Lowering<'_> {
    fn convolution(&mut self, op: &Conv) -> Result<params::Convolution> {
        Ok(params::Convolution {
            x: self.layout.view(op.x),
            weight: self.resources.vector(&op.weight)?,
            bias: self.resources.vector(&op.bias)?,
            states: self.layout.pools.states(op.state),
            taps: op.taps as u32,
            activation: op.activation as u32,
        })
    }

    pub fn conv(&mut self, op: &Conv) -> Result<()> {
        self.conv_tiles(op, self.shape.narrow.count + self.shape.wide.count)
    }

    fn conv_tiles(&mut self, op: &Conv, tiles: usize) -> Result<()> {
        let arguments = arguments![self.convolution(op)?, self.layout.word(self.shape.narrow_at()), self.out];
        let grid = [tiles, op.x.width.div_ceil(128), 1];
        let module = if op.taps <= SHORT_TAPS { module!("conv") } else { module!("conv_long") };
        self.launch((module, "conv"), grid, threads_for(op.x.width, 128), 0, arguments)
    }

    /// Only a scan that does its own convolution can have a `norm`.
    pub fn scan_into(&mut self, op: &Scan, out: params::View, norm: params::HeadNorm) -> Result<()> {
        let layout = self.layout;
        let shape = self.shape;
        let (module, padded) = match op.state_dim {
            ..=16 => (module!("scan_16"), 32),
            17..=64 => (module!("scan_64"), 64),
            65..=128 => (module!("scan_128"), 128),
            _ => (module!("scan_256"), 256),
        };
        let (kind, skip, extra, eps) = match &op.kind {
            ScanKind::Mamba { skip, gate } => (0, Some(skip), Some(*gate), 0.0),
            ScanKind::Mamba2 { skip } => (1, Some(skip), None, 0.0),
            ScanKind::DeltaNet { beta, eps } | ScanKind::ChannelDeltaNet { beta, eps, .. } => {
                (2, None, Some(*beta), *eps)
            }
        };
        let [x, b, c, dt] = [op.x, op.b, op.c, op.dt].map(|view| layout.view(view));
        let scan = params::Scan {
            x,
            b,
            c,
            dt,
            extra: layout.view(extra),
            out,
            dt_bias: self.resources.vector(&op.dt_bias)?,
            a: self.resources.vector(&op.a)?,
            skip: self.resources.vector(skip)?,
            tiles: layout.word(shape.narrow_at()),
            states: layout.pools.states(op.state),
            kind,
            heads: op.heads as u32,
            head_dim: op.head_dim as u32,
            state_dim: op.state_dim as u32,
            groups: op.groups as u32,
            tiled_groups: op.tiled_groups.into(),
            eps,
            floor: 0.0,
        };
        if let ScanKind::ChannelDeltaNet { floor, .. } = op.kind {
            let grid = [shape.narrow.count + shape.wide.count, op.heads, op.head_dim.div_ceil(16)];
            let arguments = arguments![params::Scan { floor: floor.unwrap_or(0.0), ..scan }];
            return self.launch((module, "scan_channels"), grid, 256, 0, arguments);
        }
        let chunked = !matches!(op.kind, ScanKind::Mamba { .. });
        let by_rows = shape.narrow.count + if chunked { 0 } else { shape.wide.count };
        let grid = [by_rows, op.x.width.div_ceil(SCAN_LINES), 1];
        if let Some(OpKind::Conv(conv)) = self.put_off_writer(op.x).map(|op| &op.kind) {
            // Longer steps need the module, so it is loaded now.
            self.conv_tiles(conv, 0)?;
            let arrivals = self.resources.counters(layout.limits.max_spans * op.groups)?;
            let offsets = [op.x, op.b, op.c].map(|view| view.offset as u32);
            let arguments = arguments![scan, self.convolution(conv)?, norm, arrivals, offsets];
            self.launch((module, "conv_scan"), grid, 16 * SCAN_LINES + 32, 0, arguments)?;
        } else {
            self.launch((module, "scan_rows"), grid, 16 * SCAN_LINES, 0, arguments![scan])?;
        }
        if !chunked {
            return Ok(());
        }

        let keys_bytes = 4 * 2 * CHUNK * (padded + 8);
        let chunks = |tiles: usize| tiles * WIDE_ROWS / CHUNK;
        let most = chunks(max_wide_tiles(&layout.limits));
        let keys = self.resources.scratch(Scratch::ChunkKeys, most * op.groups * keys_bytes)?;
        let mixing = self.resources.scratch(Scratch::ChunkMixing, most * op.heads * MIXING_BYTES)?;
        let arguments = arguments![params::Scan { tiles: layout.word(shape.wide_at()), ..scan }, keys, mixing];
        let stage = keys_bytes + MIXING_BYTES;
        self.launch((module, "plan_chunks"), [chunks(shape.wide.count), op.heads, 1], 128, stage, arguments.clone())?;
        // A block's warps share each chunk's copy, so blocks are as large as leaves about one for each multiprocessor.
        let lines = op.head_dim.div_ceil(16);
        let warps = lines.min(if op.heads * lines.div_ceil(4) >= self.card().multiprocessors { 4 } else { 2 });
        let grid = [shape.wide.count, op.heads, lines.div_ceil(warps)];
        let stages = if padded <= 128 { 2 } else { 1 };
        self.launch((module, "scan_chunks"), grid, 32 * warps, stages * stage, arguments)
    }
}
