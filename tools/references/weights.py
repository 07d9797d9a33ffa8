"""Models with random weights that F16 holds exactly, and in which every branch counts."""

import copy
import math
import re
from typing import Any

import torch
import transformers
from torch import Tensor

from .shapes import Json
from .vocabulary import BOS, EOS, VOCAB

LOGIT_STD = 3.0
TOWER = re.compile("visual|vision")
TOKEN_IDS = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}


def instantiate(name: str, text: Json, tower: Json | None = None, **outer: Any) -> Any:
    """The transformers class of this name. One that sees takes a tower, and may take `outer` settings."""
    model_class = getattr(transformers, name)
    values = {**TOKEN_IDS, **text}
    if tower is not None:
        values = {
            "text_config": values,
            "vision_config": tower,
            "tie_word_embeddings": text["tie_word_embeddings"],
            **outer,
        }
    config = model_class.config_class(**copy.deepcopy(values))
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return model_class(config).float().eval()


def log_spaced(shape: torch.Size, low: float, high: float) -> Tensor:
    n = math.prod(shape)
    return torch.linspace(math.log(low), math.log(high), n)[torch.randperm(n)].exp().reshape(shape)


def random_tensor(name: str, p: Tensor, q_gain: float, qk_norm: bool) -> Tensor:
    """New values for parameter `p`, which still holds its default initialisation."""
    name = re.sub(r"q_b_proj|qkv_proj", "q_proj", name).replace("self_attn.q_layernorm", "q_norm")
    normal = torch.randn_like(p)
    near_one = 0.6 + 0.8 * torch.rand_like(p)
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return 0.15 * normal
    if name.endswith("forget_gate.A_log") and p.ndim == 1:  # with less, a bounded gate forgets everything
        return log_spaced(p.shape, 1.0, 4.0).log()
    if name.endswith((".base", ".hc_base")):
        return 0.5 * normal
    if name.endswith("A_log"):
        return log_spaced(p.shape, 0.015, 1.5).log()
    if name.endswith(("dt_bias", "dt_proj.bias")):
        return log_spaced(p.shape, 0.04, 0.2).expm1().log()
    if name.endswith(".D"):
        return near_one * normal.sign()
    if name.endswith("conv1d.bias"):
        return 0.3 * normal - 0.5  # keeps the mean after SiLU near zero, so the state holds tokens, not a constant
    if name.endswith("router.scale"):
        return near_one * math.sqrt(p.numel())
    if name.endswith(("layer_scalar", "per_expert_scale", "_hc.scale", ".hc_scale")):
        return near_one
    if name.endswith("bias"):
        return 0.3 * normal
    if p.ndim == 1:  # a norm; those that start at zero compute x * (1 + w)
        return near_one * (q_gain if "q_norm" in name else 1.0) - (0.0 if p.any() else 1.0)
    if "patch_embedding" in name:
        return normal / math.sqrt(p[0].numel())
    if "position_embedding" in name:
        return 0.5 * normal
    gain = 1.0
    if "q_proj" in name and not qk_norm:
        gain = q_gain
    elif "router" in name or name.endswith("mlp.gate.weight"):
        gain = 1.5
    return gain * normal / math.sqrt(p.shape[-1])


def round_to_f16(model: Any) -> None:
    for p in model.state_dict().values():
        if p.is_floating_point():
            p.copy_(p.half().float())


def enliven(model: Any, config: Json, q_gain: float, text: list[int]) -> None:
    """Draws the weights of the language model, gives its branches one size, and spreads the logits of `text`."""
    named = [
        (n, p) for n, p in model.state_dict(keep_vars=True).items() if p.is_floating_point() and not TOWER.search(n)
    ]
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    tied = head is embedding
    last = next(p for n, p in reversed(named) if p.ndim == 1 and "norm" in n) if tied else head
    offset = 0.0 if last.any() else 1.0  # a norm that starts at zero computes x * (1 + w)
    qk_norm = any(re.search(r"self_attn\.q_(layer)?norm", n) for n, _ in named)
    for name, p in named:
        p.copy_(random_tensor(name, p, q_gain, qk_norm))
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # for each token, some different experts
            order = torch.rand(VOCAB, config["n_routed_experts"]).argsort()
            table.copy_(order[:, : table.shape[1]])
    if "Gemma" not in type(model).__name__:
        embedding.mul_(math.sqrt(embedding.shape[1]) / config.get("embedding_multiplier", 1.0))
    head[: text[0]] *= 0.4  # a server reports nothing when it picks half a character
    if tied:
        last.copy_((last + offset) * torch.randn_like(last).sign() - offset)

    def level(module: Any, _: Any, out: Tensor) -> Tensor:
        scale = 0.7 / config.get("residual_multiplier", 1.0) / out.square().mean().sqrt()
        for p in module.parameters() if isinstance(module, torch.nn.Linear) else [module.down_proj]:
            p.mul_(scale)
        return out * scale

    ends = ("o_proj", "o_b_proj", "output_linear", "out_proj", "down_proj", "w2", ".experts")
    hooks = [
        module.register_forward_hook(level)
        for name, module in model.named_modules()
        if name.endswith(ends) and not TOWER.search(name)
    ]
    spread = model(input_ids=torch.randint(text[0], VOCAB, (1, 96)), use_cache=False).logits[..., text].std()
    for hook in hooks:
        hook.remove()
    last.copy_((last + offset) * LOGIT_STD / spread - offset)
    round_to_f16(model)
