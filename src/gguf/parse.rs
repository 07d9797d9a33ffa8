//! The header of one file. Every count and offset is checked against the file's size before it is used.

use std::collections::HashSet;

use super::cursor::{AGAIN, Cursor};
use super::value::Wire;
use super::{Bytes, MAGIC, MAX_DIMS, Metadata, Tensor, Value};
use crate::error::{Context, Result, bail, ensure};
use crate::quant::DType;

/// Says what a file that lacks the magic is instead.
fn describe_stranger(file: &[u8]) -> &'static str {
    let start = String::from_utf8_lossy(&file[..file.len().min(256)]).to_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    if file.is_empty() {
        "the file is empty: download it again"
    } else if start.starts_with("version https://git-lfs") {
        "this is a Git LFS pointer, not the model: run `git lfs pull`, or download the file itself"
    } else if start.starts_with('<') && (start.contains("html") || start.contains("<head")) {
        "this is an HTML page, not the model: download the file itself (on Hugging Face, /resolve/ instead of /blob/)"
    } else if file.get(8..10) == Some(b"{\"") {
        "this is a safetensors file, not GGUF: run `segno convert` on its folder"
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| file.starts_with(*magic)) {
        "this is a GGML file, the format before GGUF: download a GGUF of the model"
    } else {
        "this is not a GGUF file: give the path of a .gguf model"
    }
}

/// The architecture that a file's first bytes name, if they do.
pub fn architecture(beginning: &[u8]) -> Option<String> {
    // The version and the two counts come before the keys.
    let cursor = &mut Cursor { rest: beginning.strip_prefix(MAGIC)?.get(20..)?, nesting: 0 };
    loop {
        let key = String::read(cursor).ok()?;
        let value = Value::read(cursor).ok()?;
        if key == "general.architecture" {
            let stated: String = super::FromValue::from_value(&value)?;
            return Some(super::ollama::usual_architecture(&stated).into());
        }
    }
}

/// Whether a file's first bytes start a header, and more of them may be needed to read it.
pub fn is_cut_in_header(beginning: &[u8]) -> bool {
    beginning.starts_with(MAGIC) && header(beginning).is_err()
}

pub(super) fn parse(file: &Bytes) -> Result<(Metadata, Vec<Tensor>)> {
    let (metadata, entries, length) = header(file)?;
    let alignment = metadata.alignment()?;
    let data_start = length.next_multiple_of(alignment);
    let tensors = entries.into_iter().map(|entry| entry.locate(file, data_start, alignment)).collect::<Result<_>>()?;
    Ok((metadata, tensors))
}

/// With its length.
fn header(file: &[u8]) -> Result<(Metadata, Vec<Entry>, usize)> {
    let Some(rest) = file.strip_prefix(MAGIC) else { bail!("{}", describe_stranger(file)) };
    let cursor = &mut Cursor { rest, nesting: 0 };
    match u32::read(cursor)? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => {
            bail!("this GGUF file is big-endian: download the little-endian one")
        }
        version => bail!("GGUF version {version} is not supported, only 2 and 3: convert the model again"),
    }
    let tensor_count = cursor.count(String::MIN_BYTES + 16)?;
    let key_count = cursor.count(String::MIN_BYTES + Value::MIN_BYTES)?;

    let mut metadata = Metadata::default();
    let mut keys = HashSet::new();
    for _ in 0..key_count {
        let key = String::read(cursor)?;
        let value = Value::read(cursor).map_err(|error| error.during(format_args!("key {key:?}")))?;
        ensure!(keys.insert(key.clone()), "key {key:?} appears twice: {AGAIN}");
        metadata.0.push((key, value));
    }
    let entries: Vec<_> = (0..tensor_count).map(|_| Entry::read(cursor)).collect::<Result<_>>()?;
    Ok((metadata, entries, file.len() - cursor.rest.len()))
}

const I32_TYPE: u32 = 26;
const I64_TYPE: u32 = 27;

/// A tensor as the header declares it.
struct Entry {
    name: String,
    dtype: DType,
    /// For a table of integers, the bytes of each. It is read as floats.
    integer_bytes: Option<usize>,
    dims: Vec<usize>,
    offset: u64,
}

impl Entry {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let name = String::read(cursor)?;
        let rank = u32::read(cursor)? as usize;
        ensure!(rank <= MAX_DIMS, "tensor {name:?} has {rank} dimensions, and the limit is {MAX_DIMS}: {AGAIN}");
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.push(u64::read(cursor)?.try_into().context(|| format!("tensor {name:?} is too large"))?);
        }
        if dims.is_empty() {
            dims.push(1);
        }
        let id = u32::read(cursor)?;
        let integer_bytes =
            [(I32_TYPE, 4), (I64_TYPE, 8)].into_iter().find(|(own, _)| *own == id).map(|(_, bytes)| bytes);
        let dtype = DType::from_id(id).or(integer_bytes.map(|_| DType::F32)).context(|| {
            let known = match id {
                24..=25 => " (integer)",
                28 => " (F64)",
                31..=33 => " (a withdrawn Q4_0 layout)",
                _ => "",
            };
            format!("tensor {name:?} has the unsupported type {id}{known}: use another quantisation, such as Q4_K_M")
        })?;
        Ok(Self { name, dtype, integer_bytes, dims, offset: u64::read(cursor)? })
    }

    fn locate(self, file: &Bytes, data_start: usize, alignment: usize) -> Result<Tensor> {
        let Self { name, dtype, integer_bytes, dims, offset } = self;
        let len = tensor_bytes(&name, dtype, &dims)?.saturating_mul(integer_bytes.map_or(1, |bytes| bytes / 4));
        ensure!(offset.is_multiple_of(alignment as u64), "tensor {name:?} is not aligned to {alignment}: {AGAIN}");
        let end = data_start as u128 + u128::from(offset) + len as u128;
        let size = file.len();
        ensure!(end <= size as u128, "tensor {name:?} ends at byte {end} of {size}: {AGAIN}");
        let mut data = file.slice(end as usize - len..end as usize);
        if let Some(bytes) = integer_bytes {
            data = as_floats(&data, bytes)
                .context(|| format!("tensor {name:?} has an integer that is no index: {AGAIN}"))?;
        }
        Ok(Tensor { name, dtype, dims, data })
    }
}

/// Tables of integers hold tokens or experts, which floats hold exactly.
fn as_floats(integers: &[u8], bytes: usize) -> Option<Bytes> {
    let mut floats = Vec::new();
    for integer in integers.chunks_exact(bytes) {
        let value = integer.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        floats.extend((value <= 1 << f32::MANTISSA_DIGITS).then_some(value as f32)?.to_le_bytes());
    }
    Some(floats.into())
}

/// The size of a tensor's data, if its shape is possible.
pub(super) fn tensor_bytes(name: &str, dtype: DType, dims: &[usize]) -> Result<usize> {
    let cols = dims[0];
    let block = dtype.block_len();
    ensure!(cols.is_multiple_of(block), "tensor {name:?} has rows of {cols}, but {dtype} needs a multiple of {block}");
    // Zeros count as ones here, so that no product of any of the dimensions overflows later.
    let bound = dims.iter().try_fold(size_of::<f32>(), |product, &dim| product.checked_mul(dim.max(1)));
    ensure!(bound.is_some(), "tensor {name:?} has the impossible shape {dims:?}: {AGAIN}");
    Ok(dtype.row_bytes(dims.iter().product()))
}
