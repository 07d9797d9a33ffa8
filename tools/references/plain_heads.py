"""EAGLE-3, DFlash and DFlash2, which transformers lacks, in plain torch under the names of llama.cpp's files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

import gguf

from .drafting import DRAFT, Faults, halves_swapped, miss, record, train
from .shapes import Json
from .vocabulary import VOCAB, write_vocab

WIDTH = 128
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 32
EPSILON = 1e-6
THETA = 10000.0
BATCH = 6
LAYERS = [0, 2, 3]
MASK = 5


class Tensors(dict[str, Tensor]):
    """Each is made when it is first used."""

    def make(self, name: str, initial: Callable[[], Tensor]) -> Tensor:
        if name not in self:
            self[name] = initial().requires_grad_()
        return self[name]

    def linear(self, name: str, x: Tensor, rows: int) -> Tensor:
        return x @ self.make(f"{name}.weight", lambda: torch.randn(rows, x.shape[-1]) * 0.03).T

    def norm(self, name: str, x: Tensor) -> Tensor:
        """With mixed signs, so that skipping one, or taking it for another, ruins the drafts."""
        size = x.shape[-1]
        weight = self.make(f"{name}.weight", lambda: (0.6 + 0.8 * torch.rand(size)) * torch.randn(size).sign())
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight

    def heads(self, name: str, x: Tensor, count: int) -> Tensor:
        return self.linear(name, x, count * HEAD_DIM).unflatten(-1, (count, HEAD_DIM))

    def feed_forward(self, layer: str, x: Tensor) -> Tensor:
        gate, up = (self.linear(f"{layer}.ffn_{name}", x, 2 * WIDTH) for name in ("gate", "up"))
        return self.linear(f"{layer}.ffn_down", torch.nn.functional.silu(gate) * up, WIDTH)

    def fit(self, loss: Callable[[], Tensor], steps: int) -> None:
        loss()
        train(self.values(), loss, steps)
        for tensor in self.values():
            tensor.copy_(tensor.half())

    def write(self, path: Path, architecture: str, sp: SentencePieceProcessor, keys: Json, more: Json) -> None:
        writer = gguf.GGUFWriter(path, architecture)
        sizes = {
            "context_length": 8192,
            "embedding_length": WIDTH,
            "feed_forward_length": 2 * WIDTH,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "attention.layer_norm_rms_epsilon": EPSILON,
            "rope.freq_base": THETA,
            "target_layers": LAYERS,
        }
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
        for key, value in (sizes | keys).items():
            adders[type(value)](f"{architecture}.{key}", value)
        write_vocab(writer, sp)
        writer.add_mask_token_id(MASK)
        for name, tensor in self.items():
            writer.add_tensor(name, (tensor.half() if tensor.ndim == 2 else tensor).detach().numpy())
        for name, array in more.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def rotate(x: Tensor, positions: Tensor, adjacent: bool) -> Tensor:
    angles = positions[:, None, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
    turned = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.stack(turned, -1).flatten(-2) if adjacent else torch.cat(turned, -1)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(HEAD_DIM)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -math.inf).softmax(-1), v).flatten(-2)


def features(model: Any, tokens: Tensor) -> Tensor:
    """What enters three of the model's layers."""
    states = model.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in LAYERS], -1)


