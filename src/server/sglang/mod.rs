//! SGLang's native API, through which gateways such as SMG use a worker.

pub mod generate;
pub mod info;
