//! An opened adapter: its buffers, its compiled pipelines and its errors.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};

use wgpu::{BufferUsages, Features};

use super::variants::Variants;
use crate::backend::changed::ChangedKernels;
use crate::backend::shared_weights::SharedWeights;
use crate::error::{Context, Error, Result};
use crate::quant::DType;

/// Whether the compiler checks a shader's indices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Indices {
    Checked,
    Trusted,
}

/// By entry point and source.
type Pipelines = HashMap<(&'static str, String, Indices), wgpu::ComputePipeline>;

/// An adapter's products of square f16 matrices with sums in f32, which a subgroup computes together.
#[derive(Clone, Copy)]
pub struct MatrixUnits {
    pub side: usize,
    pub widest_subgroup: usize,
}

impl MatrixUnits {
    fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
        let offered = adapter.cooperative_matrix_properties();
        let has_side = |&side: &u32| {
            let of_types = offered.iter().filter(|shape| shape.ab_type == F16 && shape.cr_type == F32);
            of_types.map(|shape| [shape.m_size, shape.n_size, shape.k_size]).any(|sizes| sizes == [side; 3])
        };
        let side = [16, 8].into_iter().find(has_side).filter(|_| adapter.features().contains(needed))?;
        let widest_subgroup = adapter.get_info().subgroup_max_size;
        // lavapipe lists its matrices even where its subgroups are too narrow for them, and then cannot be opened.
        (widest_subgroup >= 8).then_some(Self { side: side as usize, widest_subgroup: widest_subgroup as usize })
    }
}

/// Rows of one type in one buffer.
#[derive(Clone)]
pub struct WeightRun {
    pub dtype: DType,
    pub buffer: wgpu::Buffer,
    /// Counted through the weights that were uploaded together, expert after expert.
    pub rows: Range<usize>,
}

/// A clone is the same device, and may have other variants.
#[derive(Clone)]
pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub variants: Variants,
    pub matrix_units: Option<MatrixUnits>,
    /// The most in one binding of weights or cache.
    pub binding_bytes: u64,
    /// The bindings of shaders/common.wgsl, which every kernel has.
    layout: wgpu::BindGroupLayout,
    pipelines: Arc<Mutex<Pipelines>>,
    pub weights: Arc<SharedWeights<Vec<WeightRun>>>,
    pub changed: Arc<ChangedKernels>,
    /// wgpu reports failures later, through a callback. The first is the cause of the rest.
    failure: Arc<Mutex<Option<String>>>,
    /// Unlike other failures, this one lasts.
    lost: Arc<OnceLock<String>>,
    pub submissions: Arc<AtomicUsize>,
    /// With this, sources are only listed, and pipelines do nothing.
    #[cfg(test)]
    pub listed: Option<Arc<Mutex<std::collections::BTreeSet<String>>>>,
}

impl Gpu {
    pub fn open(
        adapter: &wgpu::Adapter,
        wanted: Option<Variants>,
        binding_bytes: u64,
        changed: Arc<ChangedKernels>,
    ) -> Result<Self> {
        // Apple's GPUs have no integer dot product, and imitating one is slower than multiplying floats.
        let packed_dot = adapter.get_info().backend != wgpu::Backend::Metal;
        let unroll = adapter.get_info().device_type != wgpu::DeviceType::Cpu;
        let wanted =
            wanted.unwrap_or(Variants { subgroups: true, f16: true, packed_dot, unroll, ..Variants::default() });
        let mut features = adapter.features() & (Features::SUBGROUP | Features::SHADER_F16 | Features::TIMESTAMP_QUERY);
        let matrix_units = MatrixUnits::of(adapter);
        features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, matrix_units.is_some());
        let variants = wanted.within(Variants::possible(features));

        let limits = adapter.limits();
        // Shaders index words with 32 bits.
        let binding_bytes =
            binding_bytes.min(limits.max_storage_buffer_binding_size).min(limits.max_buffer_size).min(1 << 31);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // SAFETY: the one such feature is used only by a variant that the tuner has checked, or that the user has named.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).context(|| "cannot open the device")?;

        let failure = Arc::<Mutex<Option<String>>>::default();
        let lost = Arc::<OnceLock<String>>::default();
        let first = failure.clone();
        let cause = lost.clone();
        let note =
            move |message: String| _ = first.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(message);
        device.set_device_lost_callback(move |reason, message| {
            let detail = if message.is_empty() { format!("{reason:?}") } else { message };
            _ = cause.set(format!("the device is lost ({detail}): if the system reset it for a long step, lower -ub"));
        });
        device.on_uncaptured_error(Arc::new(move |error| match error {
            wgpu::Error::OutOfMemory { .. } => {
                note("the device is out of memory: use a shorter context (-c) or a smaller quantisation".into());
            }
            other => note(other.to_string().split_whitespace().collect::<Vec<_>>().join(" ")),
        }));

