//! GGUF files with a real model's shapes and quant mix but random weights, for benchmarks without a network.

mod families;
mod qwen4;

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;

use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Writer;
use crate::quant::{self, DType};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Preset {
    #[value(name = "llama-3.2-1b")]
    Llama32_1b,
    #[value(name = "llama-2-7b")]
    Llama2_7b,
    #[value(name = "llama-3-8b")]
    Llama3_8b,
    #[value(name = "gemma-3-4b")]
    Gemma3_4b,
    #[value(name = "qwen3.5-9b")]
    Qwen35_9b,
    #[value(name = "qwen3-30b-a3b")]
    Qwen3_30bA3b,
    #[value(name = "lfm2-1.2b")]
    Lfm2_1b,
    #[value(name = "nemotron-nano-9b")]
    NemotronNano9b,
    #[value(name = "glm-4.7-flash")]
    Glm47Flash,
    #[value(name = "qwen3.8-flash-next")]
    Qwen38FlashNext,
}

#[derive(Clone, Copy)]
pub struct Shape {
    architecture: &'static str,
    pub layers: usize,
    pub vocabulary: usize,
    pub width: usize,
    /// The width of the feed-forward block, or of one expert.
    pub hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    tied: bool,
    /// Whether an MTP layer follows the others.
    pub has_head: bool,
}

/// The unknown token, the start and the end of text, and the bytes.
const FIXED_TOKENS: usize = 3 + 256;
/// Weights are cut from this many random values of each type. The factor is a prime, so that rows seldom repeat.
const POOL_VALUES: usize = 16_381 * 256;
const WEIGHT_RMS: f32 = 0.02;

impl Preset {
    pub fn shape(self) -> Shape {
        let (architecture, sizes, tied) = match self {
            Self::Llama32_1b => ("llama", [16, 128_256, 2048, 8192, 32, 8, 64], true),
            Self::Llama2_7b => ("llama", [32, 32_000, 4096, 11_008, 32, 32, 128], false),
            Self::Llama3_8b => ("llama", [32, 128_256, 4096, 14_336, 32, 8, 128], false),
            Self::Gemma3_4b => ("gemma3", [34, 262_144, 2560, 10_240, 8, 4, 256], true),
            Self::Qwen35_9b => ("qwen35", [32, 248_320, 4096, 12_288, 16, 4, 256], false),
            Self::Qwen3_30bA3b => ("qwen3moe", [48, 151_936, 2048, 768, 32, 4, 128], false),
            Self::Lfm2_1b => ("lfm2", [16, 65_536, 2048, 8192, 32, 8, 64], true),
            Self::NemotronNano9b => ("nemotron_h", [56, 131_072, 4480, 15_680, 40, 8, 128], false),
            Self::Glm47Flash => ("deepseek2", [47, 154_880, 2048, 1536, 20, 1, 576], false),
            Self::Qwen38FlashNext => ("qwen4exp", [48, 248_320, 2560, 640, 24, 2, 256], false),
        };
        let [layers, vocabulary, width, hidden, heads, kv_heads, head_dim] = sizes;
        Shape { architecture, layers, vocabulary, width, hidden, heads, kv_heads, head_dim, tied, has_head: false }
    }
}

/// Which type each matrix has.
#[derive(Debug, Clone, Copy)]
pub struct Mix {
    base: DType,
    /// As in Q4_K_M, about half the layers have V and the down projection in Q6_K.
    medium: bool,
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let upper = name.to_ascii_uppercase();
        let medium = ["Q4_K_M", "Q5_K_M"].contains(&upper.as_str());
        let base = DType::ALL.iter().find(|dtype| dtype.name() == if medium { &upper[..4] } else { &upper });
        let base =
            base.context(|| format!("unknown type {name:?}: use q4_k_m, q5_k_m or a tensor type such as q4_0"))?;
        Ok(Self { base: *base, medium })
    }
}

