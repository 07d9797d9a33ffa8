//! `segno bench` and its modes.

mod compare;
mod drafts;
mod kernels;
mod rates;
mod table;
mod tuning;

use crate::error::Result;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Every combination is run of a repeated -m, -hf, --device or -ts, and of a list such as 1,2 \
                        after -t, -b, -ub, -ctk, -ctv, -ngl or --n-cpu-moe.")]
pub struct Args {
    #[command(subcommand)]
    mode: Option<Mode>,
    #[command(flatten)]
    rates: rates::Args,
}

#[derive(Debug, clap::Subcommand)]
enum Mode {
    /// Time each kernel at real shapes, beside the device's measured ceilings
    Kernels(kernels::Args),
    /// Time decode with drafts and without, in turns
    Drafts(Box<drafts::Args>),
    /// Show what changed beyond the noise between two runs that were saved with -o json
    Compare(compare::Args),
    /// Compare and time every candidate of the tuner for a model, and keep the winners for later starts
    Tuning(tuning::Args),
}

pub fn run(args: Args) -> Result<()> {
    match args.mode {
        None => rates::run(&args.rates),
        Some(Mode::Kernels(args)) => kernels::run(&args),
        Some(Mode::Drafts(args)) => drafts::run(&args),
        Some(Mode::Compare(args)) => compare::run(&args),
        Some(Mode::Tuning(args)) => tuning::run(&args),
    }
}