        let entry = |binding: u32| {
            let ty = match binding {
                0 => wgpu::BufferBindingType::Uniform,
                _ => wgpu::BufferBindingType::Storage { read_only: ![2, 6].contains(&binding) },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries: Vec<_> = (0..7).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        Ok(Self {
            device,
            queue,
            variants,
            matrix_units,
            binding_bytes,
            layout,
            pipelines: Arc::default(),
            weights: Arc::default(),
            changed,
            failure,
            lost,
            submissions: Arc::default(),
            #[cfg(test)]
            listed: None,
        })
    }

    /// The text of a file in shaders/, or of the user's version of it.
    pub fn shader(&self, file: &str, shipped: &'static str) -> &str {
        self.changed.get(file).unwrap_or(shipped)
    }

    pub fn check(&self) -> Result<()> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.lost
            .get()
            .cloned()
            .or(failure)
            .map_or(Ok(()), |message| Err(Error::system(format_args!("wgpu: {message}"))))
    }

    pub fn submit(&self, commands: Option<wgpu::CommandBuffer>) -> Option<wgpu::SubmissionIndex> {
        self.submissions.fetch_add(1, Ordering::Relaxed);
        self.queue.submit(commands)
    }

    /// Waits for all that is queued.
    pub fn finish(&self) -> Result<()> {
        self.submit(None);
        let polled = self.device.poll(wgpu::PollType::wait_indefinitely());
        self.check()?;
        polled.map(drop).map_err(|error| Error::system(format_args!("wgpu: {error}")))
    }

    pub fn create(&self, bytes: usize, usage: BufferUsages) -> wgpu::Buffer {
        let size = bytes.next_multiple_of(16).max(16) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    }

    pub fn buffer(&self, bytes: usize) -> wgpu::Buffer {
        self.create(
            bytes,
            BufferUsages::STORAGE | BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        )
    }

    /// A buffer that the host can [`Self::read`].
    pub fn staging(&self, bytes: usize) -> wgpu::Buffer {
        self.create(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    pub fn upload(&self, words: &[u32]) -> wgpu::Buffer {
        let buffer = self.buffer(size_of_val(words));
        self.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(words));
        buffer
    }

    pub fn bind_group(&self, buffers: &[wgpu::Buffer; 7]) -> wgpu::BindGroup {
        let entries = buffers
            .iter()
            .zip(0..)
            .map(|(buffer, binding)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() });
        let entries: Vec<_> = entries.collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries,
        })
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Waits for all that is submitted, and shows the start of a staging buffer.
    pub fn read(&self, staging: &wgpu::Buffer, bytes: usize, take: impl FnOnce(&[u8])) -> Result<()> {
        self.read_after(None, staging, bytes, take)
    }

    /// As [`Self::read`], but it need not wait for what came after the submission that filled the buffer.
    pub fn read_after(
        &self,
        submission_index: Option<wgpu::SubmissionIndex>,
        staging: &wgpu::Buffer,
        bytes: usize,
        take: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let failed =
            |error: &dyn fmt::Display| Error::system(format_args!("wgpu: cannot read from the device: {error}"));
        let (done, outcome) = mpsc::channel();
        let range = ..bytes.next_multiple_of(16).max(16) as u64;
        staging.map_async(wgpu::MapMode::Read, range, move |mapped| drop(done.send(mapped)));
        let polled = self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        self.check()?;
        polled.map_err(|error| failed(&error))?;
        outcome.recv().map_err(|error| failed(&error))?.map_err(|error| failed(&error))?;
        take(&staging.get_mapped_range(range).map_err(|error| failed(&error))?[..bytes]);
        staging.unmap();
        Ok(())
    }

    pub fn pipeline(&self, entry: &'static str, source: String, indices: Indices) -> wgpu::ComputePipeline {
        #[cfg(test)]
        let source = match &self.listed {
            Some(listed) => {
                listed.lock().unwrap().insert(source);
                format!("@compute @workgroup_size(1) fn {entry}() {{}}")
            }
            None => source,
        };
        let compile = |(entry, source, _): &(&str, String, Indices)| {
            let shader = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(source.into()) };
            let checks = wgpu::ShaderRuntimeChecks {
                force_loop_bounding: false,
                bounds_checks: indices == Indices::Checked,
                ..wgpu::ShaderRuntimeChecks::checked()
            };
            // SAFETY: every loop in shaders/ counts up to a bound, as docs/benchmarks.md asks of a changed shader too.
            // Indices are trusted only in the shipped products, which clamp their rows and test their experts.
            let module = unsafe { self.device.create_shader_module_trusted(shader, checks) };
            let layout = wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&self.layout)],
                immediate_size: 0,
            };
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&self.device.create_pipeline_layout(&layout)),
                module: &module,
                entry_point: Some(entry),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })
        };
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        pipelines.entry((entry, source, indices)).or_insert_with_key(compile).clone()
    }
}
