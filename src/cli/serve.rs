//! `segno serve`.

use std::path::PathBuf;
use std::time::Duration;

use super::engine::EngineArgs;
use super::flags::Flags;
use super::log::LogArgs;
use super::read_text;
use super::service::{ServicePlan, TemplateArgs};
use crate::error::{Result, ensure};
use crate::fleet::Policy;
use crate::placement::Options;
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
}

impl Args {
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

pub fn run(args: Args) -> Result<()> {
    if args.list_devices {
        return crate::placement::list().into_iter().try_for_each(super::say);
    }
    args.flags.check()?;
    let defaults = args.flags.request_defaults()?;
    let template = args.template.source()?;
    let is_on = |name| args.flags.is_on(name);
    let features = Features {
        slots: is_on("slots"),
        metrics: is_on("metrics"),
        props: is_on("props"),
        slot_folder: args.slot_save_path.as_deref().map(SlotFolder::open).transpose()?,
        media_folder: args.media_path.as_deref().map(MediaFolder::open).transpose()?,
        context_shift: is_on("context-shift"),
        show_special: is_on("special"),
        prefill_assistant: is_on("prefill-assistant"),
        parse_replies: !is_on("skip-chat-parsing"),
        suffix_first: is_on("spm-infill"),
        page: is_on("ui"),
        embedding_norm: args.engine.embedding.embd_normalize,
        infill_window: args.engine.model.batch_size(),
    };
    let prefix = args.api_prefix.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect();
    let timeout = Duration::from_secs(if args.timeout == 0 { u32::MAX } else { args.timeout }.into());
    let config = Config { access: args.access()?, prefix, timeout, page: is_on("ui") };
    let listeners: Vec<_> =
        args.host.iter().map(|host| Listener::bind(host.trim(), args.port)).collect::<Result<_>>()?;
    if let Some(exposed) = listeners.iter().find(|listener| !listener.is_local() && !config.access.has_keys()) {
        tracing::warn!("anyone who can reach {exposed} can use this server: set --api-key");
    }
    let options =
        Options { slot_files: features.slot_folder.is_some(), replicas: args.replicas.into(), ..args.engine.options() };
    let plan = ServicePlan {
        template,
        defaults,
        features,
        aliases: names(&args.alias),
        tags: names(&args.tags),
        route: args.route,
    };
    server::serve(listeners, config, move || plan.start(&args.engine, options))
}
