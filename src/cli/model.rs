//! The flags of every command that loads a model.

pub mod sweep;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::memory::MemoryArgs;
use super::rope::RopeArgs;
use super::source::SourceArgs;
use crate::error::{Context, Result};
use crate::gguf::Gguf;
use crate::hub::Hub;
use crate::placement;
use crate::placement::{DeviceChoice, Devices, Offload};
use crate::program::{CacheType, Program};
use crate::quant::DType;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// Replace a metadata value; TYPE is int, float, bool or str
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',')]
    override_kv: Vec<String>,
    /// auto, or a list of cpu, cuda[:N], wgpu[:N] and reference
    #[arg(long, visible_alias = "dev", env = "LLAMA_ARG_DEVICE", default_value = "auto")]
    pub device: DeviceChoice,
    /// How many of the last layers, the head among them, run on the GPUs: a number, all, or auto for as many as fit
    #[arg(long, visible_alias = "ngl", alias = "gpu-layers", env = "LLAMA_ARG_N_GPU_LAYERS", value_name = "N")]
    #[arg(default_value = "auto", allow_negative_numbers = true, value_parser = gpu_layers)]
    n_gpu_layers: std::option::Option<usize>,
    /// Each device's share of the layers, such as 3,1 [default: by free memory]
    #[arg(long, visible_alias = "ts", env = "LLAMA_ARG_TENSOR_SPLIT", value_name = "N,...", value_parser = shares)]
    tensor_split: Option<Shares>,
    /// Keep all experts in RAM
    #[arg(long, visible_alias = "cmoe", env = "LLAMA_ARG_CPU_MOE", value_parser = clap::builder::BoolishValueParser::new())]
    cpu_moe: bool,
    /// Keep the experts of the first N layers in RAM
    #[arg(long, visible_alias = "ncmoe", env = "LLAMA_ARG_N_CPU_MOE", value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// CPU threads; 0 or -1 means one for each core
    #[arg(short, long, env = "LLAMA_ARG_THREADS", default_value_t = -1, allow_negative_numbers = true)]
    threads: i32,
    /// The most tokens in one step; the smaller of this and --ubatch-size counts
    #[arg(short, long, env = "LLAMA_ARG_BATCH", default_value = "2048", value_name = "N")]
    batch_size: NonZeroUsize,
    /// The most tokens in one step [default: 512, or --batch-size where experts are sent to a GPU]
    #[arg(long, visible_alias = "ub", env = "LLAMA_ARG_UBATCH", value_name = "N")]
    ubatch_size: Option<NonZeroUsize>,
    /// How cached keys are stored: f16, bf16, q8_0 or q4_0
    #[arg(long, visible_alias = "ctk", env = "LLAMA_ARG_CACHE_TYPE_K", default_value = "f16", value_parser = cache_type)]
    cache_type_k: DType,
    /// How cached values are stored: f16, bf16, q8_0 or q4_0
    #[arg(long, visible_alias = "ctv", env = "LLAMA_ARG_CACHE_TYPE_V", default_value = "f16", value_parser = cache_type)]
    cache_type_v: DType,
    #[command(flatten)]
    rope: RopeArgs,
    #[command(flatten)]
    memory: MemoryArgs,
}

type Shares = Vec<f32>;

/// As in llama.cpp, -1 means auto and -2 all.
fn gpu_layers(text: &str) -> Result<Option<usize>> {
    match text {
        "auto" | "-1" => Ok(None),
        "all" | "-2" => Ok(Some(usize::MAX)),
        number => number.parse().ok().map(Some).context(|| "write a number, all or auto"),
    }
}

fn shares(text: &str) -> Result<Shares> {
    text.split([',', '/']).map(|share| share.trim().parse().ok().context(|| "write shares such as 3,1")).collect()
}

pub fn cache_type(name: &str) -> Result<DType> {
    let found = CacheType::DTYPES.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name));
    found.context(|| "the cache types are f16, bf16, q8_0 and q4_0")
}

impl ModelArgs {
    pub fn hub(&self) -> Result<Hub> {
        self.source.hub()
    }

    pub fn path(&self) -> Result<PathBuf> {
        self.source.path()
    }

    pub fn open(&self, path: &std::path::Path) -> Result<Gguf> {
        let mut gguf = Gguf::open(path)?;
        self.override_kv.iter().try_for_each(|setting| gguf.set_override(setting))?;
        self.rope.apply(&mut gguf)?;
        Ok(gguf)
    }

    pub fn threads(&self) -> Option<usize> {
        usize::try_from(self.threads).ok().filter(|&threads| threads > 0)
    }

    pub fn offload(&self) -> Offload {
        Offload {
            gpu_layers: self.n_gpu_layers,
            shares: self.tensor_split.clone().unwrap_or_default(),
            cpu_experts: self.cpu_moe.then_some(usize::MAX).or(self.n_cpu_moe),
            memory: self.memory.memory_use(),
            ..Offload::default()
        }
    }

    pub fn open_devices(&self, program: &Program) -> Result<Devices> {
        placement::choose(&self.device, self.offload(), self.threads(), program)
    }

    pub fn repository(&self) -> Option<&str> {
        self.source.repository()
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size.get()
    }

    pub fn step_rows(&self) -> usize {
        self.batch_size().min(self.ubatch_size.map_or(placement::Options::default().step_rows, NonZeroUsize::get))
    }

    /// What the step may grow to.
    pub fn long_step_rows(&self) -> Option<usize> {
        Some(self.batch_size()).filter(|&rows| self.ubatch_size.is_none() && rows > self.step_rows())
    }

    pub fn cache_type(&self) -> CacheType {
        CacheType { k: self.cache_type_k, v: self.cache_type_v }
    }
}