def make_eagle3(
    path: Path, target: str, model: Any, sp: SentencePieceProcessor, own: Tensor, talks: list[Tensor]
) -> None:
    t = Tensors()
    embedding = model.model.embed_tokens.weight.detach()
    # Its own vocabulary is the commoner two thirds of the tokens, in another order.
    tokens_of = own.flatten().bincount(minlength=VOCAB).argsort(descending=True, stable=True)[:512]
    column_of = torch.full((VOCAB,), -100).index_put_((tokens_of,), torch.arange(len(tokens_of)))

    def layer(tokens: Tensor, states: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1])
        both = torch.cat([t.norm("blk.0.attn_norm", embedding[tokens]), t.norm("blk.0.attn_norm_2", states)], -1)
        q = rotate(t.heads("blk.0.attn_q", both, HEADS), positions, True)
        k = rotate(t.heads("blk.0.attn_k", both, KV_HEADS), positions, True)
        mixed = attend(q, k, t.heads("blk.0.attn_v", both, KV_HEADS), positions[:, None] >= positions)
        x = states + t.linear("blk.0.attn_output", mixed, WIDTH)
        return x + t.feed_forward("blk.0", t.norm("blk.0.ffn_norm", x))

    def logits(x: Tensor) -> Tensor:
        return t.linear("output", t.norm("output_norm", x), len(tokens_of))

    tapped = features(model, own)

    def loss() -> Tensor:
        chosen = torch.randint(len(own), (BATCH,))
        tokens = own[chosen]
        first = layer(tokens[:, 1:-1], t.linear("fc", tapped[chosen, :-2], WIDTH))
        second = layer(tokens[:, 2:-1], first[:, :-1])
        return miss(logits(first), column_of[tokens[:, 2:]]) + miss(logits(second), column_of[tokens[:, 3:]])

    def drafter(whole: Tensor) -> Callable[[int], list[int]]:
        fused = t.linear("fc", features(model, whole), WIDTH)

        def guess(known: int) -> list[int]:
            tokens = whole[:, 1:known]
            states = fused[:, : known - 1]
            for _ in range(DRAFT):
                last = layer(tokens, states)[:, -1:]
                tokens = torch.cat([tokens, tokens_of[logits(last).argmax(-1)]], 1)
                states = torch.cat([states, last], 1)
            return list(tokens[0, -DRAFT:].tolist())

        return guess

    t.fit(loss, 150)
    t.write(path, "eagle3", sp, {"block_count": 1, "target_hidden_size": WIDTH}, {"d2t": tokens_of.numpy()})
    faults: Faults = {
        "halves-swapped": ("blk.0.attn_v.weight", halves_swapped),
        "no-features": ("fc.weight", np.zeros_like),
    }
    record(path, target, "draft-eagle3", talks, drafter, faults)


