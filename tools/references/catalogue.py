"""The language models to make: each family tiny, and each kind of block at a published model's heads and experts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .files import State
from .shapes import WINDOW, Json, delta_net, experts, gemma4, kinds, latent, rope, routed, shape, yarn


@dataclass
class Family:
    cls: str
    config: Json
    fault: tuple[str, float]  # a pattern over the GGUF's keys and tensor names, and what to multiply the matches by
    published: Json = field(default_factory=dict)  # how the real config.json differs from transformers'; None removes
    vision: Json | None = None  # an unused tower, for classes that cannot be built without one
    repack: Callable[[State], State] = dict
    q_gain: float = 2.0  # sets the spread of the attention scores


def repack_qwen3vl(state: State) -> State:
    return {name: t.mT if ".experts." in name else t for name, t in state.items()}


def repack_kimi(state: State) -> State:
    """Its dense layer is published under another name than its experts."""
    return {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", name): t for name, t in state.items()}


def repack_deepseek4(state: State) -> State:
    """The published names are those of DeepSeek's own code."""

    def published(name: str) -> str:
        name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
        return name.replace("embed_tokens", "embed").replace("attn.norm", "attn.kv_norm")

    return {published(name): t for name, t in state.items()}


def phi3(original: int, fault: str) -> Family:
    """The context served, not the prompt's length, picks the long or the short factors.

    Keep "phi3" out of the name: llama.cpp then demands Phi-3's own special tokens.
    """
    factors = {"long_factor": [1.2**i for i in range(24)], "short_factor": [1.0 + 0.05 * i for i in range(24)]}
    ropes = rope(
        1e4, rope_type="longrope", partial_rotary_factor=0.75, original_max_position_embeddings=original, **factors
    )
    config = shape(
        2,
        hidden=256,
        tied=True,
        rope_parameters=ropes,
        original_max_position_embeddings=original,
        max_position_embeddings=32 * original,
    )
    return Family("Phi3ForCausalLM", config, (fault, 1.1), q_gain=1.2)


def nemotron(pattern: str, fault: tuple[str, float], **more: Any) -> Family:
    letters = pattern.translate(str.maketrans("M*-E", "lfme"))
    config = (
        shape(
            len(pattern),
            head_dim=64,
            layers_block_type=kinds(letters),
            mamba_num_heads=6,
            mamba_head_dim=64,
            n_groups=2,
            ssm_state_size=128,
            chunk_size=32,
            use_mamba_kernels=False,
        )
        | more
    )
    published = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "layers_block_type": None}
    if "E" not in pattern:
        published |= dict.fromkeys(["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"])
    return Family("NemotronHForCausalLM", config, fault, published)


