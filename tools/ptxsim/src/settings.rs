//! The simulated machine, as the environment describes it.

use std::path::PathBuf;
use std::sync::LazyLock;

/// Shared memory that a block gets without asking.
pub const DEFAULT_SHARED: usize = 48 << 10;

/// What a card tells about itself.
pub struct Card {
    pub name: &'static str,
    pub capability: [i32; 2],
    multiprocessors: i32,
    /// The shared memory that a block may ask for.
    pub max_shared: usize,
}

/// One for each supported compute capability. The first is the default.
const CARDS: &[Card] = &[
    Card { name: "h100", capability: [9, 0], multiprocessors: 132, max_shared: 227 << 10 },
    Card { name: "a100", capability: [8, 0], multiprocessors: 108, max_shared: 163 << 10 },
    Card { name: "rtx3090", capability: [8, 6], multiprocessors: 82, max_shared: 99 << 10 },
    Card { name: "rtx4090", capability: [8, 9], multiprocessors: 128, max_shared: 99 << 10 },
    Card { name: "b200", capability: [10, 0], multiprocessors: 148, max_shared: 227 << 10 },
    Card { name: "rtx5090", capability: [12, 0], multiprocessors: 170, max_shared: 99 << 10 },
];

pub struct Settings {
    pub card: &'static Card,
    pub devices: usize,
    pub memory: usize,
    pub multiprocessors: i32,
    pub driver_version: i32,
    /// Picks the orders in which blocks and warps run.
    pub seed: u64,
    /// Each context loses its device after this many kernels.
    pub lose_after: u64,
    /// Receives a line of JSON for each launch, wait and allocation.
    pub count_file: Option<PathBuf>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    card: card(),
    devices: number("PTXSIM_DEVICES", 1),
    memory: number("PTXSIM_MEMORY_MB", 8192_usize) << 20,
    multiprocessors: number("PTXSIM_MULTIPROCESSORS", card().multiprocessors),
    driver_version: number("PTXSIM_DRIVER_VERSION", 12040),
    seed: number("PTXSIM_SEED", 0),
    lose_after: number("PTXSIM_LOSE_AFTER", u64::MAX),
    count_file: std::env::var_os("PTXSIM_COUNT").map(PathBuf::from),
});

fn card() -> &'static Card {
    let Ok(name) = std::env::var("PTXSIM_CARD") else { return &CARDS[0] };
    CARDS.iter().find(|card| card.name.eq_ignore_ascii_case(&name)).unwrap_or_else(|| {
        let names: Vec<_> = CARDS.iter().map(|card| card.name).collect();
        eprintln!("ptxsim: PTXSIM_CARD must be one of {}, not {name:?}", names.join(", "));
        std::process::exit(2)
    })
}

fn number<T: std::str::FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| {
        eprintln!("ptxsim: {name} must be a whole number, not {text:?}");
        std::process::exit(2)
    })
}
