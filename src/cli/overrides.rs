//! llama.cpp's `-ot`, `-mg` and `-sm`, put in terms of segno's own placement. They decide whether a model fits, so what
//! cannot be honoured is refused.

use regex_automata::meta::Regex;

use crate::backend::select::{self, DeviceId};
use crate::error::{Context, Result, bail, ensure};
use crate::gguf::Gguf;
use crate::placement::{DeviceChoice, Offload};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct OverrideArgs {
    /// Keep tensors in RAM: all experts, as with exps=CPU, or those of the first layers
    #[arg(long, visible_alias = "ot", env = "LLAMA_ARG_OVERRIDE_TENSOR", value_name = "REGEX=CPU,...")]
    #[arg(value_delimiter = ',', allow_hyphen_values = true)]
    override_tensor: Vec<String>,
    /// The GPU that comes first, counted among --device or else among all
    #[arg(long, visible_alias = "mg", env = "LLAMA_ARG_MAIN_GPU", default_value_t = 0, value_name = "N")]
    #[arg(allow_negative_numbers = true)]
    main_gpu: i64,
    /// none uses only the main GPU; any other mode splits by layers
    #[arg(long, visible_alias = "sm", env = "LLAMA_ARG_SPLIT_MODE", default_value = "layer", value_name = "MODE")]
    split_mode: String,
}

impl OverrideArgs {
    pub fn apply(&self, gguf: &Gguf, choice: &mut DeviceChoice, offload: &mut Offload) -> Result<()> {
        self.choose_gpu(choice, offload)?;
        let is_on_cpu = offload.gpu_layers == Some(0) || *choice == DeviceChoice::Named(vec![DeviceId::Cpu]);
        let patterns: Vec<_> = self.override_tensor.iter().map(|rule| pattern(rule)).collect::<Result<_>>()?;
        if !is_on_cpu {
            let names: Vec<_> = gguf.tensors().iter().map(|tensor| tensor.name.as_str()).collect();
            offload.cpu_experts = offload.cpu_experts.max(layers_of_experts(&patterns, &names)?);
        }
        Ok(())
    }

    fn choose_gpu(&self, choice: &mut DeviceChoice, offload: &mut Offload) -> Result<()> {
        let is_alone = self.split_mode == "none";
        if !is_alone && self.split_mode != "layer" {
            tracing::warn!("--split-mode {} has no effect in segno, which splits by layers", self.split_mode);
        }
        // In llama.cpp, no main GPU means none at all.
        let Ok(main) = usize::try_from(self.main_gpu) else {
            if is_alone {
                *choice = DeviceChoice::Named(vec![DeviceId::Cpu]);
            }
            return Ok(());
        };
        if (main == 0 && !is_alone) || offload.gpu_layers == Some(0) {
            return Ok(());
        }
        let mut devices = match choice {
            DeviceChoice::Named(devices) => devices.clone(),
            DeviceChoice::Auto => gpus()?,
        };
        let count = devices.len();
        if main == 0 && count <= 1 {
            return Ok(());
        }
        ensure!(
            main < count,
            "--main-gpu is {main}, and there are {count} devices, counted from 0: see --list-devices"
        );
        devices[..=main].rotate_right(1);
        if is_alone {
            devices.truncate(1);
            offload.shares.clear();
        } else if !offload.shares.is_empty() {
            offload.shares.resize(count.max(offload.shares.len()), 0.0);
            offload.shares[..=main].rotate_right(1);
        }
        *choice = DeviceChoice::Named(devices);
        Ok(())
    }
}

/// The CUDA devices, or else the wgpu adapters that are hardware.
fn gpus() -> Result<Vec<DeviceId>> {
    let cuda = select::cuda_devices().ok().filter(|devices| !devices.is_empty());
    let found = cuda.or_else(|| select::wgpu_devices().ok()).unwrap_or_default();
    found.iter().filter(|info| info.hardware).map(|info| info.id.parse()).collect()
}

fn pattern(rule: &str) -> Result<Regex> {
    let (source, device) =
        rule.split_once('=').context(|| "--override-tensor: write a pattern and a device, as in exps=CPU")?;
    ensure!(
        device.eq_ignore_ascii_case("cpu"),
        "--override-tensor to {device} is not supported: divide the layers with -ts, and the experts with --n-cpu-moe"
    );
    Regex::new(source).context(|| format!("--override-tensor: {source} is not a regular expression"))
}

/// The number of first layers whose experts the patterns name, if they name any tensor.
fn layers_of_experts(patterns: &[Regex], names: &[&str]) -> Result<Option<usize>> {
    let is_named = |name: &str| patterns.iter().any(|pattern| pattern.is_match(name));
    let layer_of_experts = |name: &str| {
        name.strip_prefix("blk.").filter(|_| name.contains("exps"))?.split('.').next()?.parse::<usize>().ok()
    };
    let layers =
        names.iter().filter(|name| is_named(name)).filter_map(|name| layer_of_experts(name)).max().map(|last| last + 1);
    for name in names {
        let is_moved = layer_of_experts(name).is_some_and(|layer| layer < layers.unwrap_or(0));
        // Biases and scales go with their weights.
        if is_named(name) != is_moved && (!is_moved || name.ends_with(".weight")) {
            let fault = if is_moved { "leaves out" } else { "names" };
            bail!(
                "--override-tensor {fault} {name}, and only all the experts of the first layers can be kept in RAM: \
                 use --n-cpu-moe N, or -ngl N for whole layers"
            );
        }
    }
    Ok(layers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_for_the_first_layers_experts_are_honoured_and_others_refused() {
        let parts =
            ["attn_q.weight", "ffn_up_exps.weight", "ffn_up_exps.bias", "ffn_down_exps.weight", "ffn_up_shexp.weight"];
        let names: Vec<_> = (0..12).flat_map(|layer| parts.map(|part| format!("blk.{layer}.{part}"))).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let layers = |rule: &str| pattern(rule).and_then(|pattern| layers_of_experts(&[pattern], &names));
        for (rule, expected) in [
            ("exps=CPU", Some(12)),
            (".ffn_.*_exps.weight=CPU", Some(12)),
            (r"blk\.[0-4]\.ffn_(up|down|gate)_(ch|)exps=CPU", Some(5)),
            ("nothing=CPU", None),
        ] {
            assert_eq!(layers(rule).unwrap(), expected, "{rule}");
        }
        for (rule, words) in [
            ("up_exps=CPU", "leaves out blk.0.ffn_down_exps.weight"),
            (r"blk\.1[01]\..*exps=CPU", "leaves out blk.0."),
            ("ffn=CPU", "names blk.0.ffn_up_shexp.weight"),
            ("exps=CUDA1", "to CUDA1"),
            ("exps", "exps=CPU"),
            ("(=CPU", "not a regular expression"),
        ] {
            let message = layers(rule).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
