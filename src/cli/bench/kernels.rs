//! `segno bench kernels`: each kernel's time, beside what the device can do at best.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::table::{self, Format};
use crate::backend::changed::ChangedKernels;
use crate::backend::select::DeviceId;
use crate::backend::{Ceilings, Device};
use crate::bench::kernels::{self, Kernel, Timing};
use crate::bench::provenance::Provenance;
use crate::bench::roofline;
use crate::bench::shapes::{self, Batches};
use crate::cli::model::cache_type;
use crate::cli::say;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::CacheType;
use crate::quant::DType;

/// A kernel may be this much above a ceiling before either figure is doubted.
const MOST_SHARE: f64 = 1.05;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("own").args(["shape", "model"]).multiple(true))]
pub struct Args {
    /// cpu, cuda[:N] or wgpu[:N]
    #[arg(long, visible_alias = "dev", default_value = "cpu")]
    device: DeviceId,
    /// CPU threads [default: one for each core]
    #[arg(short, long)]
    threads: Option<usize>,
    /// Instead of the usual kernels, time this one, such as "matmul Q4_K 14336x4096"; may be given several times
    #[arg(long, value_name = "TEXT")]
    shape: Vec<String>,
    /// Instead of the usual kernels, time the ops of this GGUF file; may be given several times
    #[arg(short, long, value_name = "FILE")]
    model: Vec<PathBuf>,
    /// The tokens in a step, for --shape and -m
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,512", requires = "own")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=8192))]
    rows: Vec<u32>,
    /// The tokens before them, for attention
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "1000", requires = "own")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    n_depth: Vec<u32>,
    /// The sequences in a step, for attention
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", requires = "own")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    sequences: Vec<u32>,
    /// The type of the model's cache: f16, bf16, q8_0 or q4_0
    #[arg(long, value_name = "TYPE", default_value = "f16", value_parser = cache_type, requires = "model")]
    cache_type: DType,
    /// Time only the kernels whose names contain this; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Print the kernels' names, and time nothing
    #[arg(long)]
    list: bool,
    /// Check the .ptx or .wgsl files in this folder, and time them in turns with the shipped ones
    #[arg(long, value_name = "DIR")]
    changed: Option<PathBuf>,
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

impl Args {
    fn kernels(&self) -> Result<Vec<Kernel>> {
        let list = |numbers: &[u32]| numbers.iter().map(|&number| number as usize).collect();
        let batches = Batches { rows: list(&self.rows), depths: list(&self.n_depth), sequences: list(&self.sequences) };
        let mut chosen = if self.shape.is_empty() && self.model.is_empty() { kernels::all() } else { Vec::new() };
        for shape in &self.shape {
            chosen.extend(
                shapes::parse(shape, &batches).map_err(|error| error.during(format_args!("--shape {shape:?}")))?,
            );
        }
        for path in &self.model {
            let program = Model::new(&Gguf::open(path)?)?.program;
            chosen.extend(shapes::of_model(&program, &batches, CacheType { k: self.cache_type, v: self.cache_type }));
        }
        chosen.retain(|kernel| self.only.is_empty() || self.only.iter().any(|text| kernel.name.contains(text)));
        ensure!(!chosen.is_empty(), "no kernel's name contains any of {:?}: see --list", self.only);
        Ok(chosen)
    }

    /// The device, and after it the same with the shipped kernels if the user's are to be timed against those.
    fn devices(&self, chosen: &[Kernel]) -> Result<Vec<Box<dyn Device>>> {
        let Some(folder) = &self.changed else { return Ok(vec![self.device.open(self.threads)?]) };
        let changed = Arc::new(ChangedKernels::read(folder)?);
        let device = self.device.open_with(self.threads, changed.clone())?;
        for kernel in chosen {
            let checked = kernel.check(&*device);
            checked.map_err(|error| error.during(format_args!("{} fails against the reference", kernel.name)))?;
        }
        changed.ensure_used()?;
        Ok(vec![device, self.device.open_with(self.threads, Arc::default())?])
    }

    fn draw(&self, svg: &str) -> Result<()> {
        let Some(path) = &self.svg else { return Ok(()) };
        std::fs::write(path, svg).context(|| format!("cannot write {}", path.display()))
    }
}

