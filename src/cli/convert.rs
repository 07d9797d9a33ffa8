//! `segno convert`: a folder of safetensors to a GGUF file.

use std::path::{Path, PathBuf};

use crate::{
    error::{Context, Result, ensure},
    hub::{
        convert::{FileType, convert},
        repository_of_snapshot,
    },
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A llama, mistral, BERT or RoBERTa model saved by transformers
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The type of the matrices
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", default_value = "q8_0", ignore_case = true)]
    file_type: FileType,
    /// The file to write [default: DIR/NAME-TYPE.gguf, or for a folder in the Hugging Face cache ./NAME-TYPE.gguf]
    #[arg(short, long, alias = "outfile", value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let folder = args.folder.canonicalize().context(|| format!("cannot open {}", args.folder.display()))?;
    // A snapshot's folder is named after a commit, and belongs to the cache.
    let repository = repository_of_snapshot(&folder);
    let name = repository.as_deref().map_or(folder.as_path(), Path::new).file_name();
    let name = name.map_or("model".into(), |name| name.to_string_lossy());
    let place = if repository.is_some() { Path::new("") } else { &args.folder };
    let is_in_cache = || {
        std::env::current_dir().is_ok_and(|here| folder.ancestors().nth(3).is_some_and(|cache| here.starts_with(cache)))
    };
    ensure!(
        args.output.is_some() || repository.is_none() || !is_in_cache(),
        "the current folder is in the Hugging Face cache: name a file outside it with -o"
    );
    let output = args.output.unwrap_or_else(|| place.join(format!("{name}-{}.gguf", args.file_type.dtype())));
    convert(&args.folder, &name, args.file_type, &output)?;
    super::say(output.display())
}
