//! State outside the device: the RAM and disk tiers, slot files, and the fingerprint that ties them to a model.

pub mod disk;
pub mod identity;
mod index_file;
pub mod record;
pub mod slot_file;
mod slot_folder;
pub mod tiers;
mod unused;

use std::sync::Arc;

pub use slot_folder::{PARTIAL_PREFIX, SlotFolder};
pub use unused::UnusedTiers;

/// One page in its portable form.
pub type Page = Arc<Vec<u8>>;
