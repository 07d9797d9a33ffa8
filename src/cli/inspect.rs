//! `segno inspect`: the metadata and tensors of a GGUF file.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use serde_json::{Map, json};

use super::source::SourceArgs;
use crate::error::{Error, Result};
use crate::gguf::Gguf;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, or a repository as OWNER/NAME[:QUANT]
    #[arg(value_name = "MODEL")]
    name: Option<PathBuf>,
    /// Print JSON, with every string and array in full
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(name) = &args.name {
        args.source.choose(name);
    }
    let model = Gguf::open(&args.source.path()?)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = if args.json { print_json(&model, &mut out) } else { print_tables(&model, &mut out) };
    match printed.and_then(|()| out.flush()) {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::system(format!("cannot print: {error}"))),
        _ => Ok(()),
    }
}

fn print_json(model: &Gguf, out: &mut impl Write) -> io::Result<()> {
    let metadata: Map<_, _> = model.metadata().map(|(key, value)| (key.into(), json!(value))).collect();
    let tensors: Vec<_> = (model.tensors().iter())
        .map(|t| json!({"name": t.name, "type": t.dtype.name(), "dims": t.dims, "bytes": t.data.len()}))
        .collect();
    writeln!(out, "{:#}", json!({"file_bytes": model.file_bytes(), "metadata": metadata, "tensors": tensors}))
}

fn print_tables(model: &Gguf, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{} metadata keys", model.metadata().len())?;
    for (key, value) in model.metadata() {
        writeln!(out, "  {:44} {:15} {value}", key.escape_debug().to_string(), value.type_name())?;
    }
    writeln!(out, "\n{} tensors, innermost dimension first", model.tensors().len())?;
    let mut totals = BTreeMap::<_, (usize, usize)>::new();
    for tensor in model.tensors() {
        let name = tensor.name.escape_debug().to_string();
        let dims = format!("{:?}", tensor.dims);
        writeln!(out, "  {name:44} {:8} {dims:24} {:>12} bytes", tensor.dtype, tensor.data.len())?;
        let (values, bytes) = totals.entry(tensor.dtype).or_default();
        *values += tensor.dims.iter().product::<usize>();
        *bytes += tensor.data.len();
    }
    writeln!(out, "\n{} bytes on disk", model.file_bytes())?;
    totals
        .iter()
        .try_for_each(|(dtype, (values, bytes))| writeln!(out, "  {dtype:8} {values:>14} values {bytes:>14} bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixture;

    #[test]
    fn both_forms_list_keys_and_tensors() {
        let model = Gguf::open(&fixture("llama.gguf")).unwrap();
        let mut text = Vec::new();
        let mut json = Vec::new();
        print_tables(&model, &mut text).unwrap();
        print_json(&model, &mut json).unwrap();

        let text = String::from_utf8(text).unwrap();
        let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert!(lines.contains(&"general.architecture string \"llama\"".into()), "{text}");
        assert!(lines.contains(&"token_embd.weight F16 [256, 768] 393216 bytes".into()), "{text}");

        let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
        assert_eq!(json["metadata"]["tokenizer.ggml.tokens"].as_array().unwrap().len(), 768);
        let embedding = json!({"name": "token_embd.weight", "type": "F16", "dims": [256, 768], "bytes": 393216});
        assert!(json["tensors"].as_array().unwrap().contains(&embedding));
    }
}
