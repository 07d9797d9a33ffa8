//! The buffers that hold the slots of an expert cache, noted as a program is compiled.

use std::cell::RefCell;
use std::collections::HashMap;

use super::gpu::{Gpu, WeightRun};

/// The buffer of vectors that the kernels on some runs of slots read.
pub struct SlotVectors {
    /// Bound as `a` and `b`.
    pub weights: [wgpu::Buffer; 2],
    pub buffer: wgpu::Buffer,
    /// Where each vector starts, in floats, by its name in the shader.
    pub starts: Vec<(String, usize)>,
}

/// Where a program's vacant weights, and their scales and biases, have been put.
#[derive(Default)]
pub struct SlotBuffers {
    /// By the weight's name.
    pub runs: RefCell<HashMap<String, Vec<WeightRun>>>,
    pub vectors: RefCell<Vec<SlotVectors>>,
}

impl SlotBuffers {
    /// Uploads a kernel's vectors. If its weights are slots, all the layers of their pool share one copy.
    pub fn vectors(
        &self,
        gpu: &Gpu,
        weights: &[wgpu::Buffer; 2],
        starts: Vec<(String, usize)>,
        values: &[f32],
    ) -> wgpu::Buffer {
        let mut known = self.vectors.borrow_mut();
        if let Some(shared) = known.iter().find(|known| known.weights == *weights && known.starts == starts) {
            return shared.buffer.clone();
        }
        let buffer = gpu.upload(bytemuck::cast_slice(values));
        if self.runs.borrow().values().flatten().any(|run| run.buffer == weights[0]) {
            known.push(SlotVectors { weights: weights.clone(), buffer: buffer.clone(), starts });
        }
        buffer
    }
}
