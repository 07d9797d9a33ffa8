"""Briefly trained Qwen3.5 models with MTP heads, one dense and one with experts, and other heads for the dense one."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from . import drafting, plain_heads
from .drafting import DRAFT, Drafter, Faults, halves_swapped, miss
from .files import State, convert
from .shapes import Json, delta_net, experts, kinds, shape
from .vocabulary import QWEN_IMAGE, tokenizer
from .weights import instantiate, random_tensor, round_to_f16

BATCH = 3
DEPTH = 2
FAULTS: Faults = {
    "zeroed-eh-proj": ("blk.4.nextn.eh_proj.weight", np.zeros_like),
    "halves-swapped": ("blk.4.nextn.eh_proj.weight", halves_swapped),
    "no-hidden-state": ("blk.4.nextn.hnorm.weight", np.zeros_like),
    "no-attention": ("blk.4.attn_output.weight", np.zeros_like),
}


class Head(nn.Module):  # type: ignore[misc]
    """Qwen3.5's MTP block, which transformers lacks, under the names that its checkpoints use."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(width) for _ in range(3))
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(model.model.layers[0])(config, config.layer_types.index("full_attention"))])
        # Only a whole model gives its experts and router their first values.
        for name, p in self.named_parameters():
            if ".experts." in name or name.endswith("mlp.gate.weight"):
                p.normal_(0.0, 0.02)

    def forward(self, trunk: Any, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Row p joins token p to `hidden` at p - 1 (zeros for the first) and predicts token p + 1."""
        n = tokens.shape[1]
        before = nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
        x = self.fc(
            torch.cat([self.pre_fc_norm_embedding(trunk.embed_tokens(tokens)), self.pre_fc_norm_hidden(before)], -1)
        )
        angles = trunk.rotary_emb(x, torch.arange(n).view(1, 1, n))
        return self.norm(self.layers[0](x, angles, torch.full((n, n), -math.inf).triu(1)[None, None]))


def train(model: Any, head: Head, passages: list[list[int]]) -> None:
    """The trunk learns the passages; the head learns them from the trunk's states, then from its own."""
    rng = np.random.default_rng(1)

    def loss() -> Tensor:
        rows = drafting.windows(passages, BATCH, drafting.WINDOW, rng)
        tokens = rows[:, :-1]
        states = [model.model(tokens, use_cache=False).last_hidden_state]
        for _ in range(DEPTH):
            states.append(head(model.model, tokens, states[-1].detach()))
        return torch.stack([miss(model.lm_head(state), rows[:, 1:]) for state in states]).sum()

    drafting.train([*model.parameters(), *head.parameters()], loss)


def trained(name: str, config: Json, passages: list[list[int]]) -> tuple[Any, Head]:
    torch.manual_seed(211)
    model = instantiate(name, config)
    head = Head(model)
    for key, p in model.named_parameters():
        if key.endswith(("A_log", "dt_bias")):
            p.copy_(random_tensor(key, p, 1.0, True))
    for norm in (model.model.norm, head.norm, head.pre_fc_norm_embedding, head.pre_fc_norm_hidden):
        # Mixed signs, so that skipping one of these, or taking it for another, ruins the drafts.
        norm.weight.copy_((0.6 + 0.8 * torch.rand_like(norm.weight)) * torch.randn_like(norm.weight).sign() - 1)
    train(model, head, passages)
    round_to_f16(model)
    round_to_f16(head)
    return model, head


def write(model: Any, head: Head, path: Path, sp: SentencePieceProcessor, head_alone: bool) -> None:
    def add_head(state: State) -> State:
        return {**state, **head.state_dict(prefix="mtp.")}

    published = {"mtp_num_hidden_layers": 1, "full_attention_interval": model.config.num_hidden_layers}
    convert(model, path, sp, published, add_head, fused=False, with_head=True, head_alone=head_alone)


def drafter_of(model: Any, head: Head) -> Drafter:
    def drafter(whole: Tensor) -> Callable[[int], list[int]]:
        states = model.model(whole, use_cache=False).last_hidden_state

        def guess(known: int) -> list[int]:
            tokens = whole[:, :known]
            hidden = states[:, : known - 1]
            for _ in range(DRAFT):
                # The head reads no state of its last row.
                last = head(model.model, tokens, nn.functional.pad(hidden, (0, 0, 0, 1)))[:, -1:]
                tokens = torch.cat([tokens, model.lm_head(last).argmax(-1)], 1)
                hidden = torch.cat([hidden, last], 1)
            return list(tokens[0, -DRAFT:].tolist())

        return guess

    return drafter


def make_with_experts(out: Path) -> None:
    """Its head is in a file beside it."""
    sp = tokenizer(QWEN_IMAGE)
    passages = drafting.passages(sp)
    config = shape(2, layer_types=kinds("lf"), **delta_net(1, 2), **experts(4, 2, 64, 64))
    model, head = trained("Qwen3_5MoeForCausalLM", config, passages)
    convert(model, out / "qwen35moe.gguf", sp, {"full_attention_interval": 2})
    path = out / "mtp-qwen35moe.gguf"
    write(model, head, path, sp, True)
    faults: Faults = {"no-hidden-state": ("blk.2.nextn.hnorm.weight", np.zeros_like)}
    talks = drafting.conversations(model, passages)
    drafting.record(path, "qwen35moe", "draft-mtp", talks, drafter_of(model, head), faults)


def make(out: Path) -> None:
    sp = tokenizer(QWEN_IMAGE)
    passages = drafting.passages(sp)
    model, head = trained("Qwen3_5ForCausalLM", shape(4, tied=True, **delta_net(2, 4)), passages)
    path = out / "qwen35-mtp.gguf"
    write(model, head, path, sp, False)
    talks = drafting.conversations(model, passages)
    drafting.record(path, path.stem, "draft-mtp", talks, drafter_of(model, head), FAULTS)
    own = drafting.own_texts(model, passages)
    plain_heads.make_eagle3(out / "eagle3.gguf", path.stem, model, sp, own, talks)
    for name in ("dflash", "dflash2"):
        plain_heads.make_dflash(out / f"{name}.gguf", path.stem, model, sp, own, talks)
