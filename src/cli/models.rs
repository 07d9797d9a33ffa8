//! `segno list`, `pull`, `rm` and `ps`.

use std::path::PathBuf;
use std::time::Duration;

use indicatif::HumanBytes;
use serde_json::Value;

use super::say;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::hub::stores::{self, LocalModel, Store};
use crate::hub::{Companion, Hub, Pull, UNWATCHED};

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// A folder of GGUF files to list too
    #[arg(long, env = "LLAMA_ARG_MODELS_DIR", value_name = "DIR")]
    pub models_dir: Option<PathBuf>,
    /// Print JSON, with each model's path
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, clap::Args)]
pub struct PullArgs {
    /// Repositories on Hugging Face
    #[arg(required = true, value_name = "OWNER/NAME[:QUANT]")]
    models: Vec<String>,
    /// The access token for a gated or private repository [default: $HF_TOKEN]
    #[arg(long, alias = "hft", value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Leave out the image projector
    #[arg(long)]
    no_mmproj: bool,
    /// Leave out the draft head
    #[arg(long)]
    no_mtp: bool,
}

#[derive(Debug, clap::Args)]
pub struct RemoveArgs {
    /// As `segno list` shows them
    #[arg(required = true, value_name = "NAME")]
    models: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// The server's address
    #[arg(long, env = "LLAMA_ARG_HOST", default_value = "127.0.0.1")]
    host: String,
    #[arg(long, env = "LLAMA_ARG_PORT", default_value_t = 8080)]
    port: u16,
    /// What its routes' paths start with
    #[arg(long, env = "LLAMA_ARG_API_PREFIX", default_value = "", hide_default_value = true, value_name = "PATH")]
    api_prefix: String,
    /// A key that it takes
    #[arg(long, env = "LLAMA_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

/// Names come from files and servers, and are not to drive the terminal.
fn print_table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let plain = |row: [String; N]| row.map(|cell| cell.replace(char::is_control, "?"));
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows.map(plain)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        say(cells.join("   ").trim_end())?;
    }
    Ok(())
}

pub fn list(args: ListArgs) -> Result<()> {
    let mut models = stores::all(&Hub::from_env(true)?, args.models_dir.as_deref())?;
    models.sort_by(|a, b| a.name.cmp(&b.name));
    if args.json {
        let describe = |model: &LocalModel| {
            let path = model.path.to_string_lossy();
            serde_json::json!({"name": model.name, "size": model.bytes(), "source": model.store.name(), "path": path})
        };
        return say(models.iter().map(describe).collect::<Value>());
    }
    if models.is_empty() {
        return say("There are no models yet. `segno pull OWNER/NAME` downloads one from Hugging Face.");
    }
    let row = |model: &LocalModel| {
        let modified = chrono::DateTime::<chrono::Local>::from(model.modified()).format("%Y-%m-%d");
        [model.name.clone(), HumanBytes(model.bytes()).to_string(), modified.to_string(), model.store.name().into()]
    };
    print_table(["NAME", "SIZE", "MODIFIED", "SOURCE"], models.iter().map(row))
}

pub fn pull(args: PullArgs) -> Result<()> {
    let mut hub = Hub::from_env(false)?;
    hub.token = args.hf_token.or(hub.token);
    let wanted = [(!args.no_mmproj).then_some(Companion::Projector), (!args.no_mtp).then_some(Companion::Mtp)];
    let companions: Vec<_> = wanted.into_iter().flatten().collect();
    for spec in &args.models {
        say(Pull::plan(&hub, spec, &companions)?.run(UNWATCHED)?.display())?;
    }
    Ok(())
}

/// Nothing is deleted unless every name is good.
pub fn remove(args: RemoveArgs) -> Result<()> {
    let hub = Hub::from_env(true)?;
    let all = stores::all(&hub, None)?;
    let mut doomed = args.models.iter().map(|name| removable(&all, name)).collect::<Result<Vec<_>>>()?;
    doomed.sort();
    doomed.dedup();
    for name in doomed {
        say(format_args!("removed {name}, which frees {}", HumanBytes(hub.remove(name)?)))?;
    }
    Ok(())
}

fn removable<'a>(all: &'a [LocalModel], name: &str) -> Result<&'a str> {
    let of_repository = |model: &&LocalModel| {
        model.store == Store::Cache && model.name.split(':').next().is_some_and(|own| own.eq_ignore_ascii_case(name))
    };
    let quants: Vec<_> = all.iter().filter(of_repository).map(|model| model.name.as_str()).collect();
    ensure!(quants.len() < 2, "{name} has several models: name one of {}", quants.join(", "));
    let model = stores::by_name(all.iter(), name, |model| (&model.name, &model.aliases));
    let model = model.context(|| format!("there is no model {name}: `segno list` shows those that there are"))?;
    match model.store {
        Store::Cache => Ok(&model.name),
        Store::Ollama => bail!("{name} is Ollama's, whose files segno only reads: run `ollama rm {}`", model.name),
        _ => bail!("{name} is not in the cache, and segno only reads it: it is {}", model.path.display()),
    }
}

pub fn status(args: StatusArgs) -> Result<()> {
    let host = match args.host.split(',').next().unwrap_or_default().trim().trim_matches(['[', ']']) {
        "0.0.0.0" | "::" => "localhost".into(),
        host if host.contains(':') => format!("[{host}]"),
        host => host.to_owned(),
    };
    let url = format!("http://{host}:{}{}", args.port, super::route_prefix(&args.api_prefix));
    let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(30)));
    let agent: ureq::Agent = config.build().into();
    let get = |path: &str| -> Result<Value> {
        let mut request = agent.get(format!("{url}{path}"));
        if let Some(key) = &args.api_key {
            request = request.header("Authorization", format!("Bearer {}", key.split(',').next().unwrap_or_default()));
        }
        let body = request.call().and_then(|mut response| response.body_mut().read_to_vec());
        let body = body.map_err(|cause| match cause {
            ureq::Error::StatusCode(401) => Error::invalid(format_args!("{url} needs a key: give --api-key")),
            ureq::Error::StatusCode(503) => Error::invalid(format_args!("{url} is loading its model")),
            cause => Error::invalid(format_args!("no server answers at {url} ({cause}): check --host and --port")),
        })?;
        serde_json::from_slice(&body).context(|| format!("{url} is not a server of models"))
    };
    let listed = get("/models")?;
    // A server with one model tells its state elsewhere.
    let only_state = if get("/props")?["is_sleeping"] == true { "sleeping" } else { "loaded" };
    let row = |model: &Value| {
        let state = model["status"]["value"].as_str().unwrap_or(only_state);
        let bytes = |value: &Value| value.as_u64().map_or("-".into(), |bytes| HumanBytes(bytes).to_string());
        let count = |value: &Value| value.as_u64().map_or("-".into(), |count| count.to_string());
        let has_cache = model["cache_ram_bytes"].as_u64().is_some_and(|bytes| bytes > 0);
        (state != "unloaded" || has_cache).then(|| {
            [
                model["id"].as_str().unwrap_or_default().into(),
                state.into(),
                bytes(model.get("size").unwrap_or(&model["meta"]["size"])),
                count(&model["meta"]["n_ctx"]),
                count(&model["n_requests"]),
                bytes(&model["cache_ram_bytes"]),
            ]
        })
    };
    let rows = listed["data"].as_array().into_iter().flatten().filter_map(row);
    print_table(["NAME", "STATE", "SIZE", "CONTEXT", "REQUESTS", "CACHE IN RAM"], rows)
}
