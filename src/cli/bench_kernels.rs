//! `segno bench kernels`: each kernel's time, beside what the device can do at best.

use std::path::PathBuf;

use super::bench::Format;
use super::say;
use crate::backend::select::DeviceId;
use crate::bench::kernels::{self, Timing};
use crate::bench::roofline;
use crate::error::{Context, Result, ensure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// cpu, cuda[:N] or wgpu[:N]
    #[arg(long, visible_alias = "dev", default_value = "cpu")]
    device: DeviceId,
    /// CPU threads [default: one for each core]
    #[arg(short, long)]
    threads: Option<usize>,
    /// Time only the kernels whose names contain this; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Timed runs of each kernel, after one untimed run
    #[arg(short, long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Inputs rotate through this much memory, which should be several times the device's last cache
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=4096))]
    rotate: u16,
    #[arg(short, long, value_enum, default_value_t = Format::Md)]
    output: Format,
    /// Also draw a roofline
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let mut chosen = kernels::all();
    chosen.retain(|kernel| args.only.is_empty() || args.only.iter().any(|text| kernel.name.contains(text)));
    ensure!(!chosen.is_empty(), "no kernel's name contains any of {:?}", args.only);
    let draw = |text: &str| {
        args.svg
            .iter()
            .try_for_each(|path| std::fs::write(path, text).context(|| format!("cannot write {}", path.display())))
    };
    let (device, rotation) = (args.device.open(args.threads)?, usize::from(args.rotate) << 20);
    draw("")?;
    let name = format!("{} ({})", device.info().id, device.info().description);
    let ceilings = device.ceilings(rotation)?;
    let (bandwidth, peak) = (ceilings.bytes_per_second, ceilings.operations_per_second);
    match args.output {
        Format::Md => {
            say(format_args!("{name}: {:.1} GB/s and {:.3} Top/s, as measured\n", bandwidth / 1e9, peak / 1e12))?;
            say("| kernel | µs | GB/s | % of bandwidth | Top/s | % of arithmetic |\n|---|--:|--:|--:|--:|--:|")?;
        }
        Format::Csv => say("kernel,microseconds,gb_per_second,bandwidth_percent,top_per_second,arithmetic_percent")?,
        Format::Json => {}
    }
    let mut timings = Vec::new();
    for kernel in chosen {
        let timing =
            kernel.measure(&*device, rotation, args.repetitions).map_err(|error| error.during(&kernel.name))?;
        let Timing { name, seconds, work } = &timing;
        let (moved, computed) = (work.bytes / seconds, work.operations / seconds);
        let figures = [
            (seconds * 1e6, 1),
            (moved / 1e9, 1),
            (100.0 * moved / bandwidth, 1),
            (computed / 1e12, 3),
            (100.0 * computed / peak, 1),
        ];
        let figures = figures.map(|(figure, digits)| format!("{figure:.digits$}"));
        match args.output {
            Format::Md => say(format_args!("| {name} | {} |", figures.join(" | ")))?,
            Format::Csv => say(format_args!("\"{name}\",{}", figures.join(",")))?,
            Format::Json => {}
        }
        timings.push(timing);
    }
    if args.output == Format::Json {
        say(format_args!("{:#}", serde_json::json!({ "device": name, "ceilings": ceilings, "kernels": timings })))?;
    }
    draw(&roofline::svg(&name, ceilings, &timings))
}
