//! `segno bench`: prefill and decode rates, measured as llama-bench measures them.

use std::ops::Range;
use std::time::Instant;

use serde::Serialize;

use super::model::ModelArgs;
use super::say;
use crate::backend::Backend;
use crate::backend::sequences::Sequences;
use crate::bench::profile::{Share, split_by_op};
use crate::error::{Result, ensure};
use crate::models::Model;
use crate::program::Step;
use crate::{Token, placement};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    mode: Option<Mode>,
    /// Prompt lengths to prefill; 0 skips prefill
    #[arg(short = 'p', long, value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Numbers of tokens to decode; 0 skips decode
    #[arg(short = 'n', long, value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the cache when a test starts
    #[arg(short = 'd', long, value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Timed runs of each test, after one untimed run
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    #[arg(short, long, value_enum, default_value_t = Format::Md)]
    output: Format,
    /// Also split one step of each test by op, on the device's own clock
    #[arg(long)]
    profile: bool,
    /// Have a GPU pick this many logits, as it does for most requests; 0 reads them all, as llama-bench does
    #[arg(long, default_value_t = 0, value_name = "N")]
    top_k: usize,
    /// Sequences that decode together; the rate is that of all of them
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    sequences: u16,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Mode {
    /// Time each kernel at real shapes, beside the device's measured ceilings
    Kernels(super::bench_kernels::Args),
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Md,
    Json,
    Csv,
}

/// One test's result, under llama-bench's names.
#[derive(Serialize)]
struct Row {
    model_filename: String,
    device: String,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    sequences: usize,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<Share>,
}

struct Runner {
    backend: Box<dyn Backend>,
    sequences: Sequences,
    vocabulary: u32,
    top_k: usize,
    rng: fastrand::Rng,
}

impl Runner {
    /// The next step of some sequences, of random tokens.
    fn step(&mut self, sequences: Range<usize>, rows: usize, outputs: usize) -> Step {
        let mut step = Step { top_k: self.top_k, ..Step::default() };
        for sequence in sequences {
            let tokens: Vec<_> = (0..rows).map(|_| Token(self.rng.u32(..self.vocabulary))).collect();
            self.sequences.extend(&mut step, sequence, &tokens, outputs);
        }
        step
    }

    fn rewind(&mut self, sequences: Range<usize>, depth: usize) {
        sequences.for_each(|sequence| self.sequences.rewind(sequence, depth));
    }

    /// Feeds tokens in steps of `rows`. Only decode steps and the last step of a prompt ask for logits.
    fn feed(&mut self, sequences: Range<usize>, depth: usize, count: usize, rows: usize) -> Result<()> {
        self.rewind(sequences.clone(), depth);
        for done in (0..count).step_by(rows) {
            let step =
                self.step(sequences.clone(), rows.min(count - done), usize::from(rows == 1 || done + rows >= count));
            self.backend.run(&step)?;
        }
        Ok(())
    }

    /// Tokens a second in each of `repetitions` runs that start at `depth`.
    fn time(
        &mut self,
        sequences: usize,
        depth: usize,
        count: usize,
        rows: usize,
        repetitions: u32,
    ) -> Result<Vec<f64>> {
        let mut rates = Vec::new();
        for run in 0..=repetitions {
            let start = Instant::now();
            self.feed(0..sequences, depth, if run == 0 { count.min(rows) } else { count }, rows)?;
            rates.push((sequences * count) as f64 / start.elapsed().as_secs_f64());
        }
        Ok(rates.split_off(1))
    }
}

