//! The tensors and keys that each family's layers have.

use super::{Shape, Tensors, Types};
use crate::gguf::Value;
use crate::quant::DType;

/// The sizes of a recurrent layer's scan.
struct ScanSizes {
    groups: usize,
    heads: usize,
    head_dim: usize,
    state_dim: usize,
}

struct ExpertCounts {
    all: usize,
    used: usize,
}

const QWEN35_SCAN: ScanSizes = ScanSizes { groups: 16, heads: 32, head_dim: 128, state_dim: 128 };
const QWEN4_SCAN: ScanSizes = ScanSizes { heads: 48, ..QWEN35_SCAN };
const NEMOTRON_SCAN: ScanSizes = ScanSizes { groups: 8, heads: 128, head_dim: 80, state_dim: 128 };
const SCAN_TAPS: usize = 4;
/// Each layer's block: Mamba-2, attention (`*`) or feed-forward (`-`).
const NEMOTRON_LAYERS: &[u8] = b"M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-";
/// A convolution or attention.
const LFM2_LAYERS: &[u8] = b"cc*cc*cc*c*c*c*c";
const LFM2_TAPS: usize = 3;
const QWEN3_EXPERTS: ExpertCounts = ExpertCounts { all: 128, used: 8 };
const QWEN4_EXPERTS: ExpertCounts = ExpertCounts { all: 512, used: 10 };

const GLM_EXPERTS: ExpertCounts = ExpertCounts { all: 64, used: 4 };
/// The width of the first layer's feed-forward block, which is dense.
const GLM_DENSE: usize = 10_240;
const GLM_QUERY_RANK: usize = 768;
const GLM_ROTATED: usize = 64;
/// The size of an expanded head.
const GLM_HEAD: usize = 256;

impl ScanSizes {
    fn inner(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Those of the convolution.
    fn channels(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_dim
    }

    fn keys(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("ssm.conv_kernel", SCAN_TAPS),
            ("ssm.group_count", self.groups),
            ("ssm.time_step_rank", self.heads),
            ("ssm.state_size", self.state_dim),
            ("ssm.inner_size", self.inner()),
        ]
    }
}

impl ExpertCounts {
    fn keys(&self, hidden: usize) -> Vec<(&'static str, usize)> {
        vec![("expert_count", self.all), ("expert_used_count", self.used), ("expert_feed_forward_length", hidden)]
    }
}

fn kind(layers: &[u8], layer: usize) -> u8 {
    layers[layer % layers.len()]
}

impl Shape {
    pub(super) fn layer(&self, t: &mut Tensors, layer: usize, types: Types) {
        let norms: &[&str] = match self.architecture {
            "gemma3" => &["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"],
            "qwen35" => &["attn_norm", "post_attention_norm"],
            "nemotron_h" => &["attn_norm"],
            "qwen4exp" => return self.qwen4(t, layer, types),
            _ => &["attn_norm", "ffn_norm"],
        };
        t.norms(norms, self.width);
        match self.architecture {
            "nemotron_h" => return self.nemotron(t, kind(NEMOTRON_LAYERS, layer), types),
            "qwen35" if layer % 4 != 3 && layer < self.layers => self.delta_net(t, &QWEN35_SCAN, types.base),
            "lfm2" if kind(LFM2_LAYERS, layer) == b'c' => self.short_conv(t, types.base),
            "deepseek2" => self.latent_attention(t, types.base),
            _ => self.attention(t, types),
        }
        match self.architecture {
            "qwen3moe" => self.experts(t, &QWEN3_EXPERTS, types),
            "deepseek2" if layer == 0 => self.gated(t, "", GLM_DENSE, &[], types),
            "deepseek2" => {
                self.experts(t, &GLM_EXPERTS, types);
                t.constant("exp_probs_b.bias", 0.0, &[GLM_EXPERTS.all]);
                self.gated(t, "_shexp", self.hidden, &[], types);
            }
            _ => self.gated(t, "", self.hidden, &[], types),
        }
    }

