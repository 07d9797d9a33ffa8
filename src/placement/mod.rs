//! Where a model runs: choosing devices, fitting its layers to them, and the memory budget.

pub mod budget;
mod choose;
mod fitting;
mod layers;
mod memory;
mod offload;
mod plan;
mod stateless;

pub use budget::Options;
pub use choose::{DeviceChoice, choose, find_gpus, list};
pub use layers::{Demand, Devices};
pub use memory::{Beside, footprint, footprint_beside, load, mib, weight_bytes};
pub use offload::{MemoryUse, Offload};
pub use plan::{DeviceShare, Placement};
pub use stateless::Stateless;
