//! `segno bench tuning`: every candidate of the tuner, with its results' distance from the plain ones and its times.

use std::path::PathBuf;

use super::table;
use crate::backend::select::DeviceId;
use crate::check::CheckedDevice;
use crate::check::tuner::{Outcome, SAMPLE_LAYERS};
use crate::cli::say;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::models::Model;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
    /// cpu, cuda[:N] or wgpu[:N]
    #[arg(long, visible_alias = "dev", default_value = "cpu")]
    device: DeviceId,
    /// CPU threads [default: one for each core]
    #[arg(short, long)]
    threads: Option<usize>,
    /// The most layers to try candidates on
    #[arg(long, value_name = "N", default_value_t = SAMPLE_LAYERS as u8)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=SAMPLE_LAYERS as i64))]
    layers: u8,
}

pub fn run(args: &Args) -> Result<()> {
    let program = Model::new(&Gguf::open(&args.model)?)?.program;
    let device = args.device.open(args.threads)?;
    say(format_args!("{} ({})\n", device.info().id, device.info().description))?;
    let (tuning, outcomes) = CheckedDevice::new(device)?.tune(&program, args.layers.into())?;
    table::markdown_header(&["setting", "candidate", "result", "time", "difference from the plain results"], 4)?;
    for Outcome { setting, candidate, result } in &outcomes {
        let verdict = if tuning.get(setting) == Some(candidate.as_str()) { "chosen" } else { "" };
        match result {
            Ok(measurement) => {
                let difference = format!("{:.2}%", 100.0 * measurement.difference);
                table::markdown_row(&[*setting, candidate.as_str(), verdict, &measurement.to_string(), &difference])?;
            }
            Err(error) => table::markdown_row(&[*setting, candidate.as_str(), &format!("dropped: {error}"), "", ""])?,
        }
    }
    say(format_args!("\nlater starts use {tuning}"))
}
