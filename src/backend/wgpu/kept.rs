//! Rows of a step's output that stay on the device.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::gpu::Gpu;
use crate::error::Result;
use crate::program::RowBlock;

pub struct KeptRows {
    gpu: Arc<Gpu>,
    pub buffer: wgpu::Buffer,
    floats: usize,
}

impl KeptRows {
    pub fn new(gpu: &Arc<Gpu>, floats: usize) -> Self {
        Self { gpu: gpu.clone(), buffer: gpu.buffer(4 * floats), floats }
    }

    /// What holds these rows and their first float in it, if they are on that device.
    pub fn on<'a>(gpu: &Gpu, rows: &'a dyn RowBlock) -> Option<(&'a Self, usize)> {
        rows.within::<Self>().filter(|(kept, _)| Arc::ptr_eq(&kept.gpu.weights, &gpu.weights))
    }
}

impl RowBlock for KeptRows {
    fn floats(&self) -> usize {
        self.floats
    }

    fn to_host(&self) -> Result<Cow<'_, [f32]>> {
        let bytes = 4 * self.floats;
        let staging = self.gpu.staging(bytes);
        let mut encoder = self.gpu.encoder();
        encoder.copy_buffer_to_buffer(&self.buffer, 0, &staging, 0, bytes as u64);
        self.gpu.submit(Some(encoder.finish()));
        let mut values = Vec::new();
        self.gpu.read(&staging, bytes, |found| values = bytemuck::pod_collect_to_vec(found))?;
        Ok(Cow::Owned(values))
    }
}

impl fmt::Debug for KeptRows {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} floats on an adapter", self.floats)
    }
}
