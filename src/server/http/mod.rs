//! HTTP itself: listening, access, routes, streams, JSON and failures.

pub mod access;
mod body;
pub mod connections;
mod cost;
pub mod exchange;
pub mod failure;
pub mod json;
pub mod listen;
pub mod routes;
pub mod stream;
pub mod table;
