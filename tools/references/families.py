"""NAME.gguf, transformers' log-probabilities in NAME.json, and faulty/NAME.gguf, in which one trait is spoiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .catalogue import Family
from .files import convert, rounded, spoil, write_json
from .shapes import Json
from .vocabulary import VOCAB, text_ids, tokenizer
from .weights import enliven, instantiate

# On both sides of a window's edge, and of the edges of pages and chunks.
POSITIONS = [0, 1, 31, 32, 39, 40, 41, 47, 63, 64, 65, 80, 127, 128, 160, 199]
# llama-server stays within 0.03.
TOLERANCE = 0.1
# Between the last chosen and the first refused score, as a share of the former.
LEAST_GAP = 0.003


class NearTies(TorchFunctionMode):  # type: ignore[misc]
    """Notes the positions at which any top-k choice (of experts, groups or keys) was a close one."""

    def __init__(self, n_tokens: int) -> None:
        super().__init__()
        self.close = torch.zeros(n_tokens, dtype=torch.bool)
        self.chooses = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Json | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            scores = args[0]
            k = result[0].shape[-1]
            if scores.shape[:-1].numel() == len(self.close) and 0 < k < scores.shape[-1]:
                top = scores.reshape(len(self.close), -1).topk(k + 1).values
                self.close |= (top[:, -2] - top[:, -1] <= LEAST_GAP * top[:, -2].abs()) & (top[:, -1] > -1e9)
                self.chooses = True
        return result


def choose_prompt(model: Any, text: list[int], length: int) -> tuple[list[int], bool]:
    """Random tokens, each redrawn until it meets no near-tie; and whether the model makes such choices at all."""
    tokens = torch.randint(text[0], VOCAB, (1, length))
    done = 0
    while done < length:
        end = min(done + 32, length)
        with NearTies(end) as ties:
            model(input_ids=tokens[:, :end], use_cache=False)
        if not ties.chooses:
            break
        close = ties.close[done:].nonzero().flatten() + done
        tokens[0, close] = torch.randint(text[0], VOCAB, close.shape)
        done = int(close[0]) if len(close) else end
    return tokens[0].tolist(), ties.chooses


def make(name: str, family: Family, length: int, out: Path) -> None:
    sp = tokenizer()
    text = text_ids(sp)
    model = instantiate(family.cls, family.config, family.vision)
    torch.manual_seed(zlib.crc32(name.encode(), 7))
    enliven(model, family.config, family.q_gain, text)
    tokens, chooses = choose_prompt(model, text, length)
    positions = [position for position in POSITIONS if position < length]
    logprobs = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, positions].log_softmax(-1)
    assert logprobs.isfinite().all()
    convert(model, out / f"{name}.gguf", sp, family.published, family.repack)
    (out / "faulty").mkdir(exist_ok=True)
    spoil(out / f"{name}.gguf", out / "faulty" / f"{name}.gguf", *family.fault)
    top = logprobs.topk(10)
    write_json(
        out / f"{name}.json",
        {
            "tokens": tokens,
            "positions": positions,
            "top_ids": top.indices.tolist(),
            "top_logprobs": rounded(top.values),
            "tolerance": TOLERANCE,
            "may_miss": 1 if chooses else 0,
            "fault": "{} x {:.3g}".format(*family.fault),
        },
    )
