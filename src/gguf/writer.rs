//! Writes a GGUF version 3 file without holding its tensors in memory.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use super::parse::tensor_bytes;
use super::value::Wire;
use super::{MAGIC, MAX_DIMS, Metadata, Value};
use crate::error::{Error, Result, ensure};
use crate::quant::DType;

/// The header of a file to come. Set keys and declare tensors, then [`Writer::start`] and write their data in order.
#[derive(Default)]
pub struct Writer {
    metadata: Metadata,
    tensors: Vec<Declared>,
}

struct Declared {
    name: String,
    dtype: DType,
    dims: Vec<usize>,
    bytes: usize,
}

impl Writer {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets or replaces a key.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(key, value.into());
    }

    /// Declares the next tensor, with its innermost dimension first.
    pub fn declare(&mut self, name: &str, dtype: DType, dims: &[usize]) -> Result<()> {
        ensure!((1..=MAX_DIMS).contains(&dims.len()), "tensor {name:?} must have 1 to {MAX_DIMS} dimensions");
        ensure!(self.tensors.iter().all(|tensor| tensor.name != name), "tensor {name:?} is declared twice");
        let bytes = tensor_bytes(name, dtype, dims)?;
        self.tensors.push(Declared { name: name.into(), dtype, dims: dims.into(), bytes });
        Ok(())
    }

    /// Writes a file whose data comes from `fill`. It appears under its name only once it is complete.
    pub fn save(self, path: &Path, fill: impl FnOnce(&mut DataWriter<BufWriter<File>>) -> Result<()>) -> Result<()> {
        ensure!(!path.exists() || path.is_file(), "{} is not a plain file: name one with -o", path.display());
        let partial = path.with_added_extension(format!("{}.part", std::process::id()));
        let failed = |cause| Error::system(format_args!("cannot write {}: {cause}", path.display()));
        let write = || {
            let mut data = self.start(BufWriter::new(File::create(&partial).map_err(failed)?))?;
            fill(&mut data)?;
            data.finish()?.get_ref().sync_all().and_then(|()| fs::rename(&partial, path)).map_err(failed)
        };
        write().inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    /// Writes the header.
    pub fn start<W: Write>(self, out: W) -> Result<DataWriter<W>> {
        let alignment = self.metadata.alignment()?;
        let mut header = MAGIC.to_vec();
        3u32.write(&mut header);
        (self.tensors.len() as u64).write(&mut header);
        (self.metadata.0.len() as u64).write(&mut header);
        for (key, value) in &self.metadata.0 {
            key.write(&mut header);
            value.write(&mut header);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            tensor.name.write(&mut header);
            (tensor.dims.len() as u32).write(&mut header);
            for &dim in tensor.dims.iter() {
                (dim as u64).write(&mut header);
            }
            tensor.dtype.id().write(&mut header);
            offset.write(&mut header);
            offset += tensor.bytes.next_multiple_of(alignment) as u64;
        }
        let pending = self.tensors.into_iter().filter(|tensor| tensor.bytes > 0).collect();
        let mut data = DataWriter { out, alignment, pending, written: 0 };
        data.out.write_all(&header).map_err(failed)?;
        data.pad(header.len())?;
        Ok(data)
    }
}

/// Takes the data of the declared tensors, in order and in pieces of any size, and adds the padding.
pub struct DataWriter<W> {
    out: W,
    alignment: usize,
    pending: VecDeque<Declared>,
    /// Bytes of the first pending tensor that are out.
    written: usize,
}

impl<W: Write> DataWriter<W> {
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            ensure!(!self.pending.is_empty(), "{} bytes more than the declared tensors hold", bytes.len());
            let total = self.pending[0].bytes;
            let (piece, rest) = bytes.split_at(bytes.len().min(total - self.written));
            self.out.write_all(piece).map_err(failed)?;
            self.written += piece.len();
            bytes = rest;
            if self.written == total {
                self.pad(total)?;
                self.pending.pop_front();
                self.written = 0;
            }
        }
        Ok(())
    }

    /// Checks that every tensor is complete, and flushes.
    pub fn finish(mut self) -> Result<W> {
        ensure!(self.pending.is_empty(), "tensor {:?} lacks some of its data", self.pending[0].name);
        self.out.flush().map_err(failed)?;
        Ok(self.out)
    }

    fn pad(&mut self, after: usize) -> Result<()> {
        let mut zeros = io::repeat(0).take((after.next_multiple_of(self.alignment) - after) as u64);
        io::copy(&mut zeros, &mut self.out).map(drop).map_err(failed)
    }
}

fn failed(cause: io::Error) -> Error {
    Error::system(format_args!("cannot write the GGUF file: {cause}"))
}
