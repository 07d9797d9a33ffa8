//! The adapter's own clock, and its ceilings.

use std::time::Duration;

use super::dispatch::{Dispatch, shader};
use super::gpu::{Gpu, Indices};
use crate::backend::{Ceilings, best_time};
use crate::error::{Result, ensure};

const PASSES_IN_A_SUBMISSION: usize = 32;
/// Those of shaders/ceilings.wgsl: the bytes of a row of `copy`, and the operations of a workgroup of `multiply`.
const ROW_BYTES: usize = 1 << 20;
const WORKGROUP_OPERATIONS: usize = 256 * 256 * 16 * 2;

/// Runs `count` passes, which `record` fills, and gives the time of each.
pub fn time(gpu: &Gpu, count: usize, record: impl Fn(&mut wgpu::ComputePass, usize)) -> Result<Vec<Duration>> {
    ensure!(gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY), "this adapter has no timestamps");
    let most = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
    ensure!(count <= most, "wgpu times at most {most} ops at once, not {count}");
    let ty = wgpu::QueryType::Timestamp;
    let bytes = 16 * count;
    let stamps = gpu.device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count: 2 * count as u32 });
    for first in (0..count).step_by(PASSES_IN_A_SUBMISSION) {
        let mut encoder = gpu.encoder();
        for index in first..count.min(first + PASSES_IN_A_SUBMISSION) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &stamps,
                beginning_of_pass_write_index: Some(2 * index as u32),
                end_of_pass_write_index: Some(2 * index as u32 + 1),
            });
            record(
                &mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
                index,
            );
        }
        gpu.submit(Some(encoder.finish()));
    }
    gpu.finish()?;
    let mut encoder = gpu.encoder();
    let staging = gpu.staging(bytes);
    let resolved = gpu.create(bytes, wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC);
    encoder.resolve_query_set(&stamps, 0..2 * count as u32, &resolved, 0);
    encoder.copy_buffer_to_buffer(&resolved, 0, &staging, 0, bytes as u64);
    gpu.submit(Some(encoder.finish()));
    let mut ticks = vec![[0_u64; 2]; count];
    gpu.read(&staging, bytes, |found| bytemuck::cast_slice_mut(&mut ticks).copy_from_slice(found))?;
    let period = f64::from(gpu.queue.get_timestamp_period()) / 1e9;
    Ok(ticks.iter().map(|&[start, end]| Duration::from_secs_f64(end.saturating_sub(start) as f64 * period)).collect())
}

pub fn ceilings(gpu: &Gpu, bytes: usize) -> Result<Ceilings> {
    let rows = (bytes.min(gpu.binding_bytes as usize) / ROW_BYTES).max(1);
    let mut buffers = [(); 7].map(|()| gpu.buffer(0));
    (buffers[4], buffers[6]) =
        (gpu.upload(&vec![0.5_f32.to_bits(); rows * ROW_BYTES / 4]), gpu.buffer(rows * ROW_BYTES));
    let measure = |entry, grid| {
        let pipeline = gpu.pipeline(entry, shader!(gpu, "ceilings").into(), Indices::Checked);
        let dispatch = Dispatch {
            pipeline,
            bindings: gpu.bind_group(&buffers),
            grid: Box::new(move |_| grid),
            is_on_outputs: false,
        };
        best_time(|| Ok(time(gpu, 1, |pass, _| dispatch.record(pass, grid))?[0]))
    };
    let copying = measure("copy", [256, rows, 1])?;
    let reading = measure("read_only", [64, rows, 1])?;
    let bytes_per_second = (rows * ROW_BYTES) as f64 / reading.min(copying / 2.0);
    // The grid grows until the timer's own cost is lost in it.
    let mut workgroups = 8;
    loop {
        let seconds = measure("multiply", [workgroups, 1, 1])?;
        if seconds >= 5e-3 || workgroups == 1 << 15 {
            let rate = (workgroups * WORKGROUP_OPERATIONS) as f64 / seconds;
            return Ok(Ceilings { bytes_per_second, operations_per_second: rate, float_operations_per_second: rate });
        }
        workgroups *= 4;
    }
}
