//! `segno check`: a table of a device's kernels, or of whole models, against what they should give.

use std::path::{Path, PathBuf};

use super::say;
use crate::backend::Device;
use crate::backend::select::DeviceId;
use crate::check::model::{Feed, Recorded, Trial, recorded_models};
use crate::check::self_test::{self, Size};
use crate::check::{CheckedDevice, full_size, self_test_size};
use crate::error::{Result, ensure};
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::CacheType;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// cpu, cuda[:N], wgpu[:N] or reference
    #[arg(long, visible_alias = "dev", default_value = "cpu")]
    device: DeviceId,
    /// Instead of the kernels, check each NAME.gguf in this folder against its NAME.json
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,
    /// Instead of the kernels, check this model: its self-test, its logits against the CPU's, and replays of one step
    #[arg(short, long, value_name = "FILE", conflicts_with = "models")]
    model: Option<PathBuf>,
    /// Tokens in the prompt whose logits are compared
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512, requires = "model")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=4096))]
    n_prompt: u32,
    /// Tokens before the step that is replayed
    #[arg(short = 'd', long, value_name = "N", default_value_t = 1000, requires = "model")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    n_depth: u32,
    /// How often that step must give the same bits
    #[arg(long, value_name = "N", default_value_t = 100, requires = "model")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    replays: u32,
    /// Run only the checks whose names contain this; may be given several times
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Run only the check of exactly this name
    #[arg(long, value_name = "NAME", conflicts_with = "only")]
    case: Option<String>,
    /// Print the checks' names, and run none
    #[arg(long)]
    list: bool,
    /// Seed of the random data
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

struct Table<'a> {
    args: &'a Args,
    passed: usize,
    failed: usize,
}

impl Table<'_> {
    fn wants(&self, name: &str) -> bool {
        let Args { only, case, .. } = self.args;
        case.as_ref().is_none_or(|case| case == name)
            && (only.is_empty() || only.iter().any(|text| name.contains(text)))
    }

    /// Runs a check if it is wanted. tools/gpu-check reads a name as what stands before the first two spaces.
    fn check(&mut self, name: &str, tolerance: f32, run: impl FnOnce() -> Result<f32>) -> Result<()> {
        if !self.wants(name) {
            return Ok(());
        }
        if self.args.list {
            return say(name);
        }
        let outcome = run();
        *if outcome.is_ok() { &mut self.passed } else { &mut self.failed } += 1;
        let verdict = outcome.map_or_else(|error| format!("FAILED: {error}"), |share| format!("{share:.2}"));
        say(format_args!("{name:<57}  {tolerance:>9.1e}  {verdict}"))
    }

    fn kernels(&mut self, device: &dyn Device) -> Result<()> {
        let seed = self.args.seed;
        crate::check::all()
            .iter()
            .try_for_each(|case| self.check(&case.name, case.tolerance, || case.run(device, seed)))
    }

    fn records(&mut self, device: &dyn Device, folder: &Path) -> Result<()> {
        for path in recorded_models(folder)? {
            let model = path.file_stem().unwrap_or_default().to_string_lossy();
            let name = |feed: Feed| format!("{model}, {feed:?}");
            if !Feed::ALL.into_iter().any(|feed| self.wants(&name(feed))) {
                continue;
            }
            let record = Recorded::beside(&path)?;
            let load = || Trial::new(device, &path, record.tokens.len(), record.positions.len());
            let mut trial = None;
            for feed in Feed::ALL {
                let run = || record.run(trial.get_or_insert_with(load).as_mut().map_err(|error| error.clone())?, feed);
                self.check(&name(feed), record.tolerance, run)?;
            }
        }
        Ok(())
    }

    fn model(&mut self, device: Box<dyn Device>, path: &Path) -> Result<()> {
        let program = Model::new(&Gguf::open(path)?)?.program;
        let size = self_test_size(&*device)?.unwrap_or(Size::Full);
        for case in self_test::cases(&*device, &program, CacheType::F16, size) {
            self.check(&format!("self-test, {}", case.name), case.tolerance(), || case.run(&*device))?;
        }
        // The whole model runs as it would in a server, on the kernels that the tuner chooses.
        let device = CheckedDevice::new(device)?;
        let Args { n_prompt, n_depth, replays, .. } = *self.args;
        let mut compared = None;
        for (index, steps) in ["prefill", "decode", "batched decode"].into_iter().enumerate() {
            let compare = || full_size::against(&device, &*DeviceId::Cpu.open(None)?, &program, n_prompt as usize);
            let run = || compared.get_or_insert_with(compare).clone()?[index].clone();
            self.check(&format!("logits of {steps}"), full_size::TOLERANCE, run)?;
        }
        let replay = || full_size::replay(&device, &program, n_depth as usize, replays).map(|()| 0.0);
        self.check(&format!("{replays} replays at depth {n_depth}"), 0.0, replay)
    }
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open(None)?;
    let id = device.info().id.clone();
    if !args.list {
        say(format_args!("{id} ({}) {}", device.info().description, device.tuning()))?;
        say(format_args!("{:<58} {:>9}  error, as a share of the tolerance", "check", "tolerance"))?;
    }
    let mut table = Table { args: &args, passed: 0, failed: 0 };
    match (&args.models, &args.model) {
        (Some(folder), _) => table.records(&*device, folder)?,
        (_, Some(path)) => table.model(device, path)?,
        _ => table.kernels(&*device)?,
    }
    if args.list {
        return Ok(());
    }
    let Table { passed, failed, .. } = table;
    say(format_args!("{passed} passed, {failed} failed"))?;
    if let Some(name) = &args.case {
        ensure!(passed + failed > 0, "no check is named {name:?}");
    }
    ensure!(passed + failed > 0, "no check's name contains any of {:?}", args.only);
    ensure!(failed == 0, "{failed} checks failed on {id}: use another --device");
    Ok(())
}
