"""Pieces of transformers' configurations."""

from typing import Any

from .vocabulary import VOCAB

Json = dict[str, Any]

# The recorded positions straddle it.
WINDOW = 40


def rope(theta: float, **more: Any) -> Json:
    return {"rope_type": "default", "rope_theta": theta, **more}


def yarn(theta: float, factor: float, original: int, **more: Any) -> Json:
    return rope(
        theta,
        rope_type="yarn",
        factor=factor,
        original_max_position_embeddings=original,
        beta_fast=32.0,
        beta_slow=1.0,
        **more,
    )


def shape(
    layers: int, heads: int = 4, kv: int = 2, tied: bool = False, hidden: int = 128, ff: int = 256, **more: Any
) -> Json:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "intermediate_size": ff,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        **more,
    }


def kinds(letters: str) -> list[str]:
    names = {
        "f": "full_attention",
        "s": "sliding_attention",
        "l": "linear_attention",
        "c": "conv",
        "m": "mlp",
        "e": "moe",
    }
    return [names[letter] for letter in letters]


def experts(n: int, used: int, ff: int, shared: int) -> Json:
    return {
        "num_experts": n,
        "num_experts_per_tok": used,
        "moe_intermediate_size": ff,
        "shared_expert_intermediate_size": shared,
    }


def routed(scale: float, n: int = 8, used: int = 3, ff: int = 64, **more: Any) -> Json:
    """DeepSeek's router: sigmoid scores, a bias for the choice alone, and one shared expert."""
    return {
        "n_routed_experts": n,
        "num_experts_per_tok": used,
        "moe_intermediate_size": ff,
        "n_shared_experts": 1,
        "routed_scaling_factor": scale,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        **more,
    }


def latent(q_rank: int | None, unrotated: int, rotated: int, value: int, rank: int = 64) -> Json:
    return {
        "q_lora_rank": q_rank,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": unrotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
    }


def delta_net(k_heads: int, v_heads: int, head_dim: int = 64, sections: tuple[int, ...] = (3, 3, 2)) -> Json:
    """Qwen3.5's two kinds of layer."""
    return {
        "head_dim": head_dim,
        "linear_num_key_heads": k_heads,
        "linear_num_value_heads": v_heads,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": rope(1e7, partial_rotary_factor=0.25, mrope_section=list(sections), mrope_interleaved=True),
    }


def gemma4(layers: str, window: int, **more: Any) -> Json:
    return {
        "head_dim": 64,
        "global_head_dim": 128,
        "sliding_window": window,
        "layer_types": kinds(layers),
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": VOCAB,
        **more,
    }
