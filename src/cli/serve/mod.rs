//! `segno serve`.

mod loader;
mod offer;
mod presets;

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgMatches, Command, FromArgMatches};

use self::presets::{Author, FlagList, Presets};
use super::engine::EngineArgs;
use super::flags::Flags;
use super::log::LogArgs;
use super::models::{self, ListArgs};
use super::service::{ServicePlan, TemplateArgs};
use super::{read_text, route_prefix};
use crate::error::{Error, Result, ensure};
use crate::fleet::Policy;
use crate::server;
use crate::server::{Access, Config, Features, Listener, MediaFolder};
use crate::storage::SlotFolder;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Addresses to listen on, or Unix sockets if they end with .sock
    #[arg(long, env = "LLAMA_ARG_HOST", default_value = "127.0.0.1", value_delimiter = ',')]
    host: Vec<String>,
    /// 0 takes a free port
    #[arg(long, env = "LLAMA_ARG_PORT", default_value_t = 8080)]
    port: u16,
    /// What every route's path starts with
    #[arg(long, env = "LLAMA_ARG_API_PREFIX", default_value = "", hide_default_value = true, value_name = "PATH")]
    api_prefix: String,
    /// Keys, one of which a client must send
    #[arg(long, env = "LLAMA_API_KEY", hide_env_values = true, value_delimiter = ',', value_name = "KEY,...")]
    api_key: Vec<String>,
    /// A file with a key on each line
    #[arg(long, env = "LLAMA_ARG_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// The web pages that may call: a list of origins, * for any, or localhost for none
    #[arg(long, env = "LLAMA_ARG_CORS_ORIGINS", default_value = "*", value_name = "ORIGIN,...")]
    cors_origins: String,
    /// The methods that pages may use
    #[arg(long, env = "LLAMA_ARG_CORS_METHODS", default_value = "GET, POST, DELETE, OPTIONS", value_name = "LIST")]
    cors_methods: String,
    /// The headers that pages may send
    #[arg(long, env = "LLAMA_ARG_CORS_HEADERS", default_value = "*", value_name = "LIST")]
    cors_headers: String,
    /// The longest wait for a client to send its request, or to take any of a reply
    #[arg(long, visible_alias = "to", env = "LLAMA_ARG_TIMEOUT", default_value_t = 3600, value_name = "SECONDS")]
    timeout: u32,
    /// The model's names in the API
    #[arg(short, long, env = "LLAMA_ARG_ALIAS", value_delimiter = ',', value_name = "NAME,...")]
    alias: Vec<String>,
    /// The model's tags in /models
    #[arg(long, env = "LLAMA_ARG_TAGS", value_delimiter = ',', value_name = "TAG,...")]
    tags: Vec<String>,
    /// The folder in which slots are saved
    #[arg(long, env = "LLAMA_ARG_SLOT_SAVE_PATH", value_name = "DIR")]
    slot_save_path: Option<PathBuf>,
    /// A folder whose images clients may name, as file://PATH
    #[arg(long, value_name = "DIR")]
    media_path: Option<PathBuf>,
    /// Engines behind this port, which share out the devices; -c and -np hold for each
    #[arg(long, env = "LLAMA_ARG_REPLICAS", default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    replicas: u8,
    /// How a request's replica is chosen: cache_aware, prefix_hash or round_robin
    #[arg(long, env = "LLAMA_ARG_ROUTE", default_value = "cache_aware", value_name = "POLICY")]
    route: Policy,
    /// Without -m or -hf: a folder of GGUF files to offer, beside the cache and the stores of Ollama and LM Studio
    #[arg(long, env = "LLAMA_ARG_MODELS_DIR", value_name = "DIR")]
    models_dir: Option<PathBuf>,
    /// An INI file with flags for each model, and under [*] for the server and all models
    #[arg(long, env = "LLAMA_ARG_MODELS_PRESET", value_name = "FILE")]
    models_preset: Option<PathBuf>,
    /// The most models that are loaded at once; 0 sets no limit
    #[arg(long, env = "LLAMA_ARG_MODELS_MAX", default_value_t = 4, value_name = "N")]
    models_max: usize,
    /// What is to stay free on a device beside several models, beyond the usual reserve
    #[arg(long, env = "LLAMA_ARG_MODELS_MEMORY_MARGIN", default_value_t = 0, value_name = "MiB")]
    models_memory_margin: u64,
    /// Free a model's memory after this long without a request, and keep its cache; -1 is never
    #[arg(long, env = "LLAMA_ARG_SLEEP_IDLE_SECONDS", default_value_t = -1, value_name = "SECONDS")]
    #[arg(allow_negative_numbers = true)]
    sleep_idle_seconds: i64,
    /// The same as `segno list`
    #[arg(long, alias = "cl")]
    cache_list: bool,
    #[command(flatten)]
    template: TemplateArgs,
    /// Print the devices and exit
    #[arg(long)]
    list_devices: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    pub log: LogArgs,
    #[command(flatten)]
    flags: Flags,
    #[arg(skip)]
    command_line: FlagList,
}

