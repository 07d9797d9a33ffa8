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
    /// Keep tensors in RAM: experts, as with exps=CPU, or lookup tables. The first rule that matches counts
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
        let rules: Vec<_> = self.override_tensor.iter().map(|rule| Rule::parse(rule)).collect::<Result<_>>()?;
        if !is_on_cpu {
            let names: Vec<_> = gguf.tensors().iter().map(|tensor| tensor.name.as_str()).collect();
            keep_in_ram(&rules, &names, offload)?;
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

struct Rule {
    pattern: Regex,
    /// If not, what it matches stays with its layer.
    is_to_cpu: bool,
}

impl Rule {
    fn parse(rule: &str) -> Result<Self> {
        let (source, device) =
            rule.split_once('=').context(|| "--override-tensor: write a pattern and a device, as in exps=CPU")?;
        let is_to_cpu = match device.parse() {
            Ok(DeviceId::Cpu) => true,
            Ok(DeviceId::Cuda(0) | DeviceId::Wgpu(0)) => false,
            _ => bail!(
                "--override-tensor to {device} is not supported: divide the layers with -ts, and the experts with --n-cpu-moe"
            ),
        };
        let pattern =
            Regex::new(source).context(|| format!("--override-tensor: {source} is not a regular expression"))?;
        Ok(Self { pattern, is_to_cpu })
    }
}

/// A layer's experts move together, so naming one of their matrices moves them all.
fn keep_in_ram(rules: &[Rule], names: &[&str], offload: &mut Offload) -> Result<()> {
    let is_named =
        |name: &str| rules.iter().find(|rule| rule.pattern.is_match(name)).is_some_and(|rule| rule.is_to_cpu);
    let layer_of_experts = |name: &str| {
        name.strip_prefix("blk.").filter(|_| name.contains("exps"))?.split('.').next()?.parse::<usize>().ok()
    };
    for &name in names.iter().filter(|name| is_named(name)) {
        match layer_of_experts(name) {
            Some(layer) => offload.more_cpu_experts.push(layer),
            None if name.ends_with("embd.weight") => offload.cpu_tables.push(name.into()),
            None => bail!(
                "--override-tensor names {name}, and only experts and lookup tables can be kept in RAM apart from their \
                 layer: use exps=CPU, or -ngl N for whole layers"
            ),
        }
    }
    offload.more_cpu_experts.sort_unstable();
    offload.more_cpu_experts.dedup();
    let is_moved = |name: &str| layer_of_experts(name).is_some_and(|layer| offload.more_cpu_experts.contains(&layer));
    if let Some(name) = names.iter().find(|name| name.ends_with(".weight") && is_moved(name) && !is_named(name)) {
        tracing::warn!("--override-tensor leaves out {name}, which goes to RAM with the rest of its layer's experts");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_for_experts_and_tables_are_honoured_and_others_refused() {
        let parts =
            ["attn_q.weight", "ffn_up_exps.weight", "ffn_up_exps.bias", "ffn_down_exps.weight", "ffn_up_shexp.weight"];
        let names: Vec<_> = (0..12).flat_map(|layer| parts.map(|part| format!("blk.{layer}.{part}"))).collect();
        let names: Vec<_> = names.iter().map(String::as_str).chain(["per_layer_token_embd.weight"]).collect();
        let offload = |rules: &str| -> Result<Offload> {
            let rules: Vec<_> = rules.split(',').map(Rule::parse).collect::<Result<_>>()?;
            let mut offload = Offload::default();
            keep_in_ram(&rules, &names, &mut offload).map(|()| offload)
        };
        for (rules, layers) in [
            ("exps=CPU", 0..12),
            (".ffn_.*_exps.weight=CPU", 0..12),
            (".ffn_(up)_exps.=CPU", 0..12),
            (r"blk\.[0-4]\.ffn_(up|down|gate)_(ch|)exps=CPU", 0..5),
            (r"\.(6|7|8|9|[0-9][0-9])\.ffn_(gate|up|down)_exps.=CPU", 6..12),
            (r"blk\.[0-2]\..*=CUDA0,exps=CPU", 3..12),
            ("nothing=CPU", 0..0),
        ] {
            assert_eq!(offload(rules).unwrap().more_cpu_experts, Vec::from_iter(layers), "{rules}");
        }
        assert_eq!(offload("per_layer_token_embd=CPU").unwrap().cpu_tables, ["per_layer_token_embd.weight"]);
        for (rule, words) in [
            ("ffn=CPU", "names blk.0.ffn_up_shexp.weight"),
            ("exps=CUDA1", "to CUDA1"),
            ("exps", "exps=CPU"),
            ("(=CPU", "not a regular expression"),
        ] {
            let message = offload(rule).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
