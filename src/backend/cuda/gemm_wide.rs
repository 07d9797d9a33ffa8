//! Launches for kernels/gemm_wide.cu.

use super::driver::{Module, module};
use super::lower::Lowering;
use super::params::{Batch, Matrix, Output, arguments};
use super::repack::SLAB_COLUMNS;
use super::tuning::Knob;
use crate::error::Result;
use crate::quant::DType;

const TOKENS: usize = 128;
/// Shared memory for a stage of activations, for aligning the stages, and through which a warp's sums leave.
const STAGE_BYTES: usize = TOKENS * SLAB_COLUMNS * 2;
const ALIGNMENT: usize = 1024;
const WARP_BYTES: usize = 16 * 4 * 36;
/// What a row of activations is scaled to for f32 sums, and for f16 sums.
pub const PEAK: f32 = 16384.0;
const PEAK_FOR_F16_SUMS: f32 = 16.0;

#[derive(Clone, Copy)]
pub struct WideKernel {
    kernel: (Module, &'static str),
    stages: usize,
    pub peak: f32,
}

impl Lowering<'_> {
    /// The kernel that the tuning has chosen, if this type has it. It is compiled now, whatever the step's size.
    pub fn wide_kernel(&mut self, dtype: DType) -> Result<Option<WideKernel>> {
        macro_rules! by_name {
            ($($name:ident)+) => { match dtype {
                $(DType::$name => (module!("gemm_wide_", stringify!($name)), module!("gemm_wgmma_", stringify!($name))),)+
                _ => return Ok(None),
            } };
        }
        let (wide, wgmma) = by_name!(F16 BF16 Q4_0 Q5_0 Q8_0 Q3_K Q4_K Q5_K Q6_K IQ4_XS);
        let chosen = if self.layout.tuning.is_on(Knob::Wgmma) {
            WideKernel { kernel: (wgmma, "gemm_wgmma"), stages: 4, peak: PEAK }
        } else if self.layout.tuning[Knob::GemmTokens] == TOKENS {
            WideKernel { kernel: (wide, "gemm_wide"), stages: 2, peak: PEAK_FOR_F16_SUMS }
        } else {
            return Ok(None);
        };
        self.launch(chosen.kernel, [0; 3], 0, 0, Vec::new())?;
        Ok(Some(chosen))
    }

    /// The grid has at most a block for each multiprocessor, unless the tokens alone need more.
    pub fn gemm_wide(&mut self, chosen: WideKernel, matrix: Matrix, batch: Batch, output: Output) -> Result<()> {
        let token_tiles = (batch.tokens as usize).div_ceil(TOKENS);
        let most_blocks = (self.card().multiprocessors / token_tiles).max(1);
        let row_tiles = |warps: usize| (matrix.groups as usize).div_ceil(4 * warps);
        let turns = |warps: usize| row_tiles(warps).div_ceil(most_blocks);
        // Four warps hide less of their decoding than eight, so they must save a good part of a turn.
        let warps = if 5 * turns(4) < 9 * turns(8) { 4 } else { self.layout.tuning[Knob::GemmWarps] };
        let grid = [token_tiles, row_tiles(warps).div_ceil(turns(warps)), 1];
        let shared = ALIGNMENT + chosen.stages * STAGE_BYTES + warps * WARP_BYTES;
        self.launch(chosen.kernel, grid, 32 * warps, shared, arguments![matrix, batch, output])
    }
}
