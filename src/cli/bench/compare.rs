//! `segno bench compare`: what changed between two runs.

use std::path::PathBuf;

use super::table;
use crate::bench::compare::{Results, Verdict, compare};
use crate::cli::{read_text, say};
use crate::error::Result;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The JSON of `segno bench`, of `segno bench kernels` or of llama-bench
    #[arg(value_name = "A.json")]
    before: PathBuf,
    #[arg(value_name = "B.json")]
    after: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let read = |path: &PathBuf| Results::parse(&read_text(path)?).map_err(|error| error.during(path.display()));
    let before = read(&args.before)?;
    let comparison = compare(&before, &read(&args.after)?)?;
    if !comparison.conditions.is_empty() {
        table::markdown_header(&["what differs", "A", "B"], 3)?;
        for (field, [a, b]) in &comparison.conditions {
            table::markdown_row(&[field, a.as_str(), b])?;
        }
        say("")?;
    }
    let [a, b] = if before.of_kernels { ["A, µs", "B, µs"] } else { ["A, t/s", "B, t/s"] };
    table::markdown_header(&["test", a, b, "speed", "noise", "B is"], 1)?;
    for change in &comparison.changes {
        let figure = |rate: f64| format!("{:.2}", if before.of_kernels { 1e6 / rate } else { rate });
        let verdict = match change.verdict() {
            Verdict::Faster => "faster",
            Verdict::Slower => "slower",
            Verdict::WithinNoise => "within the noise",
            Verdict::Unknown => "unknown: use -r 2 or more",
        };
        table::markdown_row(&[
            change.label.clone(),
            figure(change.before),
            figure(change.after),
            format!("{:+.1}%", 100.0 * change.gain()),
            change.noise.map(|noise| format!("±{:.1}%", 100.0 * noise)).unwrap_or_default(),
            verdict.into(),
        ])?;
    }
    let count = |verdict| comparison.changes.iter().filter(|change| change.verdict() == verdict).count();
    let [faster, slower, same] = [Verdict::Faster, Verdict::Slower, Verdict::WithinNoise].map(count);
    say(format_args!("\n{faster} faster, {slower} slower, {same} within the noise"))?;
    for (file, labels) in ["A", "B"].into_iter().zip(&comparison.unpaired) {
        labels.iter().try_for_each(|label| say(format_args!("only in {file}: {label}")))?;
    }
    Ok(())
}
