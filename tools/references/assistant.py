"""A briefly trained Gemma 4 and its assistant, both as transformers has them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from . import drafting
from .drafting import DRAFT, Faults, halves_swapped, miss, train
from .files import convert
from .shapes import gemma4, shape
from .vocabulary import GEMMA4_IMAGE, tokenizer
from .weights import TOKEN_IDS, instantiate, round_to_f16

WINDOW = 48
BATCH = 6


def read(model: Any, tokens: Tensor) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
    """The last hidden states, and the keys and values of the last layer of each kind."""
    result = model.model(tokens, use_cache=False, return_shared_kv_states=True)
    return result.last_hidden_state, dict(result.shared_kv_states)


def fit(head: Any, model: Any, own: Tensor) -> None:
    """Row i has token i + 1 and state i, and sees the cells up to i. A second pass takes the first one's states."""
    states, shared = read(model, own)
    embedded = model.model.embed_tokens(own)
    rows = torch.arange(own.shape[1] - 3)
    ages = rows[:, None] - torch.arange(own.shape[1])
    visible = {"full_attention": ages >= 0, "sliding_attention": (ages >= 0) & (ages < WINDOW)}
    masks = {kind: torch.where(seen, 0.0, -math.inf)[None, None] for kind, seen in visible.items()}

    def loss() -> Tensor:
        chosen = torch.randint(len(own), (BATCH,))
        cells = {kind: (k[chosen], v[chosen]) for kind, (k, v) in shared.items()}
        state = states[chosen][:, rows]
        losses = []
        for ahead in (1, 2):
            x = head.pre_projection(torch.cat([embedded[chosen][:, rows + ahead], state], -1))
            x = head.model(
                inputs_embeds=x,
                attention_mask=masks,
                position_ids=rows[None] + 1,
                shared_kv_states=cells,
                use_cache=False,
            ).last_hidden_state
            losses.append(miss(head.lm_head(x), own[chosen][:, rows + ahead + 1]))
            state = head.post_projection(x)
        return torch.stack(losses).sum()

    train(head.parameters(), loss, 100)


def make(out: Path) -> None:
    sp = tokenizer(GEMMA4_IMAGE)
    texts = drafting.passages(sp)
    torch.manual_seed(212)
    rng = np.random.default_rng(1)
    model = instantiate(
        "Gemma4ForCausalLM", shape(4, 2, 1, True, **gemma4("sfsf", WINDOW, hidden_size_per_layer_input=0))
    )

    def loss() -> Tensor:
        rows = drafting.windows(texts, 3, drafting.WINDOW, rng)
        return miss(model(rows[:, :-1], use_cache=False).logits, rows[:, 1:])

    train(model.parameters(), loss)
    round_to_f16(model)
    convert(model, out / "gemma4.gguf", sp)

    alone = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text = {**TOKEN_IDS, **shape(2, 2, 1, True, 64, 128, **gemma4("sf", WINDOW)), **alone, "model_type": "gemma4_text"}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=model.config.hidden_size)
    config._attn_implementation = "eager"
    head = transformers.Gemma4AssistantForCausalLM(config).float().eval()
    fit(head, model, drafting.own_texts(model, texts))
    round_to_f16(head)

    def drafter(whole: Tensor) -> Callable[[int], list[int]]:
        states, shared = read(model, whole)

        def guess(known: int) -> list[int]:
            last = known - 1
            first = {"full_attention": 0, "sliding_attention": max(last - WINDOW, 0)}
            cells = {kind: tuple(half[:, :, first[kind] : last] for half in shared[kind]) for kind in shared}
            token = whole[:, last:known]
            state = states[:, last - 1 : last]
            guesses = []
            for _ in range(DRAFT):
                both = torch.cat([model.model.embed_tokens(token), state], -1)
                result = head(inputs_embeds=both, position_ids=torch.tensor([[last]]), shared_kv_states=cells)
                token = result.logits.argmax(-1)
                state = result.last_hidden_state
                guesses.append(int(token))
            return guesses

        return guess

    path = out / "gemma4-assistant.gguf"
    convert(head, path, sp, with_head=True)
    faults: Faults = {
        "halves-swapped": ("nextn.pre_projection.weight", halves_swapped),
        "attention-reversed": ("blk.1.attn_output.weight", np.negative),
    }
    drafting.record(path, "gemma4", "draft-mtp", drafting.conversations(model, texts), drafter, faults)
