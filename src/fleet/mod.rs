//! Loading a model, its replicas, routing among them, and the registry of a server's models.

pub mod downloads;
mod drafts;
mod listing;
mod load;
pub mod registry;
mod replicas;
mod routing;
mod summary;

pub use listing::{Definition, Listing};
pub use load::{LoadPlan, LoadedModel, Neighbours, load, load_among, preview};
pub use routing::{Claim, Policy, Router};
pub use summary::Summary;
