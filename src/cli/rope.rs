//! The flags that stretch a model's positions. Each stands for a metadata value.

use crate::error::Result;
use crate::gguf::Gguf;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Positions [default: the model's]")]
pub struct RopeArgs {
    /// How positions are scaled
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALING_TYPE", value_parser = ["none", "linear", "yarn"])]
    rope_scaling: Option<String>,
    /// The factor by which the context grows
    #[arg(long, env = "LLAMA_ARG_ROPE_SCALE", value_name = "N")]
    rope_scale: Option<f64>,
    /// The reciprocal of --rope-scale
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_SCALE", value_name = "N")]
    rope_freq_scale: Option<f64>,
    /// The base of the frequencies
    #[arg(long, env = "LLAMA_ARG_ROPE_FREQ_BASE", value_name = "N")]
    rope_freq_base: Option<f64>,
    /// The context that the model was trained on
    #[arg(long, env = "LLAMA_ARG_YARN_ORIG_CTX", value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// A factor on rotated queries and keys
    #[arg(long, env = "LLAMA_ARG_YARN_ATTN_FACTOR", value_name = "N", allow_negative_numbers = true)]
    yarn_attn_factor: Option<f64>,
    /// Pairs that turn more often than this in the trained context are not scaled
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_FAST", value_name = "N", allow_negative_numbers = true)]
    yarn_beta_fast: Option<f64>,
    /// Pairs that turn less often than this are scaled fully
    #[arg(long, env = "LLAMA_ARG_YARN_BETA_SLOW", value_name = "N", allow_negative_numbers = true)]
    yarn_beta_slow: Option<f64>,
}

impl RopeArgs {
    pub fn apply(&self, gguf: &mut Gguf) -> Result<()> {
        // In llama-server 0 and -1 leave the model's value.
        let float = |value: Option<f64>| value.filter(|&n| n > 0.0 && n.is_finite()).map(|n| format!("float:{n}"));
        let settings = [
            ("scaling.type", self.rope_scaling.as_ref().map(|kind| format!("str:{kind}"))),
            ("scaling.factor", float(self.rope_scale.or(self.rope_freq_scale.map(f64::recip)))),
            ("freq_base", float(self.rope_freq_base)),
            ("scaling.original_context_length", self.yarn_orig_ctx.filter(|&n| n > 0).map(|n| format!("int:{n}"))),
            ("scaling.attn_factor", float(self.yarn_attn_factor)),
            ("scaling.yarn_beta_fast", float(self.yarn_beta_fast)),
            ("scaling.yarn_beta_slow", float(self.yarn_beta_slow)),
        ];
        for (key, value) in settings.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            gguf.set_override(&format!("{}.rope.{key}={value}", gguf.req::<String>("general.architecture")?))?;
        }
        Ok(())
    }
}
