//! The command line.

mod bench;
mod check;
mod convert;
mod inspect;
mod model;
mod spelling;

use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::error::{Error, Result};

/// Runs GGUF language models. With no command, `serve` is meant.
#[derive(Parser)]
#[command(name = "segno", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure prefill and decode rates
    Bench(bench::Args),
    /// Test a device's kernels against the reference
    Check(check::Args),
    /// Convert a folder of llama safetensors to a GGUF file
    Convert(convert::Args),
    /// Print a GGUF file's metadata and tensors
    Inspect(inspect::Args),
}

/// The `segno` program.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse_from(spelling::normalise(&Cli::command(), std::env::args_os())) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let asked = matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion);
            return if asked { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        }
    };
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).without_time();
    log.log_internal_errors(false).init();
    let result = match cli.command {
        Command::Bench(args) => bench::run(args),
        Command::Check(args) => check::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Inspect(args) => inspect::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Prints a line of a command's result. Unlike `println!`, it does not panic when the reader has left.
fn say(line: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| Error::system(format_args!("cannot print: {error}")))
}
