//! `segno convert`: a folder of safetensors to a GGUF file.

use std::path::PathBuf;

use crate::{
    error::{Context, Result},
    hub::convert::{FileType, convert},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A llama, mistral, BERT or RoBERTa model saved by transformers
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The type of the matrices
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", default_value = "q8_0", ignore_case = true)]
    file_type: FileType,
    /// The file to write [default: DIR/NAME-TYPE.gguf]
    #[arg(short, long, alias = "outfile", value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let folder = args.folder.canonicalize().context(|| format!("cannot open {}", args.folder.display()))?;
    let name = folder.file_name().map_or("model".into(), |name| name.to_string_lossy());
    let output = args.output.unwrap_or_else(|| args.folder.join(format!("{name}-{}.gguf", args.file_type.dtype())));
    convert(&args.folder, &name, args.file_type, &output)?;
    super::say(output.display())
}
