"""What the makers of draft heads share: texts, training, and counting the steps that a reply takes with drafts."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

import gguf

from .files import write_json
from .shapes import Json
from .vocabulary import BOS, licence

PASSAGES = ("Apache-2.0", "BSD", "MPL-2.0")
PASSAGE_TOKENS = 700
# Trained much longer, a head is never refused and hides small faults.
STEPS = 130
WINDOW = 192
DRAFT = 3
REPLY = 48

# From a prompt with its whole reply, what gives the guesses after its first so many tokens.
Drafter = Callable[[Tensor], Callable[[int], list[int]]]
Faults = dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]]


def passages(sp: SentencePieceProcessor) -> list[list[int]]:
    return [sp.encode(" ".join(licence(name).split()))[:PASSAGE_TOKENS] for name in PASSAGES]


def windows(texts: list[list[int]], count: int, length: int, rng: np.random.Generator) -> Tensor:
    def window() -> list[int]:
        text = texts[rng.integers(len(texts))]
        start = rng.integers(len(text))
        return [BOS, *(text * 2)[start : start + length]]

    return torch.tensor([window() for _ in range(count)])


def train(parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int = STEPS) -> None:
    everything = list(parameters)
    optimiser = torch.optim.AdamW(everything, 4e-3, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1.0, 3 * (1 - step / steps))
    )
    for _ in range(steps):
        with torch.enable_grad():
            loss().backward()
        torch.nn.utils.clip_grad_norm_(everything, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def miss(logits: Tensor, wanted: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), wanted.flatten())


def continued(model: Any, prompts: Tensor, count: int) -> Tensor:
    """The prompts with the model's greedy replies."""
    tokens = prompts
    cache = None
    for _ in range(count):
        result = model(tokens if cache is None else tokens[:, -1:], cache=cache, use_cache=True)
        cache = result.past_key_values
        tokens = torch.cat([tokens, result.logits[:, -1:].argmax(-1)], 1)
    return tokens


def own_texts(model: Any, texts: list[list[int]]) -> Tensor:
    """What a head learns from: the model's own replies."""
    return continued(model, windows(texts, 48, 40, np.random.default_rng(2)), 56)


def conversations(model: Any, texts: list[list[int]]) -> list[Tensor]:
    """The prompts that are recorded, each with its reply."""
    found: list[Tensor] = []
    for start, length in [(10, 24), (130, 70), (250, 40), (330, 100)]:
        prompts = torch.tensor([[BOS, *text[start : start + length]] for text in texts])
        found.extend(continued(model, prompts, REPLY))
    return found


def count_steps(tokens: Tensor, drafter: Drafter) -> int:
    """The steps after the prompt's, if each checks a full draft."""
    guess = drafter(tokens[None])
    known = len(tokens) - REPLY + 1
    steps = 0
    while known < len(tokens):
        for token in guess(known)[: len(tokens) - known - 1]:
            if token != tokens[known]:
                break
            known += 1
        known += 1
        steps += 1
    return steps


def record(head: Path, model: str, kind: str, talks: list[Tensor], drafter: Drafter, faults: Faults) -> None:
    """Writes the record of a head, and copies of it that draft as a mistaken implementation would."""
    for name, (tensor, change) in faults.items():
        reader = gguf.GGUFReader(shutil.copyfile(head, head.with_stem(f"{head.stem}-{name}")), "r+")
        data = next(t.data for t in reader.tensors if t.name == tensor)
        data[...] = change(data)
        reader.data.flush()
    values: Json = {
        "model": model,
        "kind": kind,
        "draft": DRAFT,
        "prompts": [talk[:-REPLY].tolist() for talk in talks],
        "replies": [talk[-REPLY:].tolist() for talk in talks],
        "steps": [count_steps(talk, drafter) for talk in talks],
        "faults": list(faults),
    }
    write_json(head.with_suffix(".json"), values)


def halves_swapped(matrix: np.ndarray) -> np.ndarray:
    return np.roll(matrix, matrix.shape[1] // 2, 1)
