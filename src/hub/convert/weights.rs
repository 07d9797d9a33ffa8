//! Safetensors weights, renamed, reordered and encoded for a GGUF file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
};

use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use super::{read_json, remedy};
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

    pub fn tensors(&self) -> Result<BTreeMap<String, TensorView<'_>>> {
        let mut found = BTreeMap::new();
        for (name, map) in &self.0 {
            let file = SafeTensors::deserialize(map).context(|| format!("{name} is not safetensors{}", remedy(map)))?;
            found.extend(file.tensors());
        }
        Ok(found)
    }
}

pub fn width_fits(shape: &[usize], dtype: DType) -> bool {
    shape.last().is_some_and(|width| width.is_multiple_of(dtype.block_len()))
}

impl<'a> Tensor<'a> {
    pub fn new(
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

    /// A matrix less its first rows.
    pub fn without_rows(mut self, count: usize) -> Self {
        if let [width, rows] = &mut self.dims[..] {
            self.source = &self.source[count * self.source_type.row_bytes(*width)..];
            *rows -= count;
        }
        self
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
