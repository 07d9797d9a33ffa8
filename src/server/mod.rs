//! The HTTP server. Each dialect turns its request into [`settings::Settings`] and prompts, and renders one
//! [`run::Run`].

mod anthropic;
mod cache;
mod catalog;
mod chat;
mod embeddings;
mod engines;
pub mod http;
pub mod images;
mod llama;
mod local;
mod media_folder;
pub mod memory;
mod ollama;
mod openai;
mod pace;
mod page;
mod run;
mod settings;
mod sglang;
mod signals;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use self::catalog::Catalog;
use self::http::connections::Connections;
use self::memory::RequestMemory;
use self::signals::Signals;
use crate::backend::cpu::host;

pub use self::http::{access::Access, json::decode_text, listen::Listener};
pub use self::local::{ChatInput, LocalChat};
pub use self::{catalog::Offer, llama::metrics::LastScrape, ollama::modelfile, openai::responses::ResponseStore};
pub use self::{engines::Engines, media_folder::MediaFolder, settings::Settings};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::fleet::registry::Served;
use crate::placement::budget::MAX_SLOTS;
use crate::storage::SlotFolder;
use crate::text::chat::{ChatFormat, Message};
use crate::text::{PairFormat, Tokenizer};

/// Templates and schemas recurse as deeply as a request nests.
const STACK_BYTES: usize = 16 << 20;
/// The threads that handlers run on. Under a limit on the process's memory, their stacks take a quarter of it at most.
const MOST_HANDLERS: usize = 512;
const LEAST_HANDLERS: usize = 6;
/// The time in which streams tell their clients that the engine has stopped.
const FAREWELL: Duration = Duration::from_millis(20);

/// What is known before the model has loaded.
pub struct Config {
    pub access: Access,
    /// What every path starts with.
    pub prefix: String,
    /// The longest wait for a client to send its request, or to take any of a reply.
    pub timeout: Duration,
    /// Whether the page at `/` is served.
    pub page: bool,
}

/// What the routes serve.
pub struct Service {
    pub engines: Engines,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: ChatFormat,
    pub pairs: PairFormat,
    pub card: ModelCard,
    /// What a request gets for the fields that it leaves out.
    pub defaults: Settings,
    pub features: Features,
    /// What a conversation starts with. A system message of its own takes the place of these system messages.
    pub preamble: Vec<Message>,
    /// These two outlast it.
    pub responses: Arc<ResponseStore>,
    pub last_scrape: Arc<LastScrape>,
}

impl Served for Service {
    fn engines(&self) -> &[Engine] {
        self.engines.all()
    }
}

/// What the server says of its model.
pub struct ModelCard {
    pub name: String,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    pub path: PathBuf,
    /// The type in which most weights are stored.
    pub weight_type: String,
    pub is_byte_level: bool,
    pub trained_context: usize,
    pub width: usize,
    pub parameters: u64,
    pub bytes: u64,
    pub loaded: SystemTime,
}

/// What flags switch on, and requests cannot.
#[derive(Default)]
pub struct Features {
    pub slots: bool,
    pub metrics: bool,
    pub props: bool,
    pub slot_folder: Option<SlotFolder>,
    pub media_folder: Option<MediaFolder>,
    pub context_shift: bool,
    pub show_special: bool,
    pub prefill_assistant: bool,
    pub parse_replies: bool,
    pub suffix_first: bool,
    pub page: bool,
    /// The most tokens around the cursor in `/infill`.
    pub infill_window: usize,
    /// The default of `embd_normalize`.
    pub embedding_norm: i64,
}

struct Server {
    config: Config,
    catalog: OnceLock<Arc<Catalog>>,
    memory: OnceLock<RequestMemory>,
    connections: Arc<Connections>,
    /// Saves, restores and erases wait here for their slot's turn, where they hold no thread and no file.
    slot_turns: Vec<Arc<tokio::sync::Mutex<()>>>,
}

/// Answers at once, with 503 until its only model has loaded, and returns after a signal to stop with the engines stopped.
pub fn serve(
    listeners: Vec<Listener>,
    config: Config,
    offer: impl FnOnce() -> Result<Offer> + Send + 'static,
) -> Result<()> {
    let failed = |error| Error::system(format_args!("cannot start the server: {error}"));
    memory::allocator::configure();
    let stacks = host::mappable_memory().map_or(u64::MAX, |bytes| bytes / 4 / STACK_BYTES as u64);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.max_blocking_threads(stacks.clamp(LEAST_HANDLERS as u64, MOST_HANDLERS as u64) as usize);
    let runtime = runtime.worker_threads(2).thread_stack_size(STACK_BYTES).enable_all().build().map_err(failed)?;
    let server = Arc::new(Server {
        config,
        catalog: OnceLock::new(),
        memory: OnceLock::new(),
        connections: Connections::new(),
        slot_turns: (0..MAX_SLOTS).map(|_| Arc::default()).collect(),
    });
    let outcome = runtime.block_on(async {
        let mut signals = Signals::new().map_err(failed)?;
        let addresses = listeners.iter().map(Listener::to_string).collect::<Vec<_>>().join(", ");
        let _listening: Vec<_> =
            listeners.into_iter().map(|listener| listener.start(&server)).collect::<Result<_>>()?;
        let catalog = tokio::select! {
            catalog = open_catalog(&server, offer) => catalog?,
            () = signals.next() => return Ok(()),
        };
        server.memory.get_or_init(RequestMemory::new);
        tracing::info!("listening on {addresses}");
        signals.next().await;
        // Every handler's thread may be waiting for an engine.
        let (stopping, stopped) = tokio::sync::oneshot::channel::<()>();
        let stop = move || {
            catalog.registry.stop();
            drop(stopping);
        };
        std::thread::Builder::new().spawn(stop).map_err(Error::system)?;
        tokio::select! {
            _ = stopped => tokio::time::sleep(FAREWELL).await,
            () = signals.next() => tracing::warn!("stopped at once, on a second signal: --cache-disk may lack the latest state"),
        }
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

/// Returns once requests can be served.
async fn open_catalog(server: &Server, offer: impl FnOnce() -> Result<Offer> + Send + 'static) -> Result<Arc<Catalog>> {
    let catalog = tokio::task::spawn_blocking(|| Catalog::open(offer()?)).await.map_err(Error::system)??;
    server.catalog.get_or_init(|| catalog.clone());
    if !catalog.is_router() {
        return catalog.lease(catalog.registry.find("")?, None).await.map(|_| catalog.clone());
    }
    let models = catalog.registry.all();
    match models.len() {
        0 => tracing::warn!("there is no model yet: run `segno pull OWNER/NAME`, or give -m, -hf or --models-dir"),
        count => tracing::info!("models to choose from by name: {count}, which /models lists"),
    }
    for model in models.iter().filter(|model| model.listing.definition.loads_at_start) {
        catalog.registry.load(model);
    }
    Ok(catalog)
}

fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Whoever has a response's id can read its conversation, so ids cannot be guessed.
fn random_id(prefix: &str) -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes))
}

/// Clients of llama-server expect a `b` and a build number. There is none to give, so it is 0.
const BUILD: &str = concat!("b0-segno-", env!("CARGO_PKG_VERSION"));
