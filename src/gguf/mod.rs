//! GGUF files, versions 2 and 3: a checked parser over a memory map, and a writer.

#[cfg(unix)]
mod bus_error;
mod bytes;
mod cursor;
mod mapped;
mod ollama;
mod parse;
#[cfg(test)]
mod tests;
mod value;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::bytes::Bytes;
pub use self::mapped::{FileVersion, MappedFile};
pub use self::parse::{architecture, is_cut_in_header};
use crate::error::{Context, Result, bail, ensure};
use crate::quant::{self, DType};
pub use value::{FromValue, Value};
pub use writer::Writer;

const MAGIC: &[u8] = b"GGUF";
const MAX_DIMS: usize = 4;

#[derive(Debug, Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: DType,
    /// Innermost first, and never empty: a matrix is `[cols, rows]`.
    pub dims: Vec<usize>,
    pub data: Bytes,
}

impl Tensor {
    pub fn floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.dims.iter().product()];
        quant::decode(self.dtype, &self.data, &mut values);
        values
    }
}

/// Keys and values in file order.
#[derive(Debug, Clone, Default)]
struct Metadata(Vec<(String, Value)>);

impl Metadata {
    fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    fn opt<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let mismatch = || format!("metadata key {key} is {} {value}, but must be {}", value.type_name(), T::expected());
        T::from_value(value).context(mismatch).map(Some)
    }

    fn set(&mut self, key: &str, value: Value) {
        match self.0.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key.into(), value)),
        }
    }

    fn alignment(&self) -> Result<usize> {
        let alignment = self.opt::<u32>("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}, but must be a power of two");
        Ok(alignment as usize)
    }
}

/// A model file, or all the parts of a split one.
#[derive(Debug, Clone)]
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    files: Vec<Arc<MappedFile>>,
}

impl Gguf {
    /// Maps a file. Any part of a split model opens the whole, and Ollama's files get llama.cpp's names.
    pub fn open(path: &Path) -> Result<Self> {
        let mut model = Self::open_part(path)?;
        let parts = model.opt::<usize>("split.count")?.unwrap_or(1);
        if parts > 1 {
            model = Self::join(path, parts)?;
        }
        model
            .translate_from_ollama()
            .and_then(|()| model.index_tensors())
            .map_err(|error| error.during(path.display()))?;
        Ok(model)
    }

    fn index_tensors(&mut self) -> Result<()> {
        self.by_name.clear();
        for (index, tensor) in self.tensors.iter().enumerate() {
            let unique = self.by_name.insert(tensor.name.clone(), index).is_none();
            ensure!(unique, "tensor {:?} appears twice: convert the model again", tensor.name);
        }
        Ok(())
    }

    fn open_part(path: &Path) -> Result<Self> {
        let name = path.display();
        let kind = path.metadata().context(|| format!("cannot open the model {name}"))?;
        ensure!(
            !kind.is_dir(),
            "{name} is a folder: name a .gguf file, or run `segno convert` on a safetensors folder"
        );
        ensure!(kind.is_file(), "{name} is not a regular file: save the model to disk first");
        let file = File::open(path).context(|| format!("cannot open the model {name}"))?;
        let file = Arc::new(MappedFile::new(file, path).context(|| format!("cannot map {name} into memory"))?);
        let bytes = Bytes::mapped(file.clone());
        let (metadata, tensors) = parse::parse(&bytes).map_err(|error| error.during(&name))?;
        bytes.release();
        Ok(Self { metadata, tensors, by_name: HashMap::new(), files: vec![file] })
    }

    fn join(any_part: &Path, parts: usize) -> Result<Self> {
        let open = |index: usize| {
            let path = part_path(any_part, index, parts)?;
            let name = path.display();
            ensure!(path.exists(), "{name} is missing: download all {parts} parts into one folder");
            let part = Self::open_part(&path)?;
            let fits = part.opt("split.no")? == Some(index) && part.opt("split.count")? == Some(parts);
            ensure!(fits, "{name} is not part {} of {parts} as its name says: download it again", index + 1);
            Ok(part)
        };
        let mut model = open(0)?;
        for index in 1..parts {
            let part = open(index)?;
            model.tensors.extend(part.tensors);
            model.files.extend(part.files);
        }
        let found = model.tensors.len();
        let name = any_part.display();
        let wanted = model.opt("split.tensors.count")?.unwrap_or(found);
        ensure!(found == wanted, "the parts of {name} hold {found} tensors, not {wanted}: download them all again");
        Ok(model)
    }

    /// A key that may be absent, but not of the wrong type.
    pub fn opt<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.opt(key)
    }

    pub fn req<T: FromValue>(&self, key: &str) -> Result<T> {
        self.opt(key)?
            .context(|| format!("the model lacks the metadata key {key}: convert it again, or use --override-kv"))
    }

    /// Sets a key from `KEY=TYPE:VALUE`, where the type is `int`, `float`, `bool` or `str`.
    pub fn set_override(&mut self, setting: &str) -> Result<()> {
        let parsed = setting.split_once('=').filter(|(key, _)| !key.is_empty()).and_then(|(key, typed)| {
            let value = match typed.split_once(':')? {
                ("int", text) => Value::I64(text.parse().ok()?),
                ("float", text) => Value::F64(text.parse().ok()?),
                ("bool", text) => Value::Bool(text.parse().ok()?),
                ("str", text) => text.into(),
                _ => return None,
            };
            Some((key, value))
        });
        let Some((key, value)) = parsed else {
            bail!("cannot read the override {setting:?}: write KEY=int:8, KEY=float:0.5, KEY=bool:true or KEY=str:text")
        };
        self.metadata.set(key, value);
        Ok(())
    }

    pub fn metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.metadata.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// The size on disk, of all parts together.
    pub fn file_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.map.len() as u64).sum()
    }

    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.data.len() as u64).sum()
    }

    /// One for each part.
    pub fn files(&self) -> &[Arc<MappedFile>] {
        &self.files
    }
}

/// The path of part `index`, counted from 0, of the model that `any_part` belongs to.
fn part_path(any_part: &Path, index: usize, parts: usize) -> Result<PathBuf> {
    let tail = format!("-of-{parts:05}.gguf");
    let stem = any_part.file_name().and_then(|name| name.to_str()?.strip_suffix(&tail)?.rsplit_once('-'));
    let Some((stem, _)) = stem else {
        bail!("{} is one of {parts} parts: name them NAME-00001{tail} and so on", any_part.display())
    };
    Ok(any_part.with_file_name(format!("{stem}-{:05}{tail}", index + 1)))
}
