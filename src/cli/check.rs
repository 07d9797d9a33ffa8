//! `segno check`: a table of a device's kernels, or of whole models, against what they should give.

use std::path::PathBuf;

use super::say;
use crate::backend::select::DeviceId;
use crate::check::model::{Feed, Recorded, Trial, recorded_models};
use crate::error::{Result, ensure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// cpu, cuda[:N], wgpu[:N] or reference
    #[arg(long, visible_alias = "dev", default_value = "cpu")]
    device: DeviceId,
    /// Instead of the kernels, check each NAME.gguf in this folder against its NAME.json
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,
    /// Run only the checks whose names contain this; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Seed of the random data
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open(None)?;
    say(format_args!("{} ({}) {}", device.info().id, device.info().description, device.tuning()))?;
    say(format_args!("{:<58} {:>9}  error, as a share of the tolerance", "check", "tolerance"))?;
    let wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|text| name.contains(text));
    let (mut passed, mut failed) = (0, 0);
    let mut report = |name: &str, tolerance: f32, outcome: Result<f32>| {
        *if outcome.is_ok() { &mut passed } else { &mut failed } += 1;
        let verdict = outcome.map_or_else(|error| format!("FAILED: {error}"), |share| format!("{share:.2}"));
        say(format_args!("{name:<58} {tolerance:>9.1e}  {verdict}"))
    };
    if let Some(folder) = &args.models {
        for path in recorded_models(folder)? {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            if !wanted(&name) {
                continue;
            }
            let record = Recorded::beside(&path)?;
            let mut trial = Trial::new(&*device, &path, record.tokens.len(), record.positions.len());
            for feed in Feed::ALL {
                let outcome = trial.as_mut().map_err(|error| error.clone()).and_then(|trial| record.run(trial, feed));
                report(&format!("{name}, {feed:?}"), record.tolerance, outcome)?;
            }
        }
    } else {
        for case in crate::check::all().iter().filter(|case| wanted(&case.name)) {
            report(&case.name, case.tolerance, case.run(&*device, args.seed))?;
        }
    }
    say(format_args!("{passed} passed, {failed} failed"))?;
    ensure!(passed + failed > 0, "no check's name contains any of {:?}", args.only);
    ensure!(failed == 0, "{failed} checks failed on {}: use another --device", device.info().id);
    Ok(())
}
