//! llama-server's own routes.

pub mod adapters;
pub mod completion;
pub mod infill;
pub mod info;
pub mod metrics;
pub mod report;
pub mod slots;
pub mod tokens;

use crate::error::{Error, ErrorKind, Result};

/// Refuses a route that a flag has to switch on.
pub(super) fn require(enabled: bool, flag: &str) -> Result<()> {
    let off = || Error::new(ErrorKind::Unsupported, format_args!("this route is off: start the server with {flag}"));
    enabled.then_some(()).ok_or_else(off)
}
