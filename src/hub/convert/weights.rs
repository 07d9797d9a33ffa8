//! Safetensors weights, renamed, reordered and encoded for a GGUF file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
};

use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use super::{Config, FileType, read_json, remedy};
use crate::{
    error::{Context, Result, bail, ensure},
    quant::{self, DType},
};

/// Rows encoded between writes, which bounds memory whatever a tensor's size.
const ROWS_AT_ONCE: usize = 1024;

/// The names of the files that hold a folder's weights.
pub fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    let index = read_json(folder, "model.safetensors.index.json")?;
    let Some(map) = index["weight_map"].as_object() else { return Ok(["model.safetensors".into()].into()) };
    let shard = |file: &serde_json::Value| {
        let name = file.as_str().filter(|name| crate::hub::is_safe_path(name));
        name.map(String::from).context(|| format!("model.safetensors.index.json names {file}, outside its folder"))
    };
    map.values().map(shard).collect()
}

pub struct Checkpoint(Vec<(String, Mmap)>);

pub struct Tensor<'a> {
    pub name: String,
    pub dtype: DType,
    /// Innermost first.
    pub dims: Vec<usize>,
    source: &'a [u8],
    source_type: DType,
    /// For Q and K. transformers rotates a head's element `i` with `i + size / 2`; a llama GGUF keeps them adjacent.
    rotated_head: Option<usize>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let open = |name: String| {
            let path = folder.join(&name);
            // SAFETY: the map is only read. As with any model file, nobody may truncate it while it is in use.
            let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            Ok((name, map.context(|| format!("cannot open {} (the weights must be safetensors)", path.display()))?))
        };
        shards(folder)?.into_iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// The tensors to write, each checked against the shape that the configuration implies.
    pub fn plan(&self, config: &Config, file_type: FileType) -> Result<Vec<Tensor<'_>>> {
        let mut found = BTreeMap::<String, TensorView>::new();
        for (name, map) in &self.0 {
            let file = SafeTensors::deserialize(map).context(|| format!("{name} is not safetensors{}", remedy(map)))?;
            found.extend(file.tensors().into_iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq")));
        }
        let [vocab, width, ffn, head] =
            [config.vocab_size, config.hidden_size, config.intermediate_size, config.head_size()].map(|n| n as usize);
        let [queries, keys] = [config.num_attention_heads, config.kv_heads()].map(|heads| heads as usize * head);
        let tied = config.tie_word_embeddings == Some(true) || !found.contains_key("lm_head.weight");
        let matrix = file_type.dtype();
        // Errors in the output projection go straight into the logits, so it keeps 8 bits.
        let output = if file_type == FileType::Q4_0 { DType::Q8_0 } else { matrix };

        let mut plan = Vec::new();
        let mut take = |from: &str, to: &str, shape: &[usize], dtype: DType, rotated_head| -> Result<()> {
            let weight = found.remove(&format!("{from}.weight"));
            let weight = weight.context(|| format!("the weights lack {from}.weight: download every shard"))?;
            let dtype = if width_fits(shape, dtype) { dtype } else { DType::F16 };
            plan.push(Tensor::new(format!("{to}.weight"), &weight, shape, dtype, rotated_head)?);
            if let Some(bias) = found.remove(&format!("{from}.bias")) {
                plan.push(Tensor::new(format!("{to}.bias"), &bias, &shape[..1], DType::F32, rotated_head)?);
            }
            Ok(())
        };
        take("model.embed_tokens", "token_embd", &[vocab, width], if tied { output } else { matrix }, None)?;
        for layer in 0..config.num_hidden_layers {
            for (from, to, shape, rotated_head) in [
                ("input_layernorm", "attn_norm", &[width][..], None),
                ("self_attn.q_proj", "attn_q", &[queries, width], Some(head)),
                ("self_attn.k_proj", "attn_k", &[keys, width], Some(head)),
                ("self_attn.v_proj", "attn_v", &[keys, width], None),
                ("self_attn.o_proj", "attn_output", &[width, queries], None),
                ("post_attention_layernorm", "ffn_norm", &[width], None),
                ("mlp.gate_proj", "ffn_gate", &[ffn, width], None),
                ("mlp.up_proj", "ffn_up", &[ffn, width], None),
                ("mlp.down_proj", "ffn_down", &[width, ffn], None),
            ] {
                let dtype = if shape.len() == 1 { DType::F32 } else { matrix };
                take(
                    &format!("model.layers.{layer}.{from}"),
                    &format!("blk.{layer}.{to}"),
                    shape,
                    dtype,
                    rotated_head,
                )?;
            }
        }
        take("model.norm", "output_norm", &[width], DType::F32, None)?;
        if !tied {
            take("lm_head", "output", &[vocab, width], output, None)?;
        }
        match found.keys().find(|name| *name != "lm_head.weight") {
            Some(name) => bail!("the tensor {name:?} has no place in a llama model: use a GGUF file of this model"),
            None => Ok(plan),
        }
    }
}

fn width_fits(shape: &[usize], dtype: DType) -> bool {
    shape.last().is_some_and(|width| width.is_multiple_of(dtype.block_len()))
}

impl<'a> Tensor<'a> {
    fn new(
        name: String,
        view: &TensorView<'a>,
        shape: &[usize],
        dtype: DType,
        rotated_head: Option<usize>,
    ) -> Result<Self> {
        ensure!(
            view.shape() == shape && !shape.contains(&0),
            "{name} has the shape {:?}, but config.json implies {shape:?}",
            view.shape()
        );
        let source_type = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("{name} is {other:?}: only F32, F16 and BF16 weights can be converted"),
        };
        let dims = shape.iter().rev().copied().collect();
        Ok(Self { name, dtype, dims, source: view.data(), source_type, rotated_head })
    }

    pub fn source_bytes(&self) -> u64 {
        self.source.len() as u64
    }

    pub fn encode(&self, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        // A vector is a column, so that a bias is reordered as its matrix's rows are.
        let (width, rows) = if let [width, rows] = self.dims[..] { (width, rows) } else { (1, self.dims[0]) };
        let stride = self.source_type.row_bytes(width);
        let encode_row = |values: &mut Vec<f32>, row: usize| {
            let from = self.rotated_head.map_or(row, |head| row - row % head + row % head / 2 + row % 2 * (head / 2));
            quant::decode(self.source_type, &self.source[from * stride..][..stride], values);
            let mut bytes = Vec::with_capacity(self.dtype.row_bytes(width));
            quant::encode(self.dtype, values, &mut bytes).map(|()| bytes)
        };
        for first in (0..rows).step_by(ROWS_AT_ONCE) {
            let batch = (first..rows.min(first + ROWS_AT_ONCE)).into_par_iter();
            write(&batch.map_init(|| vec![0.0; width], encode_row).collect::<Result<Vec<_>>>()?.concat())?;
        }
        Ok(())
    }
}