/// The flags of `serve` by themselves.
fn command() -> Command {
    let mut command = <Args as clap::Args>::augment_args(Command::new("serve").no_binary_name(true));
    command = command.args_override_self(true).disable_help_flag(true);
    command.build();
    command
}

fn parse_with(command: Command, flags: &FlagList) -> Result<Args> {
    let first_line = |error: clap::Error| {
        Error::invalid(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    };
    Args::from_arg_matches(&command.try_get_matches_from(flags.words()).map_err(first_line)?).map_err(first_line)
}

/// The flags of one of a router's models, which no variable names.
fn parse(flags: &FlagList) -> Result<Args> {
    let is_own = |flag: &clap::Arg| flag.get_long().is_some_and(|name| presets::OWN_FLAGS.contains(&name));
    let command = <Args as clap::Args>::augment_args(Command::new("serve").no_binary_name(true));
    parse_with(
        command.args_override_self(true).mut_args(|flag| if is_own(&flag) { flag.env(None) } else { flag }),
        flags,
    )
}

impl Args {
    /// With the flags under `[*]` in `--models-preset`, where the command line has no say.
    pub fn configured(self, matches: &ArgMatches) -> Result<Self> {
        let command_line = FlagList::of_command_line(&command(), matches);
        let Some(path) = &self.models_preset else { return Ok(Self { command_line, ..self }) };
        let global = Presets::read(path, Author::User, &command())?.global.flags;
        let args = parse_with(command(), &global.under(&command_line)).map_err(|error| error.during(path.display()))?;
        Ok(Self { command_line, ..args })
    }

    fn idle_limit(&self) -> Option<Duration> {
        u64::try_from(self.sleep_idle_seconds).ok().map(Duration::from_secs)
    }

    fn service_plan(&self) -> Result<ServicePlan> {
        let defaults = self.flags.request_defaults()?;
        let template = self.template.source()?;
        let is_on = |name| self.flags.is_on(name);
        let features = Features {
            slots: is_on("slots"),
            metrics: is_on("metrics"),
            props: is_on("props"),
            slot_folder: self.slot_save_path.as_deref().map(SlotFolder::open).transpose()?,
            media_folder: self.media_path.as_deref().map(MediaFolder::open).transpose()?,
            context_shift: is_on("context-shift"),
            show_special: is_on("special"),
            prefill_assistant: is_on("prefill-assistant"),
            parse_replies: !is_on("skip-chat-parsing"),
            suffix_first: is_on("spm-infill"),
            page: is_on("ui"),
            embedding_norm: self.engine.embedding.embd_normalize,
            infill_window: self.engine.model.batch_size(),
        };
        Ok(ServicePlan {
            template,
            defaults,
            features,
            aliases: names(&self.alias),
            tags: names(&self.tags),
            route: self.route,
        })
    }

    fn access(&self) -> Result<Access> {
        let mut keys = names(&self.api_key);
        if let Some(path) = &self.api_key_file {
            let text = read_text(path)?;
            let listed: Vec<_> =
                text.lines().map(str::trim).filter(|key| !key.is_empty() && !key.starts_with('#')).collect();
            ensure!(!listed.is_empty(), "{} holds no key: write one on each line", path.display());
            keys.extend(listed.into_iter().map(String::from));
        }
        let credentials = self.flags.is_on("cors-credentials");
        Access::new(&keys, &self.cors_origins, &self.cors_methods, &self.cors_headers, credentials)
    }
}

/// Sorted, as llama-server has them.
fn names(listed: &[String]) -> Vec<String> {
    let names = listed.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

pub fn fit(args: Args) -> Result<()> {
    args.flags.check()?;
    super::fit::run(args.engine, args.replicas.into())
}

pub fn run(args: Args) -> Result<()> {
    if args.list_devices {
        return crate::placement::list().into_iter().try_for_each(super::say);
    }
    if args.cache_list {
        return models::list(ListArgs { models_dir: args.models_dir, json: false });
    }
    args.flags.check()?;
    args.service_plan()?;
    let prefix = route_prefix(&args.api_prefix);
    let timeout = Duration::from_secs(if args.timeout == 0 { u32::MAX } else { args.timeout }.into());
    let config = Config { access: args.access()?, prefix, timeout, page: args.flags.is_on("ui") };
    let listeners: Vec<_> =
        args.host.iter().map(|host| Listener::bind(host.trim(), args.port)).collect::<Result<_>>()?;
    if let Some(exposed) = listeners.iter().find(|listener| !listener.is_local() && !config.access.has_keys()) {
        tracing::warn!("anyone who can reach {exposed} can use this server: set --api-key");
    }
    server::serve(listeners, config, move || offer::offer(args))
}