pub fn run(args: Args) -> Result<()> {
    if let Some(Mode::Kernels(args)) = args.mode {
        return super::bench_kernels::run(args);
    }
    ensure!(!args.profile || args.output != Format::Csv, "a profile does not fit in CSV: use -o md or -o json");
    let path = args.model.path()?;
    let program = Model::new(&args.model.open(&path)?)?.program;
    let prompts = args.n_prompt.iter().map(|&tokens| (tokens as usize, 0));
    let mut tests: Vec<_> = prompts.chain(args.n_gen.iter().map(|&tokens| (0, tokens as usize))).collect();
    tests.retain(|&test| test != (0, 0));
    ensure!(!tests.is_empty(), "nothing to measure: give -p or -n a length");
    let longest = tests.iter().map(|(prompt, generated)| prompt + generated).max().unwrap_or(0);
    let deepest = args.n_depth.iter().max().map_or(0, |&depth| depth as usize);

    let together = usize::from(args.sequences);
    let sequences = Sequences::new(&program.cache, together, deepest + longest, 0);
    let rows = args.model.step_rows().min(deepest.max(longest));
    let device = args.model.open_devices(&program)?;
    let backend =
        placement::load(&device, &program, &sequences.limits(rows.max(together), together, args.model.cache_type()))?;
    let vocabulary = program.output_width() as u32;
    let mut runner = Runner { backend, sequences, vocabulary, top_k: args.top_k, rng: fastrand::Rng::with_seed(0) };

    match args.output {
        Format::Md => say("| model | device | test | t/s |\n|---|---|--:|--:|")?,
        Format::Csv => say("model_filename,device,n_prompt,n_gen,n_depth,avg_ts,stddev_ts")?,
        Format::Json => {}
    }
    let mut results = Vec::new();
    for n_depth in args.n_depth.iter().map(|&depth| depth as usize) {
        (0..together).try_for_each(|sequence| runner.feed(sequence..sequence + 1, 0, n_depth, rows))?;
        for &(n_prompt, n_gen) in &tests {
            let (sequences, rows) = if n_gen > 0 { (together, 1) } else { (1, rows.min(n_prompt)) };
            let samples_ts = runner.time(sequences, n_depth, n_prompt + n_gen, rows, args.repetitions)?;
            let mut profile = Vec::new();
            if args.profile {
                runner.rewind(0..sequences, n_depth);
                let (step, types) = (runner.step(0..sequences, rows, 1), args.model.cache_type());
                profile = split_by_op(&mut *runner.backend, &program, &step, types, args.repetitions)?;
            }
            let avg_ts = samples_ts.iter().sum::<f64>() / samples_ts.len() as f64;
            let squares: f64 = samples_ts.iter().map(|rate| (rate - avg_ts).powi(2)).sum();
            let stddev_ts = (squares / (samples_ts.len() - 1).max(1) as f64).sqrt();
            let model_filename = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let device = device.main().info().id.clone();
            let row = Row {
                model_filename,
                device,
                n_prompt,
                n_gen,
                n_depth,
                sequences,
                avg_ts,
                stddev_ts,
                samples_ts,
                profile,
            };
            match args.output {
                Format::Md => say(row.markdown())?,
                Format::Csv => say(row.csv())?,
                Format::Json => {}
            }
            results.push(row);
        }
    }
    match args.output {
        Format::Json => say(format_args!("{:#}", serde_json::json!(results))),
        _ => results.iter().filter(|row| !row.profile.is_empty()).try_for_each(Row::show_profile),
    }
}

impl Row {
    fn test(&self) -> String {
        let test = if self.n_gen > 0 { format!("tg{}", self.n_gen) } else { format!("pp{}", self.n_prompt) };
        let test = if self.sequences > 1 { format!("{test} x {}", self.sequences) } else { test };
        if self.n_depth > 0 { format!("{test} @ d{}", self.n_depth) } else { test }
    }

    fn show_profile(&self) -> Result<()> {
        let total: f64 = self.profile.iter().map(|share| share.seconds).sum();
        say(format_args!("\n| op in a step of {} | count | µs | % | GB/s | Top/s |", self.test()))?;
        say("|---|--:|--:|--:|--:|--:|")?;
        self.profile.iter().try_for_each(|Share { op, count, seconds, work }| {
            let (micros, percent) = (seconds * 1e6, 100.0 * seconds / total);
            let (moved, computed) = (work.bytes / seconds / 1e9, work.operations / seconds / 1e12);
            say(format_args!("| {op} | {count} | {micros:.1} | {percent:.1} | {moved:.1} | {computed:.3} |"))
        })
    }

    fn markdown(&self) -> String {
        let Self { device, avg_ts, stddev_ts, .. } = self;
        let model = self.model_filename.replace('|', "\\|");
        format!("| {model} | {device} | {} | {avg_ts:.2} ± {stddev_ts:.2} |", self.test())
    }

    fn csv(&self) -> String {
        let Self { device, n_prompt, n_gen, n_depth, avg_ts, stddev_ts, .. } = self;
        let model = self.model_filename.replace('"', "\"\"");
        format!("\"{model}\",{device},{n_prompt},{n_gen},{n_depth},{avg_ts:.3},{stddev_ts:.3}")
    }
}
