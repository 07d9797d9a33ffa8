//! Loading a model, its replicas, and routing among them.

mod description;
mod load;
mod replicas;
mod routing;

pub use load::{LoadPlan, LoadedModel, load};
pub use routing::{Claim, Policy, Router};
