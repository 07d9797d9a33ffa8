//! `segno bench`: prefill and decode rates, for every combination of its flags.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::table::{self, Format};
use crate::backend::sequences::Sequences;
use crate::bench::profile::{Share, split_by_op};
use crate::bench::provenance::Provenance;
use crate::bench::rates::{Feeder, test_name};
use crate::bench::statistics::{mean, variance};
use crate::cli::model::sweep::{Sweep, SweepRun};
use crate::cli::say;
use crate::error::{Result, ensure};
use crate::models::Model;
use crate::placement::{self, Beside, Demand};

#[derive(Debug, clap::Args)]
#[group(id = "rates")]
pub struct Args {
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
    #[arg(long, value_delimiter = ',', default_value = "0", value_name = "N")]
    top_k: Vec<usize>,
    /// Sequences that decode together; the rate is that of all of them
    #[arg(long, value_delimiter = ',', default_value = "1", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    sequences: Vec<u16>,
    #[command(flatten)]
    sweep: Sweep,
}

/// Either a prefill or a decode.
#[derive(Clone, Copy)]
struct Test {
    prompt: usize,
    generated: usize,
    sequences: usize,
    top_k: usize,
}

struct Row {
    /// Under llama-bench's names, where it has them.
    fields: Map<String, Value>,
    /// The cells of Markdown that say what was measured, the test last.
    labels: Vec<String>,
    rate: String,
    profile: Vec<Share>,
}

