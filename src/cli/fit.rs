//! `segno fit`: how a model would be loaded.

use super::engine::EngineArgs;
use super::say;
use crate::error::{Context, Result};
use crate::fleet;
use crate::placement::{DeviceShare, Options, mib};

const COLUMNS: [&str; 9] =
    ["MiB", "weights", "context", "scratch", "companions", "expert cache", "pinned", "total", "free"];

pub fn run(mut args: EngineArgs, replicas: usize) -> Result<()> {
    let headers = tempfile::tempdir().context(|| "cannot make a temporary folder")?;
    args.model.source.fetch_only_headers(headers.path());
    let (gguf, plan) = args.plan(&args.model.source.files()?, Options { replicas, ..args.options() })?;
    let (budget, placement) = fleet::preview(gguf, &plan)?;

    if replicas > 1 {
        say(format_args!("for each of {replicas} replicas"))?;
    }
    let limits = &budget.limits;
    say(format_args!(
        "context: {} tokens a sequence, {} slots, steps of {} tokens",
        limits.max_cells, plan.options.slots, limits.max_rows
    ))?;
    for DeviceShare { id, contents, need, .. } in placement.used() {
        say(format_args!("{id} has {contents}"))?;
        if need.in_file > 0 {
            say(format_args!("{id} reads {} MiB from the file as they are needed", mib(need.in_file)))?;
        }
    }
    if let Some((slots, experts)) = placement.cached_experts() {
        say(format_args!("expert cache: {slots} of the {experts} experts in RAM"))?;
    }
    say(format_args!("RAM for cached prompts: up to {} MiB more\n", budget.cache.ram_bytes >> 20))?;
    say(line(COLUMNS.map(String::from)))?;
    for DeviceShare { id, need, free, .. } in placement.used() {
        let bytes =
            [need.weights, need.pools, need.scratch, need.companions, need.expert_cache, need.pinned, need.total()];
        let free = free.map_or("unknown".into(), |free| (free >> 20).to_string());
        say(line([id.clone()].into_iter().chain(bytes.map(|bytes| mib(bytes).to_string())).chain([free])))?;
    }
    Ok(())
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    let cell = |(index, text): (usize, String)| match index {
        0 => format!("{text:<7}"),
        _ => format!("{text:>width$}", width = COLUMNS[index].len().max(7) + 2),
    };
    cells.into_iter().enumerate().map(cell).collect()
}
