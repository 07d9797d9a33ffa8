//! Where a model runs: choosing devices, fitting its layers to them, and the memory budget.

pub mod budget;
mod choose;
mod layers;
mod memory;
mod stateless;

pub use budget::Options;
pub use choose::{DeviceChoice, choose, find_gpus, list};
pub use layers::{Devices, Offload};
pub use memory::{footprint, footprint_beside, load, weight_bytes};
pub use stateless::Stateless;