class DFlash:
    """The second version has convolutions and a selector, and here also a window in its first layer."""

    BLOCK = DRAFT + 1
    WINDOW = 40
    TAPS = 2
    GROUP = 16
    RANK = 16
    CANDIDATES = 8

    def __init__(self, model: Any, is_second: bool) -> None:
        self.t = Tensors()
        self.embedding = model.model.embed_tokens.weight.detach()
        self.is_second = is_second

    def block(self, name: str, x: Tensor, inner: Callable[[Tensor], Tensor]) -> Tensor:
        t = self.t
        normalised = t.norm(f"{name}_norm", x)
        if not self.is_second:
            return x + inner(normalised)
        groups = WIDTH // self.GROUP
        varying = t.linear(f"{name}_conv_proj", normalised, 2 * self.TAPS * groups).unflatten(
            -1, (2, self.TAPS, groups)
        )
        fixed = t.make(f"{name}_conv_base", lambda: 0.3 + 0.5 * torch.rand(2, self.TAPS, WIDTH))
        weights = fixed + varying.repeat_interleave(self.GROUP, -1)

        def convolve(y: Tensor, side: int) -> Tensor:
            earlier = torch.nn.functional.pad(y.unflatten(1, (-1, self.BLOCK))[:, :, :-1], (0, 0, 1, 0)).flatten(1, 2)
            return weights[:, :, side, 0] * y + weights[:, :, side, 1] * earlier

        return x + convolve(inner(convolve(normalised, 0)), 1)

    def states(self, tokens: Tensor, tapped: Tensor, anchors: Tensor) -> Tensor:
        """The rows of a block at each anchor, which sees the cells before it and itself."""
        t = self.t
        context = t.norm("enc.output_norm", t.linear("fc", tapped, WIDTH))
        cells = torch.arange(tapped.shape[1])
        starts = anchors.repeat_interleave(self.BLOCK)
        rows = starts + torch.arange(self.BLOCK).repeat(len(anchors))
        positions = torch.cat([cells, rows])
        visible = torch.cat([cells < starts[:, None], starts == starts[:, None]], 1)
        x = self.embedding[torch.where(rows == starts, tokens[:, starts], MASK)]
        for index in range(2):
            layer = f"blk.{index}"
            seen = visible & (rows[:, None] - positions < self.WINDOW) if self.is_second and index == 0 else visible

            def attention(y: Tensor, layer: str = layer, seen: Tensor = seen) -> Tensor:
                both = torch.cat([context, y], 1)
                q = rotate(t.norm(f"{layer}.attn_q_norm", t.heads(f"{layer}.attn_q", y, HEADS)), rows, False)
                k = t.norm(f"{layer}.attn_k_norm", t.heads(f"{layer}.attn_k", both, KV_HEADS))
                mixed = attend(q, rotate(k, positions, False), t.heads(f"{layer}.attn_v", both, KV_HEADS), seen)
                return t.linear(f"{layer}.attn_output", mixed, WIDTH)

            def feed_forward(y: Tensor, layer: str = layer) -> Tensor:
                return t.feed_forward(layer, y)

            x = self.block(f"{layer}.ffn", self.block(f"{layer}.attn", x, attention), feed_forward)
        return t.norm("output_norm", x).unflatten(1, (-1, self.BLOCK))[:, :, 1:]

    def gains(self, states: Tensor, previous: Tensor) -> Tensor:
        """What the selector adds to each token's logit."""
        before, after = (
            self.t.make(f"selector_{name}.weight", lambda: torch.randn(VOCAB, self.RANK) * 0.5)
            for name in ("predecessor", "successor")
        )
        return (before[previous] * self.t.linear("selector_hidden", states, self.RANK)) @ after.T

    def loss(self, tokens: Tensor, tapped: Tensor) -> Tensor:
        anchors = 24 + torch.randperm(tokens.shape[1] - 24 - self.BLOCK)[:16]
        states = self.states(tokens, tapped, anchors)
        places = anchors[:, None] + torch.arange(1, self.BLOCK)
        logits = states @ self.embedding.T
        loss = miss(logits, tokens[:, places])
        if self.is_second:
            loss = loss + miss(logits + self.gains(states, tokens[:, places - 1]), tokens[:, places])
        return loss

    def guess(self, tokens: Tensor, tapped: Tensor, known: int) -> list[int]:
        guesses = [tokens[0, known - 1]]
        for state in self.states(tokens, tapped, torch.tensor([known - 1]))[0, 0]:
            scores, candidates = (state @ self.embedding.T).topk(self.CANDIDATES)
            if self.is_second:
                scores = scores + self.gains(state, guesses[-1])[candidates]
            guesses.append(candidates[scores.argmax()])
        return [int(token) for token in guesses[1:]]


def make_dflash(
    path: Path, target: str, model: Any, sp: SentencePieceProcessor, own: Tensor, talks: list[Tensor]
) -> None:
    head = DFlash(model, path.stem.endswith("2"))
    tapped = features(model, own)

    def loss() -> Tensor:
        chosen = torch.randint(len(own), (BATCH,))
        return head.loss(own[chosen], tapped[chosen])

    def drafter(whole: Tensor) -> Callable[[int], list[int]]:
        of_whole = features(model, whole)
        return lambda known: head.guess(whole, of_whole, known)

    head.t.fit(loss, 150)
    keys: Json = {"block_count": 2, "block_size": head.BLOCK}
    faults: Faults = {"no-features": ("fc.weight", np.zeros_like)}
    if head.is_second:
        keys |= {
            "attention.sliding_window": head.WINDOW,
            "attention.sliding_window_pattern": [True, False],
            "conv_kernel_size": head.TAPS,
            "conv_group_size": head.GROUP,
            "selector_rank": head.RANK,
            "selector_top_k": head.CANDIDATES,
        }
        faults["selector-reversed"] = ("selector_hidden.weight", np.negative)
    head.t.write(path, "dflash", sp, keys, {})
    record(path, target, f"draft-{path.stem}", talks, drafter, faults)