    fn qwen4(&self, t: &mut Tensors, layer: usize, types: Types) {
        for name in ["hc_attn", "hc_ffn"] {
            self.connection(t, name, true, types.base);
        }
        if layer % 4 == 3 {
            self.attention(t, types);
            self.indexer(t, types.base);
        } else {
            self.delta_net(t, &QWEN4_SCAN, types.base);
        }
        self.experts(t, &QWEN4_EXPERTS, types);
        self.gated(t, "_shexp", self.hidden, &[], types);
        t.matrix("ffn_gate_inp_shexp", DType::F32, &[self.width]);
    }

    fn attention(&self, t: &mut Tensors, Types { base, sensitive }: Types) {
        let q = self.heads * self.head_dim;
        let kv = self.kv_heads * self.head_dim;
        t.matrix(
            "attn_q",
            base,
            &[self.width, if ["qwen35", "qwen4exp"].contains(&self.architecture) { 2 * q } else { q }],
        );
        t.matrix("attn_k", base, &[self.width, kv]);
        t.matrix("attn_v", sensitive, &[self.width, kv]);
        t.matrix("attn_output", base, &[q, self.width]);
        if !["llama", "nemotron_h"].contains(&self.architecture) {
            t.norms(&["attn_q_norm", "attn_k_norm"], self.head_dim);
        }
    }

    fn latent_attention(&self, t: &mut Tensors, base: DType) {
        let latent = self.head_dim - GLM_ROTATED;
        t.matrix("attn_q_a", base, &[self.width, GLM_QUERY_RANK]);
        t.norms(&["attn_q_a_norm"], GLM_QUERY_RANK);
        t.matrix("attn_q_b", base, &[GLM_QUERY_RANK, self.heads * GLM_HEAD]);
        t.matrix("attn_kv_a_mqa", base, &[self.width, self.head_dim]);
        t.norms(&["attn_kv_a_norm"], latent);
        t.matrix("attn_k_b", base, &[GLM_HEAD - GLM_ROTATED, latent, self.heads]);
        t.matrix("attn_v_b", base, &[latent, GLM_HEAD, self.heads]);
        t.matrix("attn_output", base, &[self.heads * GLM_HEAD, self.width]);
    }

    fn short_conv(&self, t: &mut Tensors, base: DType) {
        t.matrix("shortconv.in_proj", base, &[self.width, 3 * self.width]);
        t.constant("shortconv.conv.weight", 0.25, &[LFM2_TAPS, self.width]);
        t.matrix("shortconv.out_proj", base, &[self.width, self.width]);
    }

    /// What every scan has, after its inputs.
    fn scan(&self, t: &mut Tensors, sizes: &ScanSizes, base: DType) {
        t.matrix("ssm_out", base, &[sizes.inner(), self.width]);
        t.constant("ssm_conv1d.weight", 0.25, &[SCAN_TAPS, sizes.channels()]);
        t.constant("ssm_dt.bias", 0.0, &[sizes.heads]);
    }

    fn delta_net(&self, t: &mut Tensors, sizes: &ScanSizes, base: DType) {
        let ScanSizes { heads, head_dim, .. } = sizes;
        t.matrix("attn_qkv", base, &[self.width, sizes.channels()]);
        t.matrix("attn_gate", base, &[self.width, sizes.inner()]);
        t.matrix("ssm_alpha", base, &[self.width, *heads]);
        t.matrix("ssm_beta", base, &[self.width, *heads]);
        self.scan(t, sizes, base);
        t.constant("ssm_a", -0.1, &[*heads]);
        t.norms(&["ssm_norm"], *head_dim);
    }

