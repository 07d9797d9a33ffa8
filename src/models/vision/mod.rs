//! Projectors. A tower attends over an image's patches, each square of patches is merged into one row, and a projection
//! makes of that row a token's embedding.

mod gemma4;
mod geometry;
mod qwen;
mod siglip;
mod tower;

pub use geometry::{Geometry, Sizing, TokenLimits};
pub use tower::Projector;

use super::blocks::net::Net;
use crate::error::{Context, Result, bail};
use crate::gguf::Gguf;

/// The architectures that have a projector of a known type.
const SIGHTED: &[&str] = &["gemma3", "gemma4", "qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"];

impl Projector {
    pub fn exists_for(model: &Gguf) -> bool {
        model.req::<String>("general.architecture").is_ok_and(|architecture| SIGHTED.contains(&architecture.as_str()))
    }

    /// From a projector's file, or from a model's that has its tower inside.
    pub fn new(file: &Gguf, limits: TokenLimits) -> Result<Self> {
        let embedded = file.embedded_tower()?;
        let gguf = embedded.as_ref().unwrap_or(file);
        let kind: Option<String> = gguf.opt("clip.projector_type")?.or(gguf.opt("clip.vision.projector_type")?);
        let build = match kind.context(|| "it is not a projector: give --mmproj the model's mmproj file")?.as_str() {
            "gemma3" => siglip::build,
            "gemma4v" => gemma4::build,
            "qwen2.5vl_merger" => qwen::qwen25,
            "qwen3vl_merger" => qwen::qwen3,
            other => bail!(
                "projectors of type {other:?} are not supported: \
                 the known types are gemma3, gemma4v, qwen2.5vl_merger and qwen3vl_merger"
            ),
        };
        let mut net = Net::vision(gguf)?;
        let projector = build(&mut net, limits)?;
        net.check_tower_is_read()?;
        Ok(projector)
    }
}