impl Mix {
    fn output(self) -> DType {
        if self.base.row_bytes(256) < DType::Q6_K.row_bytes(256) { DType::Q6_K } else { self.base }
    }

    fn sensitive(self, layer: usize, layers: usize) -> DType {
        let more_bits = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        if self.medium && more_bits { DType::Q6_K } else { self.base }
    }
}

/// The types of one layer's matrices.
#[derive(Clone, Copy)]
struct Types {
    base: DType,
    /// Of V and the down projection.
    sensitive: DType,
}

enum Fill {
    Random(DType),
    Constant(f32),
}

#[derive(Default)]
struct Tensors {
    /// Put before each name.
    prefix: String,
    list: Vec<(String, Fill, Vec<usize>)>,
}

impl Tensors {
    /// Rows that are no whole number of blocks get the type that llama-quantize falls back to.
    fn matrix(&mut self, name: &str, dtype: DType, dims: &[usize]) {
        let dtype = match dtype {
            _ if dims[0].is_multiple_of(dtype.block_len()) => dtype,
            DType::Q4_K => DType::Q5_0,
            DType::Q5_K => DType::Q5_1,
            DType::Q6_K => DType::Q8_0,
            _ => DType::IQ4_NL,
        };
        self.list.push((format!("{}{name}.weight", self.prefix), Fill::Random(dtype), dims.into()));
    }

    fn constant(&mut self, name: &str, value: f32, dims: &[usize]) {
        self.list.push((format!("{}{name}", self.prefix), Fill::Constant(value), dims.into()));
    }

    fn norms(&mut self, names: &[&str], width: usize) {
        for name in names.iter() {
            self.constant(&format!("{name}.weight"), 1.0, &[width]);
        }
    }
}

