//! The command line.

mod bench;
mod check;
mod companions;
mod convert;
mod engine;
mod fit;
mod flags;
mod help;
mod inspect;
mod log;
mod memory;
mod model;
mod models;
mod overrides;
mod perplexity;
mod rope;
mod run;
mod serve;
mod service;
mod source;
mod spelling;
mod synth;

use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::log::Log;
use crate::error::{Context, Error, Result};

/// Runs GGUF language models. With no command, `serve` is meant.
#[derive(Parser)]
#[command(name = "segno", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer over HTTP, as llama-server does
    Serve(Box<serve::Args>),
    /// Chat in the terminal, or answer one message
    Run(Box<run::Args>),
    /// Show how `serve` would place a model with the same flags, without loading or downloading it
    Fit(Box<serve::Args>),
    /// Show the models in the cache, and in the stores of Ollama and LM Studio
    #[command(visible_alias = "ls")]
    List(models::ListArgs),
    /// Download models from Hugging Face, or update them
    Pull(models::PullArgs),
    /// Delete models from the cache
    Rm(models::RemoveArgs),
    /// Show what a running server has loaded
    Ps(models::StatusArgs),
    /// Measure a model's perplexity on a text
    Perplexity(Box<perplexity::Args>),
    /// Measure prefill and decode rates, or single kernels
    Bench(Box<bench::Args>),
    /// Test a device's kernels against the reference
    Check(check::Args),
    /// Write a GGUF file of random weights at a real model's shapes, for benchmarks
    Synth(synth::Args),
    /// Convert a folder of llama safetensors to a GGUF file
    Convert(convert::Args),
    /// Print a GGUF file's metadata and tensors
    Inspect(Box<inspect::Args>),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// The `segno` program.
pub fn main() -> ExitCode {
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let asked = matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion);
            return if asked { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        }
    };
    let (log, result) = match start_log(&cli.command) {
        Ok(log) => {
            let result = run(cli.command, &log);
            (log, result)
        }
        Err(error) => (Log::default(), Err(error)),
    };
    log.close(result.as_ref().err());
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn parse() -> Result<Cli, clap::Error> {
    let cli = help::with_help(Cli::command());
    let words = spelling::normalise(&cli, std::env::args_os());
    if let Some(error) = spelling::mistyped(&cli, &words) {
        return Err(error);
    }
    let matches = cli.try_get_matches_from(words)?;
    match (Cli::from_arg_matches(&matches)?.command, matches.subcommand()) {
        (Command::Serve(args), Some((_, own))) => {
            let invalid = |error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error}\n"));
            Ok(Cli { command: Command::Serve(Box::new(args.configured(own).map_err(invalid)?)) })
        }
        (command, _) => Ok(Cli { command }),
    }
}

fn run(command: Command, log: &Log) -> Result<()> {
    match command {
        Command::Serve(args) => serve::run(*args),
        Command::Run(args) => run::run(*args, log),
        Command::Fit(args) => serve::fit(*args),
        Command::List(args) => models::list(args),
        Command::Pull(args) => models::pull(args),
        Command::Rm(args) => models::remove(args),
        Command::Ps(args) => models::status(args),
        Command::Perplexity(args) => perplexity::run(*args),
        Command::Bench(args) => bench::run(*args),
        Command::Check(args) => check::run(args),
        Command::Synth(args) => synth::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Inspect(args) => inspect::run(*args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "segno", &mut script);
            say(String::from_utf8_lossy(&script))
        }
    }
}

fn start_log(command: &Command) -> Result<Log> {
    match command {
        Command::Serve(args) => Log::for_server(&args.log),
        Command::Run(args) => Log::for_chat(&args.log),
        _ => Ok(Log::direct()),
    }
}

/// Prints a line of a command's result. Unlike `println!`, it does not panic when the reader has left.
fn say(line: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| Error::system(format_args!("cannot print: {error}")))
}

/// A text file as editors save it: UTF-8 or, after a byte order mark, UTF-16, with either kind of line end.
fn read_text(path: &std::path::Path) -> Result<String> {
    let bytes = std::fs::read(path).context(|| format!("cannot read {}", path.display()))?;
    let text = crate::server::decode_text(&bytes);
    Ok(text.context(|| format!("{} is not UTF-8 text: save it as UTF-8", path.display()))?.replace("\r\n", "\n"))
}

/// What `--api-prefix` comes to: nothing, or a path with no slash at its end.
fn route_prefix(given: &str) -> String {
    given.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect()
}
