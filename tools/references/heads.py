"""qwen35-mtp.gguf, a briefly trained Qwen3.5 with an MTP head, and copies of it whose head is broken."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

import gguf

from .files import State, convert, write_json
from .shapes import delta_net, shape
from .vocabulary import BOS, QWEN_IMAGE, licence, tokenizer
from .weights import instantiate, random_tensor, round_to_f16

# Trained much longer, the head is never refused and hides small faults.
STEPS = 130
BATCH = 3
WINDOW = 192
DEPTH = 2
PASSAGES = ("Apache-2.0", "BSD", "MPL-2.0")
PASSAGE_TOKENS = 700


class Head(nn.Module):  # type: ignore[misc]
    """Qwen3.5's MTP block, which transformers lacks, under the names that its checkpoints use."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(width) for _ in range(3))
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))])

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
    everything = [*model.parameters(), *head.parameters()]
    optimiser = torch.optim.AdamW(everything, 4e-3, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 20, 1.0, 3 * (1 - step / STEPS))
    )
    rng = np.random.default_rng(1)

    def window() -> list[int]:
        passage = passages[rng.integers(len(passages))]
        start = rng.integers(len(passage))
        return [BOS, *(passage * 2)[start : start + WINDOW]]

    for _ in range(STEPS):
        rows = torch.tensor([window() for _ in range(BATCH)])
        tokens = rows[:, :-1]
        wanted = rows[:, 1:].flatten()
        with torch.enable_grad():
            states = [model.model(tokens, use_cache=False).last_hidden_state]
            for _ in range(DEPTH):
                states.append(head(model.model, tokens, states[-1].detach()))
            losses = [nn.functional.cross_entropy(model.lm_head(h).flatten(0, 1), wanted) for h in states]
            torch.stack(losses).sum().backward()
        nn.utils.clip_grad_norm_(everything, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def break_heads(good: Path) -> list[str]:
    """Copies of `good` that draft as a mistaken implementation would."""
    faults: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
        "zeroed-eh-proj": ("nextn.eh_proj", np.zeros_like),
        "halves-swapped": ("nextn.eh_proj", lambda w: np.roll(w, w.shape[1] // 2, 1)),
        "no-hidden-state": ("nextn.hnorm", np.zeros_like),
        "no-attention": ("attn_output", np.zeros_like),
    }
    for name, (tensor, change) in faults.items():
        reader = gguf.GGUFReader(shutil.copyfile(good, good.with_stem(f"{good.stem}-{name}")), "r+")
        last = reader.fields["qwen35.block_count"].contents() - 1
        data = next(t.data for t in reader.tensors if t.name == f"blk.{last}.{tensor}.weight")
        data[...] = change(data)
        reader.data.flush()
    return list(faults)


def make(out: Path) -> None:
    sp = tokenizer(QWEN_IMAGE)
    passages = [sp.encode(" ".join(licence(name).split()))[:PASSAGE_TOKENS] for name in PASSAGES]
    torch.manual_seed(211)
    model = instantiate("Qwen3_5ForCausalLM", shape(4, tied=True, **delta_net(2, 4)))
    head = Head(model.config)
    for name, p in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            p.copy_(random_tensor(name, p, 1.0, True))
    for norm in (model.model.norm, head.norm, head.pre_fc_norm_embedding, head.pre_fc_norm_hidden):
        # Mixed signs, so that skipping one of these, or taking it for another, ruins the drafts.
        norm.weight.copy_((0.6 + 0.8 * torch.rand_like(norm.weight)) * torch.randn_like(norm.weight).sign() - 1)
    train(model, head, passages)
    round_to_f16(model)
    round_to_f16(head)

    def add_head(state: State) -> State:
        return {**state, **head.state_dict(prefix="mtp.")}

    path = out / "qwen35-mtp.gguf"
    convert(model, path, sp, {"mtp_num_hidden_layers": 1}, add_head, fused=False, with_head=True)
    spans = [(10, 24), (130, 70), (250, 40), (330, 100)]
    prompts = [[BOS, *passage[start : start + length]] for passage in passages for start, length in spans]
    write_json(out / "qwen35-mtp.json", {"prompts": prompts, "faults": break_heads(path)})