    fn nemotron(&self, t: &mut Tensors, kind: u8, types: Types) {
        let sizes @ ScanSizes { heads, groups, .. } = &NEMOTRON_SCAN;
        match kind {
            b'*' => self.attention(t, types),
            b'-' => {
                t.matrix("ffn_up", types.base, &[self.width, self.hidden]);
                t.matrix("ffn_down", types.sensitive, &[self.hidden, self.width]);
            }
            _ => {
                t.matrix("ssm_in", types.base, &[self.width, sizes.inner() + sizes.channels() + heads]);
                self.scan(t, sizes, types.base);
                t.constant("ssm_conv1d.bias", 0.0, &[sizes.channels()]);
                t.constant("ssm_a", -0.1, &[1, *heads]);
                t.constant("ssm_d", 1.0, &[1, *heads]);
                t.constant("ssm_norm.weight", 1.0, &[sizes.inner() / groups, *groups]);
            }
        }
    }

    fn gated(&self, t: &mut Tensors, suffix: &str, hidden: usize, stack: &[usize], Types { base, sensitive }: Types) {
        let up = [self.width, hidden];
        for (name, dtype, dims) in [("gate", base, up), ("up", base, up), ("down", sensitive, [hidden, self.width])] {
            t.matrix(&format!("ffn_{name}{suffix}"), dtype, &[&dims, stack].concat());
        }
    }

    fn experts(&self, t: &mut Tensors, counts: &ExpertCounts, types: Types) {
        t.matrix("ffn_gate_inp", DType::F32, &[self.width, counts.all]);
        self.gated(t, "_exps", self.hidden, &[counts.all], types);
    }

    /// They replace those that every family has.
    pub(super) fn own_sizes(&self) -> Vec<(&'static str, usize)> {
        match self.architecture {
            "gemma3" => vec![("attention.sliding_window", 1024)],
            "qwen3moe" => QWEN3_EXPERTS.keys(self.hidden),
            "qwen35" => {
                [vec![("rope.dimension_count", 64), ("full_attention_interval", 4)], QWEN35_SCAN.keys()].concat()
            }
            "qwen4exp" => {
                [vec![("rope.dimension_count", 64)], QWEN4_SCAN.keys(), QWEN4_EXPERTS.keys(self.hidden)].concat()
            }
            "lfm2" => vec![("shortconv.l_cache", LFM2_TAPS)],
            "nemotron_h" => NEMOTRON_SCAN.keys(),
            "deepseek2" => {
                let latent = self.head_dim - GLM_ROTATED;
                let own = vec![
                    ("feed_forward_length", GLM_DENSE),
                    ("leading_dense_block_count", 1),
                    ("expert_shared_count", 1),
                    ("expert_gating_func", 2),
                    ("rope.dimension_count", GLM_ROTATED),
                    ("attention.q_lora_rank", GLM_QUERY_RANK),
                    ("attention.kv_lora_rank", latent),
                    ("attention.value_length", latent),
                    ("attention.key_length_mla", GLM_HEAD),
                    ("attention.value_length_mla", GLM_HEAD),
                ];
                [own, GLM_EXPERTS.keys(self.hidden)].concat()
            }
            _ => Vec::new(),
        }
    }

    /// The same for values of other types.
    pub(super) fn own_settings(&self) -> Vec<(&'static str, Value)> {
        // A size for the layers of one kind, and zero for the others.
        let only_in = |layers: &[u8], wanted: u8, size: usize| {
            let own = |layer| if kind(layers, layer) == wanted { size as u32 } else { 0 };
            Value::from((0..self.layers).map(own).collect::<Vec<_>>())
        };
        let sections = vec![("rope.dimension_sections", vec![11, 11, 10, 0_i32].into())];
        match self.architecture {
            "qwen35" => sections,
            "qwen4exp" => [sections, self.qwen4_settings()].concat(),
            "lfm2" => vec![("attention.head_count_kv", only_in(LFM2_LAYERS, b'*', self.kv_heads))],
            "nemotron_h" => vec![
                ("attention.head_count_kv", only_in(NEMOTRON_LAYERS, b'*', self.kv_heads)),
                ("feed_forward_length", only_in(NEMOTRON_LAYERS, b'-', self.hidden)),
                ("attention.layer_norm_epsilon", 1e-5_f32.into()),
            ],
            "deepseek2" => vec![("expert_weights_norm", true.into()), ("expert_weights_scale", 1.8_f32.into())],
            _ => Vec::new(),
        }
    }
}