impl Shape {
    fn tensors(&self, mix: Mix) -> Tensors {
        let mut t = Tensors::default();
        let dims = [self.width, self.vocabulary];
        t.matrix("token_embd", if self.tied { mix.output() } else { mix.base }, &dims);
        match self.architecture {
            "lfm2" => t.norms(&["token_embd_norm"], self.width),
            "qwen4exp" => {
                self.connection(&mut t, "output_hc", false, mix.base);
                self.ngrams(&mut t, mix.base);
            }
            _ => t.norms(&["output_norm"], self.width),
        }
        if !self.tied {
            t.matrix("output", mix.output(), &dims);
        }
        for layer in 0..self.layers {
            t.prefix = format!("blk.{layer}.");
            self.layer(&mut t, layer, Types { base: mix.base, sensitive: mix.sensitive(layer, self.layers) });
        }
        if self.has_head {
            t.prefix = format!("blk.{}.", self.layers);
            self.layer(
                &mut t,
                self.layers,
                Types { base: mix.base, sensitive: mix.sensitive(self.layers, self.layers) },
            );
            t.matrix("nextn.eh_proj", mix.base, &[2 * self.width, self.width]);
            t.norms(&["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], self.width);
        }
        t
    }

    fn describe(&self, writer: &mut Writer) {
        let key = |name: &str| format!("{}.{name}", self.architecture);
        writer.set("general.architecture", self.architecture);
        writer.set("general.name", "random weights");
        writer.set(&key("attention.layer_norm_rms_epsilon"), 1e-5_f32);
        writer.set(&key("rope.freq_base"), 5e5_f32);
        let common = [
            ("block_count", self.layers + usize::from(self.has_head)),
            ("context_length", 131_072),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_dim),
            ("attention.value_length", self.head_dim),
        ];
        for (name, value) in
            common.into_iter().chain(self.has_head.then_some(("nextn_predict_layers", 1))).chain(self.own_sizes())
        {
            writer.set(&key(name), value as u32);
        }
        for (name, value) in self.own_settings() {
            writer.set(&key(name), value);
        }
        self.describe_tokenizer(writer);
    }

    /// SentencePiece: the fixed tokens, then numbers.
    fn describe_tokenizer(&self, writer: &mut Writer) {
        let token = |id: usize| match id {
            0 => ("<unk>".to_owned(), 2),
            1 | 2 => (["<s>", "</s>"][id - 1].to_owned(), 3),
            3..FIXED_TOKENS => (format!("<0x{:02X}>", id - 3), 6),
            _ => (format!("▁{}", id - FIXED_TOKENS), 1),
        };
        let (texts, kinds): (Vec<String>, Vec<i32>) = (0..self.vocabulary).map(token).unzip();
        writer.set("tokenizer.ggml.model", "llama");
        writer.set("tokenizer.ggml.tokens", texts);
        writer.set("tokenizer.ggml.token_type", kinds);
        writer.set("tokenizer.ggml.scores", vec![0.0_f32; self.vocabulary]);
        writer.set("tokenizer.ggml.bos_token_id", 1_u32);
        writer.set("tokenizer.ggml.eos_token_id", 2_u32);
    }

    pub fn write(&self, mix: Mix, path: &Path) -> Result<()> {
        ensure!((1..=1024).contains(&self.layers), "--layers must be from 1 to 1024");
        ensure!(
            (FIXED_TOKENS..=1 << 20).contains(&self.vocabulary),
            "--vocabulary must be from {FIXED_TOKENS} to 1048576"
        );
        ensure!(!self.has_head || self.architecture == "qwen35", "--head needs a Qwen3.5 shape");
        let mut writer = Writer::new();
        let tensors = self.tensors(mix).list;
        self.describe(&mut writer);
        for (name, fill, dims) in &tensors {
            writer.declare(name, if let Fill::Random(dtype) = fill { *dtype } else { DType::F32 }, dims)?;
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let mut pools = HashMap::new();
        writer.save(path, |data| {
            for (_, fill, dims) in &tensors {
                let count = dims.iter().product();
                match *fill {
                    Fill::Constant(value) => data.write(bytemuck::cast_slice(&vec![value; count]))?,
                    Fill::Random(dtype) => {
                        let pool = pools
                            .entry(dtype)
                            .or_insert_with(|| quant::random(dtype, POOL_VALUES, WEIGHT_RMS, &mut rng));
                        let (mut left, mut from) =
                            (dtype.row_bytes(count), dtype.row_bytes(256 * rng.usize(..POOL_VALUES / 256)));
                        while left > 0 {
                            let piece = &pool[from..pool.len().min(from + left)];
                            data.write(piece)?;
                            (left, from) = (left - piece.len(), 0);
                        }
                    }
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::gguf::Gguf;
    use crate::models::Model;

    #[test]
    fn presets_have_their_models_parameter_counts() {
        for (preset, billions) in
            Preset::value_variants().iter().zip([1.24, 6.74, 8.03, 3.88, 8.95, 30.53, 1.17, 8.89, 29.94, 176.94])
        {
            let tensors = preset.shape().tensors("f16".parse().unwrap()).list;
            let count: usize = tensors.iter().map(|tensor| tensor.2.iter().product::<usize>()).sum();
            assert!((count as f64 / 1e9 - billions).abs() < 0.01, "{preset:?} has {count}");
        }
    }

    #[test]
    fn every_preset_loads_with_its_tokenizer() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("random.gguf");
        for preset in Preset::value_variants() {
            let shape = Shape { layers: 4, vocabulary: 300, width: 256, hidden: 256, ..preset.shape() };
            shape.write("Q4_K_M".parse().unwrap(), &path).unwrap();
            let gguf = Gguf::open(&path).unwrap();
            let program = Model::new(&gguf).unwrap().program;
            let types: Vec<DType> = program.weights().iter().map(|weight| weight.dtype).collect();
            assert!(types.contains(&DType::Q4_K) && types.contains(&DType::Q6_K), "{preset:?}");
            assert_eq!(crate::text::Tokenizer::from_gguf(&gguf).unwrap().vocab_size(), program.output_width());
        }
    }
}