fn describe(ceilings: &Ceilings) -> String {
    let Ceilings { bytes_per_second, operations_per_second, float_operations_per_second } = ceilings;
    let mut text = format!("{:.1} GB/s and {:.3} Top/s", bytes_per_second / 1e9, operations_per_second / 1e12);
    if float_operations_per_second != operations_per_second {
        text += &format!(" in integers, {:.3} in floats", float_operations_per_second / 1e12);
    }
    text
}

fn is_above(timing: &Timing, ceilings: &Ceilings) -> bool {
    timing.shares(ceilings).iter().any(|&share| share > MOST_SHARE)
}

fn figures(timing: &Timing, shipped: Option<&Timing>, ceilings: &Ceilings) -> Map<String, Value> {
    let [bandwidth, arithmetic] = timing.shares(ceilings);
    let own = json!({
        "kernel": timing.name,
        "microseconds": timing.seconds * 1e6,
        "gb_per_second": timing.work.bytes / timing.seconds / 1e9,
        "bandwidth_percent": 100.0 * bandwidth,
        "top_per_second": timing.work.operations / timing.seconds / 1e12,
        "arithmetic_percent": 100.0 * arithmetic,
    });
    let against = |shipped: &Timing| json!({"shipped_microseconds": shipped.seconds * 1e6, "speed_up": shipped.seconds / timing.seconds});
    table::merge([own, shipped.map(against).unwrap_or_default()])
}

fn markdown_cells(figures: &Map<String, Value>) -> Vec<String> {
    let cell = |(name, value): (&String, &Value)| {
        let digits = if ["top_per_second", "speed_up"].contains(&name.as_str()) { 3 } else { 1 };
        value.as_f64().map_or_else(|| value.as_str().unwrap_or_default().into(), |figure| format!("{figure:.digits$}"))
    };
    figures.iter().map(cell).collect()
}

pub fn run(args: &Args) -> Result<()> {
    let chosen = args.kernels()?;
    if args.list {
        return chosen.iter().try_for_each(|kernel| say(&kernel.name));
    }
    let devices = args.devices(&chosen)?;
    let devices: Vec<&dyn Device> = devices.iter().map(|device| &**device).collect();
    let device = devices[0];
    args.draw("")?;
    let provenance = Provenance::of(device, args.threads);
    let title = format!("{} ({}) {}", provenance.device, provenance.description, provenance.kernels);
    let rotation = usize::from(args.rotate) << 20;
    let mut ceilings = device.ceilings(rotation)?;
    if args.output == Format::Md {
        say(format_args!("{title}: {}, as measured\n", describe(&ceilings)))?;
        let names = ["kernel", "µs", "GB/s", "% of bandwidth", "Top/s", "% of arithmetic", "shipped, µs", "speed-up"];
        table::markdown_header(&names[..if args.changed.is_some() { 8 } else { 6 }], 1)?;
    }
    let mut timings = Vec::new();
    let mut rows = Vec::new();
    for kernel in &chosen {
        let mut both =
            kernel.measure(&devices, rotation, args.repetitions).map_err(|error| error.during(&kernel.name))?;
        let timing = both.remove(0);
        if is_above(&timing, &ceilings) {
            // Something else may have been running when the ceilings were measured.
            ceilings = ceilings.max(device.ceilings(rotation)?);
            tracing::info!("the ceilings, measured again: {}", describe(&ceilings));
        }
        if is_above(&timing, &ceilings) {
            tracing::warn!("{} is above a ceiling: its data may stay in a cache, so raise --rotate", kernel.name);
        }
        let figures = figures(&timing, both.first(), &ceilings);
        let batch = json!({
            "rows": kernel.rows,
            "sequences": kernel.sequences,
            "type_k": kernel.cache_type.k.name().to_ascii_lowercase(),
            "type_v": kernel.cache_type.v.name().to_ascii_lowercase(),
        });
        match args.output {
            Format::Md => table::markdown_row(&markdown_cells(&figures))?,
            Format::Csv => {
                table::csv_row(&table::merge([figures.into(), json!(provenance), batch]), timings.is_empty())?
            }
            Format::Json => rows.push(table::merge([json!(timing), figures.into(), json!(provenance), batch])),
        }
        timings.push(timing);
    }
    if args.output == Format::Json {
        say(format_args!("{:#}", json!({"device": title, "ceilings": ceilings, "kernels": rows})))?;
    }
    args.draw(&roofline::svg(&title, ceilings, &timings))
}