GRANITE: Json = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
    "logits_scaling": 8.0,
    "rope_parameters": rope(1e7),
    "rms_norm_eps": 1e-5,
}
SIGMOID = {"scoring_func": "sigmoid"}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN3_TOWER = {**QWEN_TOWER, "depth": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
INTERLEAVED = rope(5e6, mrope_section=[12, 10, 10], mrope_interleaved=True)
OLMO_YARN = yarn(5e5, 8.0, 256, attention_factor=1.2079441541679836)
NO_BIAS = (r"exp_probs_b", 0.0)
WIDER_WINDOW = (r"attention\.sliding_window$", (WINDOW + 4) / WINDOW)


def deepseek_v3(layers: int, heads: int, dense: int, **more: Any) -> Family:
    ropes = yarn(1e4, 40.0, 4096, mscale=1.0, mscale_all_dim=1.0)
    config = shape(
        layers, heads, heads, first_k_dense_replace=dense, max_position_embeddings=163840, rope_parameters=ropes, **more
    )
    return Family(
        "DeepseekV3ForCausalLM", config, (r"expert_group_used_count", 1.5), {**SIGMOID, "head_dim": None}, q_gain=1.2
    )


def glm_flash(layers: int, heads: int, **more: Any) -> Family:
    config = shape(layers, heads, heads, rope_parameters=rope(1e6), **more)
    return Family("Glm4MoeLiteForCausalLM", config, NO_BIAS, {**SIGMOID, "first_k_dense_replace": 1, "head_dim": None})


def minimax(layers: int, heads: int, kv: int, head_dim: int, count: int, used: int) -> Family:
    config = shape(
        layers,
        heads,
        kv,
        ff=32,
        head_dim=head_dim,
        num_local_experts=count,
        num_experts_per_tok=used,
        rope_parameters=rope(5e6, partial_rotary_factor=0.5),
    )
    return Family("MiniMaxM2ForCausalLM", config, NO_BIAS, {**SIGMOID, "rotary_dim": head_dim // 2})


def laguna(layers: str, heads: dict[str, int], **more: Any) -> Family:
    ropes = {
        "full_attention": yarn(5e5, 32.0, 256, partial_rotary_factor=0.5),
        "sliding_attention": rope(1e4, partial_rotary_factor=1.0),
    }
    config = shape(
        len(layers),
        heads["f"],
        layer_types=kinds(layers),
        num_attention_heads_per_layer=[heads[kind] for kind in layers],
        sliding_window=WINDOW,
        rope_parameters=ropes,
        moe_routed_scaling_factor=2.5,
        **more,
    )
    return Family("LagunaForCausalLM", config, (r"attn_gate", 0.5))


def step35(layers: str, heads: dict[str, int], kv: int, head_dim: int, count: int, used: int) -> Family:
    """The first layer is dense, and the last two have limits."""
    scaled = rope(
        5e6,
        partial_rotary_factor=0.5,
        rope_type="llama3",
        factor=2.0,
        low_freq_factor=1.0,
        high_freq_factor=32.0,
        original_max_position_embeddings=1024,
    )
    sparse = ",".join(map(str, range(1, len(layers))))
    unlimited = [0.0] * (len(layers) - 2)
    config = shape(
        len(layers),
        heads["f"],
        kv,
        head_dim=head_dim,
        layer_types=kinds(layers),
        num_sliding_attention_heads=heads["s"],
        sliding_window=WINDOW,
        rope_parameters={"sliding_attention": rope(1e4, partial_rotary_factor=1.0), "full_attention": scaled},
        moe_layers_enum=sparse,
        n_routed_experts=count,
        num_experts_per_tok=used,
        moe_intermediate_size=32,
        share_expert_dim=64,
        moe_router_scaling_factor=3.0,
        swiglu_limits=[*unlimited, 1.0, 1.0],
        swiglu_limits_shared=[*unlimited, 0.0, 1.5],
    )
    published = {
        "num_attention_groups": kv,
        "attention_other_setting": {"num_attention_heads": heads["s"]},
        "moe_num_experts": count,
        "moe_top_k": used,
        "moe_layers_enum": sparse,
        "norm_expert_weight": True,
        "partial_rotary_factors": [0.5 if kind == "f" else 1.0 for kind in layers],
        "rope_theta": [5e6 if kind == "f" else 1e4 for kind in layers],
        "num_local_experts": None,
    }
    return Family(
        "Step3p7ForConditionalGeneration", config, (r"swiglu_clamp_exp", 0.0), published, {**TOWER, "image_size": 56}
    )


def falcon_h1(layers: int, heads: int, mamba_heads: int, groups: int, state: int, normalised: bool) -> Family:
    config = shape(
        layers,
        heads,
        head_dim=64,
        rope_parameters=rope(1e11),
        mamba_d_ssm=64 * mamba_heads,
        mamba_n_heads=mamba_heads,
        mamba_d_head=64,
        mamba_n_groups=groups,
        mamba_d_state=state,
        mamba_chunk_size=32,
        mamba_rms_norm=normalised,
        mamba_norm_before_gate=False,
        embedding_multiplier=5.65,
        lm_head_multiplier=0.04,
        key_multiplier=0.8,
        attention_out_multiplier=0.9,
        mlp_multipliers=[0.9, 0.7],
        ssm_in_multiplier=1.25,
        ssm_out_multiplier=0.8,
        ssm_multipliers=[0.7, 0.9, 0.6, 1.0, 0.7],
    )
    return Family("FalconH1ForCausalLM", config, (r"ssm_out", 0.8))


def channel_decay(layers: str, heads: int, head_dim: int) -> Json:
    """Kimi's DeltaNet, whose configuration counts layers from one."""
    return {
        "head_dim": head_dim,
        "num_heads": heads,
        "short_conv_kernel_size": 4,
        "kda_layers": [number for number, kind in enumerate(layers, 1) if kind == "l"],
        "full_attn_layers": [number for number, kind in enumerate(layers, 1) if kind == "f"],
    }


def kimi_linear(layers: str, heads: int, head_dim: int, count: int, used: int, **more: Any) -> Family:
    linear: Json = {"linear_attn_config": channel_decay(layers, heads, head_dim)}
    config = shape(len(layers), heads, heads, num_experts=count, num_experts_per_token=used, **linear, **more)
    published = {"num_shared_experts": 1, "first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid", **linear}
    return Family("KimiLinearForCausalLM", config, (r"ssm_f_b", 0.5), published, repack=repack_kimi)


def qwen4exp(layers: str, heads: int, head_dim: int, budget: int, **more: Any) -> Family:
    """The second layer has the n-gram embeddings."""
    pairs = head_dim // 8
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    config = shape(
        len(layers),
        heads,
        layer_types=kinds(layers),
        head_dim=head_dim,
        rope_parameters=rope(1e7, partial_rotary_factor=0.25, mrope_section=sections, mrope_interleaved=True),
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        output_gate_type="sigmoid",
        hc_lowrank=32,
        ple_layer_ids=[2],
        ngram_vocab_size_base=500,
        split_ngram_parts=2,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=head_dim // 2,
        indexer_budget=budget,
        indexer_compress_ratio=4,
        **more,
    )
    return Family("Qwen4ExpForCausalLM", config, (r"indexer\.top_k", 2.0), {"layer_types": kinds(layers)})


def glm5(layers: str, heads: int, head_dim: int, budget: int, **more: Any) -> Family:
    """The last layer reads what the indexer of the one before it has picked."""
    config = shape(
        len(layers),
        heads,
        heads,
        layer_types=kinds(layers),
        indexer_types=["full"] * (len(layers) - 1) + ["shared"],
        mlp_layer_types=["dense"] + ["sparse"] * (len(layers) - 1),
        linear_attn_config={**channel_decay(layers, heads, head_dim), "gate_lower_bound": -5.0},
        index_topk=budget,
        index_kpool=4,
        index_n_heads=16,
        index_head_dim=head_dim,
        swiglu_limit=2.0,
        **more,
    )
    published = {**SIGMOID, "mla_use_nope": True, "first_k_dense_replace": 1}
    tower = {**QWEN_TOWER, "projection_intermediate_size": 32}
    return Family("Glm5NextForConditionalGeneration", config, (r"indexer\.top_k", 2.0), published, tower)


def deepseek4(ratios: list[int], heads: int, head_dim: int, rotated: int, chosen: int, **more: Any) -> Family:
    """The first layer's experts are chosen by the token alone."""
    published: Json = {
        "compress_ratios": ratios,
        "num_hash_layers": 1,
        "qk_rope_head_dim": rotated,
        "rope_parameters": yarn(1e4, 16.0, 512),
    }
    config = shape(
        len(ratios),
        heads,
        kv=1,
        ff=64,
        head_dim=head_dim,
        q_lora_rank=64,
        o_lora_rank=64,
        sliding_window=WINDOW,
        index_n_heads=16,
        index_topk=chosen,
        swiglu_limit=2.0,
        **published,
        **more,
    )
    fault = (r"compress_rope_freq_base", 0.25)
    return Family("DeepseekV4ForCausalLM", config, fault, published, repack=repack_deepseek4)


# One family to an entry reads better than one argument to a line.
# fmt: off
FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", shape(2, 2, 1, True, rope_parameters=rope(1e6)), (r"attn_v\.bias", 0.0)),
    "qwen3moe": Family("Qwen3MoeForCausalLM", shape(2, head_dim=64, rope_parameters=rope(1e6), num_experts=8,
        num_experts_per_tok=2, moe_intermediate_size=64, norm_topk_prob=True), (r"expert_used_count", 1.5)),
    "qwen35moe": Family("Qwen3_5MoeForCausalLM", shape(4, **delta_net(2, 4), **experts(8, 2, 64, 96)),
        (r"ffn_down_shexp", 0.0)),
    "gemma4-moe": Family("Gemma4ForCausalLM", shape(3, tied=True, ff=128, **gemma4("ssf", WINDOW),
        hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1, enable_moe_block=True,
        num_experts=8, top_k_experts=2, moe_intermediate_size=64), WIDER_WINDOW, q_gain=0.22),
    "granitehybrid": Family("GraniteMoeHybridForCausalLM", shape(3, 2, 1, True, ff=64, layer_types=kinds("lfl"),
        num_local_experts=8, num_experts_per_tok=2, shared_intermediate_size=96, mamba_n_heads=4, mamba_d_head=64,
        mamba_d_state=128, mamba_chunk_size=32, position_embedding_type="nope", **GRANITE), (r"residual_scale", 1.2),
        {"layer_types": ["mamba", "attention", "mamba"]}, q_gain=16.0),
    "granite": Family("GraniteForCausalLM", shape(2, hidden=256, tied=True, **GRANITE), (r"attention\.scale", 1.2),
        q_gain=16.0),
    "granitemoe": Family("GraniteMoeForCausalLM", shape(3, 2, 1, True, ff=64, num_local_experts=8,
        num_experts_per_tok=3, **GRANITE), (r"residual_scale", 1.2), q_gain=16.0),
    "mistral3": Family("Ministral3ForCausalLM", shape(3, head_dim=64, max_position_embeddings=48 * WINDOW,
        rope_parameters=yarn(1e6, 48.0, WINDOW, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
        (r"temperature_scale", 0.0)),
    "muse-glimmer": Family("MuseGlimmerForConditionalGeneration", shape(4, kv=1, head_dim=64, sliding_window=WINDOW,
        rope_parameters=rope(5e5)), WIDER_WINDOW, vision=TOWER),
    "nemotron_h": nemotron("M-M*-M", (r"ssm_d$", 0.8)),
    "nemotron_h_moe": nemotron("MEM*EM", NO_BIAS, **routed(2.5, moe_shared_expert_intermediate_size=96)),
    "nemotron_h_moe-latent": nemotron("ME*E", (r"ffn_latent_up", 0.8),
        **routed(5.0, moe_shared_expert_intermediate_size=96, moe_latent_size=32)),
    "lfm2": Family("Lfm2ForCausalLM", shape(4, tied=True, ff=384, layer_types=kinds("ccfc"),
        rope_parameters=rope(1e6)), (r"shortconv\.conv", 0.8), {"block_ff_dim": 384}),
    "lfm2moe": Family("Lfm2MoeForCausalLM", shape(4, 2, 1, True, layer_types=kinds("ccfc"), rope_parameters=rope(1e6),
        num_dense_layers=2, num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64), NO_BIAS),
    "lfm3": Family("Lfm3ForCausalLM", shape(5, tied=True, head_dim=64, layer_types=kinds("ccfcs"),
        sliding_window=WINDOW), WIDER_WINDOW),
    "deepseek2-glm4.7-flash": glm_flash(3, 5, **latent(96, 96, 32, 128), **routed(1.8)),
    "deepseek2-v3": deepseek_v3(3, 4, 1, **latent(96, 64, 32, 64), **routed(2.5, 16, 4, n_group=4, topk_group=2)),
    "glm4moe": Family("Glm4MoeForCausalLM", shape(3, 6, head_dim=64, attention_bias=True, use_qk_norm=True,
        rope_parameters=rope(1e6), **routed(2.5)), NO_BIAS),
    "glm4": Family("Glm4ForCausalLM", shape(3, head_dim=64, rope_parameters=rope(1e4)), (r"post_ffw_norm", 0.8)),
    "minimax-m2": minimax(3, 6, 2, 64, 8, 3),
    "phi4-mini-long": phi3(128, r"rope_factors_long"),
    "phi4-mini-short": phi3(4096, r"rope_factors_short"),
    "gemma2": Family("Gemma2ForCausalLM", shape(4, tied=True, head_dim=64, query_pre_attn_scalar=64,
        sliding_window=WINDOW, attn_logit_softcapping=6.0), (r"attn_logit_softcapping", 2.0)),
    "smollm3": Family("SmolLM3ForCausalLM", shape(5, tied=True, rope_parameters=rope(5e6)), (r"rope\.freq_base", 0.5)),
    "olmo2-olmo3": Family("Olmo3ForCausalLM", shape(4, 2, 2, sliding_window=WINDOW, max_position_embeddings=2048,
        rope_parameters={"sliding_attention": rope(5e5), "full_attention": OLMO_YARN}), WIDER_WINDOW,
        {"rope_parameters": OLMO_YARN}),
    "qwen2moe": Family("Qwen2MoeForCausalLM", shape(3, 2, 2, rope_parameters=rope(1e6), **experts(8, 3, 64, 192)),
        (r"ffn_gate_inp_shexp", 0.5)),
    "qwen3vl": Family("Qwen3VLForConditionalGeneration", shape(3, head_dim=64, rope_parameters=INTERLEAVED),
        (r"rope\.freq_base", 0.5), vision=QWEN3_TOWER),
    "qwen3vlmoe": Family("Qwen3VLMoeForConditionalGeneration", shape(3, head_dim=64, rope_parameters=INTERLEAVED,
        num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64), (r"expert_used_count", 2 / 3),
        vision=QWEN3_TOWER, repack=repack_qwen3vl),
    "qwen2vl": Family("Qwen2_5_VLForConditionalGeneration", shape(3, 2, 1,
        rope_parameters=rope(1e6, mrope_section=[8, 12, 12])), (r"attn_k\.bias", 0.0),
        vision={**QWEN_TOWER, "fullatt_block_indexes": [0]}),
    "seed_oss": Family("SeedOssForCausalLM", shape(3, 5, 1, head_dim=64, rope_parameters=rope(1e7)),
        (r"attn_q\.bias", 0.0)),
    "cohere2": Family("Cohere2ForCausalLM", shape(4, tied=True, sliding_window=WINDOW, logit_scale=0.25,
        rope_parameters=rope(5e4)), WIDER_WINDOW, {"rotary_pct": 1.0}),
    "falcon-h1": falcon_h1(3, 4, 6, 2, 256, normalised=True),
    "laguna": laguna("fsssf", {"f": 4, "s": 6}, head_dim=64, **experts(8, 3, 64, 64)),
    "step35": step35("fssf", {"f": 4, "s": 6}, 2, 64, 8, 3),
    "kimi-linear": kimi_linear("llfl", 4, 64, 8, 3, moe_intermediate_size=64, **latent(None, 64, 32, 64)),
    "qwen4exp": qwen4exp("lllf", 4, 128, WINDOW, heads_per_ngram=2, **experts(8, 3, 64, 64)),
    "glm5-next": glm5("llff", 4, 64, WINDOW, **latent(96, 64, 0, 64), **routed(2.5)),
    "deepseek4": deepseek4([0, 4, 128, 4], 4, 128, 32, 12, o_groups=2, index_head_dim=64, **routed(1.5)),
}

# The heads and experts are those of the model that is named. Layers are few, and widths small.
REAL_SIZES = {
    "deepseek-v3": deepseek_v3(1, 128, 0, **latent(64, 128, 64, 128, 512),
        **routed(2.5, 256, 8, 32, n_group=8, topk_group=4)),
    "glm-4.7-flash": glm_flash(2, 20, **latent(96, 192, 64, 256, 512), **routed(1.8, 64, 4, 32)),
    "deepseek-v2-lite": Family("DeepseekV2ForCausalLM", shape(2, 16, 16, first_k_dense_replace=1,
        max_position_embeddings=163840, rope_parameters=yarn(1e4, 40.0, 4096, mscale=0.707, mscale_all_dim=0.707),
        **latent(None, 128, 64, 128, 512), **routed(1.0, 64, 6, 32, norm_topk_prob=False, n_shared_experts=2)),
        (r"yarn_log_multiplier", 0.5), {"scoring_func": "softmax", "head_dim": None}, q_gain=1.2),
    "nemotron-3-super": nemotron("M*E", NO_BIAS, num_attention_heads=32, head_dim=128, mamba_num_heads=128, n_groups=8,
        **routed(5.0, 512, 22, 32, moe_shared_expert_intermediate_size=96, moe_latent_size=32)),
    "nemotron-nano-9b": nemotron("M*-", (r"ssm_d$", 0.5), num_attention_heads=40, num_key_value_heads=8, head_dim=128,
        mamba_num_heads=128, mamba_head_dim=80, n_groups=8),
    "lfm2-350m": Family("Lfm2ForCausalLM", shape(2, 16, 8, True, 1024, 64, layer_types=kinds("cf"),
        rope_parameters=rope(1e6)), (r"shortconv\.conv", 0.8), {"block_ff_dim": 64}),
    "glm-4.5": Family("Glm4MoeForCausalLM", shape(2, 96, 8, head_dim=128, attention_bias=True, use_qk_norm=True,
        rope_parameters=rope(1e6), **routed(2.5, 160, 8, 32)), NO_BIAS),
    "minimax-m2": minimax(1, 48, 8, 128, 256, 8),
    "laguna-xs": laguna("fs", {"f": 48, "s": 64}, kv=8, head_dim=128, **experts(256, 8, 32, 64)),
    "step-3.5-flash": step35("fs", {"f": 64, "s": 96}, 8, 128, 288, 8),
    "falcon-h1-0.5b": falcon_h1(1, 8, 24, 1, 128, normalised=False),
}
# fmt: on
