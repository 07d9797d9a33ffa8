//! The thread that owns a scheduler and its backend.

pub mod device;
