"""From a model to GGUF, through a checkpoint and llama.cpp's converter; spoiled copies; and records."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from conversion import get_model_class
from conversion.deepseek import DeepseekV4Model
from conversion.mistral3 import Mistral3Model
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from transformers import AutoConfig

import gguf

from .shapes import Json
from .vocabulary import write_vocab

State = dict[str, Tensor]


def save(model: Any, folder: Path, published: Json, repack: Callable[[State], State]) -> None:
    model.save_pretrained(folder)
    state = repack(load_file(folder / "model.safetensors"))
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key, value in published.items():
        if value is None:
            text.pop(key, None)
        else:
            text[key] = value
    (folder / "config.json").write_text(json.dumps(config))


def write_f16_experts(converter: Any, layer: int, projection: str, key: Any) -> list[str]:
    """In place of the step that expects DeepSeek V4's experts in MXFP4. Returns the tensors that it has used.

    Quantised weights take 8-bit activations, whose rounding changes which experts and blocks a later layer chooses.
    """
    count = converter.hparams["n_routed_experts"]
    names = [f"layers.{layer}.ffn.experts.{expert}.{projection}.weight" for expert in range(count)]
    stack = torch.stack([converter.model_tensors[name]() for name in names]).half().numpy()
    converter.gguf_writer.add_tensor(converter.format_tensor_name(key, layer), stack)
    return names


def convert(
    model: Any,
    out: Path,
    sp: SentencePieceProcessor,
    published: Json | None = None,
    repack: Callable[[State], State] = dict,
    preprocessor: Json | None = None,
    fused: bool = True,
    with_head: bool = False,
    head_alone: bool = False,
) -> None:
    """Writes `out`, and with a preprocessor also NAME-mmproj.gguf beside it.

    `published` is how the real config.json differs from transformers', where None removes a key, and `repack` how the
    real tensors do. `fused` is the converter's default of merging a DeltaNet's inputs.
    """

    def set_vocab(converter: Any) -> None:
        write_vocab(converter.gguf_writer, sp)

    members: Json = {"set_vocab": set_vocab, "no_mtp": not with_head, "mtp_only": head_alone}
    if not fused:
        members["_SHARED_INPUT_MERGES"] = ()
    with (
        tempfile.TemporaryDirectory() as work,
        # So that config.json is read as it stands.
        mock.patch.object(AutoConfig, "from_pretrained", side_effect=ValueError),
        # Otherwise one architecture's names leak into the next.
        mock.patch.dict(gguf.TensorNameMap.block_mappings_cfg),
        mock.patch.object(Mistral3Model.Ministral3Model, "set_vocab", set_vocab),
        mock.patch.object(DeepseekV4Model, "_write_mxfp4_expert_tensor", write_f16_experts),
    ):
        folder = Path(work)
        save(model, folder, published or {}, repack)
        (folder / "tokenizer.model").write_bytes(sp.serialized_model_proto())
        targets = {out: False}
        if preprocessor is not None:
            (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
            targets[out.with_stem(f"{out.stem}-mmproj")] = True
        for path, is_projector in targets.items():
            stock = get_model_class(type(model).__name__, mmproj=is_projector)
            converter = type(stock.__name__, (stock,), {"model_arch": stock.model_arch, **members})
            converter(
                folder, gguf.LlamaFileType.MOSTLY_F16, path, eager=True, model_name=f"tiny-random-{path.stem}"
            ).write()


def spoil(good: Path, bad: Path, pattern: str, factor: float) -> None:
    """Copies a file, multiplying the tensors and keys whose names match."""
    shutil.copyfile(good, bad)
    reader = gguf.GGUFReader(bad, "r+")
    targets = [t.data for t in reader.tensors if re.search(pattern, t.name)]
    targets += [f.parts[i] for f in reader.fields.values() if re.search(pattern, f.name) for i in f.data]
    assert targets, f"nothing in {good.name} matches {pattern}"
    for values in targets:
        values[...] = (values * factor).round() if values.dtype.kind in "iu" else values * factor
    reader.data.flush()


def rounded(values: Tensor) -> Any:
    return values.double().numpy().round(4).tolist()


def write_json(path: Path, data: Json) -> None:
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'), ensure_ascii=False)}" for k, v in data.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