impl Args {
    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &top_k in &self.top_k {
            let prompts = self.n_prompt.iter().filter(|&&tokens| tokens > 0);
            tests.extend(prompts.map(|&tokens| Test { prompt: tokens as usize, generated: 0, sequences: 1, top_k }));
            for generated in self.n_gen.iter().map(|&tokens| tokens as usize).filter(|&tokens| tokens > 0) {
                let together = self.sequences.iter().map(|&sequences| usize::from(sequences));
                tests.extend(together.map(|sequences| Test { prompt: 0, generated, sequences, top_k }));
            }
        }
        tests
    }

    /// The flags that have a column of their own in Markdown, with their values.
    fn swept(&self, run: &SweepRun, top_k: usize) -> Vec<(&'static str, String)> {
        let flags = run.flags.iter().filter(|flag| flag.is_swept && flag.id != "device");
        let top_k = (self.top_k.len() > 1).then(|| ("top_k", top_k.to_string()));
        flags.map(|flag| (flag.id, flag.text.clone())).chain(top_k).collect()
    }

    /// Loads the model once, and runs every test at every depth.
    fn measure(&self, run: &SweepRun, path: &Path, mut report: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let model = &run.model;
        let Model { program, is_encoder, .. } = Model::new(&model.open(path)?)?;
        ensure!(!is_encoder, "this model is an encoder, which has no prefill or decode to time");
        let tests = self.tests();
        let longest = tests.iter().map(|test| test.prompt + test.generated).max().unwrap_or(1);
        let together = tests.iter().map(|test| test.sequences).max().unwrap_or(1);
        let deepest = self.n_depth.iter().max().map_or(0, |&depth| depth as usize);
        let sequences = Sequences::new(&program.cache, together, deepest + longest, 0);
        let devices = model.open_devices(&program)?;
        let limits_for =
            |rows: usize| sequences.limits(rows.min(deepest.max(longest)).max(together), together, model.cache_type());
        let beside = Beside::default();
        let pays = |&rows: &usize| {
            let [short, long] = [model.step_rows(), rows].map(limits_for);
            let demand = |limits| Demand { program: &program, limits, beside: &beside };
            devices.prefers_long_steps(demand(&short), demand(&long))
        };
        let most_rows = model.long_step_rows().filter(pays).unwrap_or(model.step_rows());
        let step_rows = most_rows.min(deepest.max(longest));
        let limits = limits_for(most_rows);
        let mut feeder = Feeder::new(placement::load(&devices, &program, &limits)?, sequences, program.output_width());
        let provenance = Provenance::of(&devices, model.threads());
        for depth in self.n_depth.iter().map(|&depth| depth as usize) {
            for sequence in 0..together {
                feeder.feed(sequence..sequence + 1, 0, depth, step_rows)?;
            }
            for &test in &tests {
                let rows = step_rows.min(test.prompt.max(1));
                feeder.top_k = test.top_k;
                let rates = feeder.time(test.sequences, depth, test.prompt + test.generated, rows, self.repetitions)?;
                let mut row = self.row(run, path, &provenance, test, depth, &rates);
                row.fields.insert("n_ubatch".into(), json!(most_rows));
                if self.profile {
                    let step = feeder.step(0..test.sequences, depth, rows, 1);
                    row.profile =
                        split_by_op(&mut *feeder.backend, &program, &step, limits.cache_type, self.repetitions)?;
                    row.fields.insert("profile".into(), json!(row.profile));
                }
                report(row)?;
            }
        }
        Ok(())
    }

    fn row(
        &self,
        run: &SweepRun,
        path: &Path,
        provenance: &Provenance,
        test: Test,
        depth: usize,
        rates: &[f64],
    ) -> Row {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let flag = |id: &str| run.flags.iter().find(|flag| flag.id == id).map(|flag| flag.text.clone());
        let deviation = variance(rates).sqrt();
        let types = run.model.cache_type();
        let measured = json!({
            "model_filename": file,
            "device": provenance.device,
            "n_prompt": test.prompt,
            "n_gen": test.generated,
            "n_depth": depth,
            "avg_ts": mean(rates),
            "stddev_ts": deviation,
            "sequences": test.sequences,
            "samples_ts": rates,
        });
        let settings = json!({
            "n_batch": run.model.batch_size(),
            "n_ubatch": run.model.step_rows(),
            "type_k": types.k.name().to_ascii_lowercase(),
            "type_v": types.v.name().to_ascii_lowercase(),
            "devices": flag("device"),
            "n_gpu_layers": flag("n_gpu_layers"),
            "n_cpu_moe": run.model.offload().cpu_experts.map(|layers| layers.min(1 << 16)),
            "tensor_split": flag("tensor_split"),
            "top_k": test.top_k,
        });
        let listed = run.flags.iter().find(|flag| flag.id == "device" && flag.is_swept);
        let mut labels = vec![file.into_owned(), listed.map_or(&provenance.device, |flag| &flag.text).clone()];
        labels.extend(self.swept(run, test.top_k).into_iter().map(|(_, text)| text));
        labels.push(test_name(test.prompt, test.generated, depth, test.sequences));
        let fields = table::merge([measured, json!(provenance), settings]);
        Row { fields, labels, rate: format!("{:.2} ± {deviation:.2}", mean(rates)), profile: Vec::new() }
    }
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(!args.profile || args.output != Format::Csv, "a profile does not fit in CSV: use -o md or -o json");
    ensure!(!args.tests().is_empty(), "nothing to measure: give -p or -n a length");
    // A file that cannot be used is refused before any other is measured.
    let mut paths = Vec::new();
    for SweepRun { model, .. } in &args.sweep.runs {
        let path = model.path()?;
        if !paths.contains(&path) {
            Model::new(&model.open(&path)?)?;
        }
        paths.push(path);
    }
    let mut rows: Vec<Row> = Vec::new();
    let mut measure = |(run, path): (&SweepRun, &std::path::PathBuf)| {
        args.measure(run, path, |row| {
            match args.output {
                Format::Md => {
                    if rows.is_empty() {
                        let swept = args.swept(run, 0).into_iter().map(|(name, _)| name);
                        let names: Vec<_> =
                            ["model", "device"].into_iter().chain(swept).chain(["test", "t/s"]).collect();
                        table::markdown_header(&names, 2)?;
                    }
                    table::markdown_row(&[&row.labels[..], std::slice::from_ref(&row.rate)].concat())?;
                }
                Format::Csv => table::csv_row(&row.fields, rows.is_empty())?,
                Format::Json => {}
            }
            rows.push(row);
            Ok(())
        })
    };
    // What was measured before a failure is still printed.
    let outcome = args.sweep.runs.iter().zip(&paths).try_for_each(&mut measure);
    if args.output != Format::Json {
        rows.iter().filter(|row| !row.profile.is_empty()).try_for_each(show_profile)?;
    } else if !rows.is_empty() {
        say(format_args!("{:#}", Value::from_iter(rows.into_iter().map(|row| row.fields))))?;
    }
    outcome
}

fn show_profile(row: &Row) -> Result<()> {
    let total: f64 = row.profile.iter().map(|share| share.seconds).sum();
    say("")?;
    let title = format!("op in a step of {}", row.labels.join(", "));
    table::markdown_header(&[&title, "count", "µs", "%", "GB/s", "Top/s"], 1)?;
    for Share { op, count, seconds, work } in &row.profile {
        table::markdown_row(&[
            op.clone(),
            count.to_string(),
            format!("{:.1}", seconds * 1e6),
            format!("{:.1}", 100.0 * seconds / total),
            format!("{:.1}", work.bytes / seconds / 1e9),
            format!("{:.3}", work.operations / seconds / 1e12),
        ])?;
    }
    Ok(())
}
