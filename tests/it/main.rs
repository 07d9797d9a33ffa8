//! Tests that run the built binary. They share one executable, because linking is slow.

mod access;
mod adapters;
mod anthropic;
mod bench;
mod chat;
mod command_line;
mod completion;
mod drafts;
#[cfg(target_os = "linux")]
mod embeddings;
mod faults;
mod formats;
#[cfg(target_os = "linux")]
mod gpus;
mod heads;
mod images;
mod layers;
mod library;
mod limits;
mod log;
mod perplexity;
mod placement;
#[cfg(target_os = "linux")]
mod pressure;
mod python;
mod real_model;
mod replicas;
mod responses;
#[cfg(target_os = "linux")]
mod router;
mod same_bits;
mod scores;
mod sglang;
mod slots;
mod support;
mod terminal;
mod tool_calls;
mod vision;
