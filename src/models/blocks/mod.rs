//! What the families share.

pub mod attention;
pub mod feed_forward;
pub mod indexer;
pub mod latent;
mod ledger;
pub mod lora;
pub mod net;
pub mod ngrams;
pub mod recurrent;
pub mod rope;
pub mod streams;
