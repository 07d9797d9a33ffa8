//! The flags for how a model's weights use memory.

use clap::builder::BoolishValueParser;

use crate::backend::residency::Residency;
use crate::error::{Context, Result};
use crate::placement::MemoryUse;

/// More than any machine has, and few enough to be counted in bytes.
const MOST_MIB: u64 = 1 << 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LoadMode {
    /// As mmap
    Auto,
    /// Read experts and tables from the file if RAM is short
    Mmap,
    /// Copy every weight to RAM
    #[value(alias = "dio")]
    None,
    /// Copy every weight, and keep it from being swapped out
    #[value(alias = "mmap+mlock")]
    Mlock,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LazyMode {
    Auto,
    On,
    Off,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Memory")]
pub struct MemoryArgs {
    /// What fitting leaves free on each GPU [default: a tenth of what is free]
    #[arg(long, visible_alias = "fitt", env = "LLAMA_ARG_FIT_TARGET", value_name = "MiB,...", value_parser = margins)]
    fit_target: Option<Margins>,
    /// A GPU's cache of the experts that are in RAM; 0 sends them only for prompts [default: all that is left]
    #[arg(long, env = "LLAMA_ARG_MOE_CACHE_MIB", value_name = "MiB", value_parser = clap::value_parser!(u64).range(..MOST_MIB))]
    moe_cache_mib: Option<u64>,
    /// Send experts to the GPU for a step in which each is chosen this often [default: measured]
    #[arg(long, value_name = "N")]
    moe_send_from: Option<usize>,
    /// Whether weights may stay in their file
    #[arg(long, visible_alias = "lm", env = "LLAMA_ARG_LOAD_MODE", default_value = "auto", value_name = "MODE")]
    load_mode: LoadMode,
    /// Whether lookup tables are read by the row; auto does it above 4 GiB, and if RAM is short
    #[arg(long, visible_alias = "lzm", env = "LLAMA_ARG_LAZY_MODE", default_value = "auto", value_name = "MODE")]
    lazy_mode: LazyMode,
    /// The same as --load-mode mlock
    #[arg(long, env = "LLAMA_ARG_MLOCK", value_parser = BoolishValueParser::new())]
    mlock: bool,
    /// The same as --load-mode none
    #[arg(long, env = "LLAMA_ARG_NO_MMAP", value_parser = BoolishValueParser::new())]
    no_mmap: bool,
    /// The opposite of --no-mmap
    #[arg(long, env = "LLAMA_ARG_MMAP", value_parser = BoolishValueParser::new(), overrides_with = "no_mmap", hide = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    mmap: Option<bool>,
}

type Margins = Vec<u64>;

fn margins(text: &str) -> Result<Margins> {
    let bytes = |mib: &str| mib.trim().parse::<u64>().ok().filter(|&mib| mib < MOST_MIB).map(|mib| mib << 20);
    text.split([',', '/']).map(|mib| bytes(mib).context(|| "write sizes in MiB, such as 1024,512")).collect()
}

impl MemoryArgs {
    pub fn memory_use(&self) -> MemoryUse {
        let is_locked = self.mlock || self.load_mode == LoadMode::Mlock;
        let copies_tables = is_locked || self.no_mmap || self.mmap == Some(false) || self.load_mode == LoadMode::None;
        let largest_table = match self.lazy_mode {
            LazyMode::On => 0,
            LazyMode::Auto if !copies_tables => Residency::default().largest_table,
            LazyMode::Auto | LazyMode::Off => u64::MAX,
        };
        MemoryUse {
            margins: self.fit_target.clone().unwrap_or_default(),
            residency: Residency { experts_in_file: false, largest_table, copies_tables, is_locked },
            cache_bytes: self.moe_cache_mib.map(|mib| mib << 20),
            send_from: self.moe_send_from,
        }
    }
}
