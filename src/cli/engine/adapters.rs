//! The flags for LoRA adapters.

use std::path::PathBuf;

use crate::error::{Context, Result};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterArgs {
    /// LoRA adapters in GGUF, each at scale 1
    #[arg(long, value_delimiter = ',', value_name = "FILE,...")]
    lora: Vec<PathBuf>,
    /// LoRA adapters with their scales; their ids follow those of --lora
    #[arg(long, value_delimiter = ',', value_parser = scaled, value_name = "FILE:SCALE,...")]
    lora_scaled: Vec<(PathBuf, f32)>,
    /// Start with every adapter at scale 0, for requests or POST /lora-adapters to choose from
    #[arg(long)]
    lora_init_without_apply: bool,
}

fn scaled(text: &str) -> Result<(PathBuf, f32)> {
    let parsed = text.rsplit_once(':').and_then(|(path, scale)| Some((path.into(), scale.parse().ok()?)));
    parsed.context(|| "write FILE:SCALE")
}

impl AdapterArgs {
    pub fn files(&self) -> Vec<(PathBuf, f32)> {
        let all = self.lora.iter().map(|path| (path.clone(), 1.0)).chain(self.lora_scaled.clone());
        all.map(|(path, scale)| (path, if self.lora_init_without_apply { 0.0 } else { scale })).collect()
    }
}
