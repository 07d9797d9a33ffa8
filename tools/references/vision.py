"""Models that see: NAME.gguf, NAME-mmproj.gguf, images, and in NAME.json what transformers makes of prompts with them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from .files import convert, rounded, write_json
from .shapes import Json, delta_net, gemma4, rope, shape
from .vocabulary import BOS, GEMMA4_IMAGE, QWEN_IMAGE, encode, text_ids, tokenizer
from .weights import TOWER, enliven, instantiate, random_tensor, round_to_f16

MARKER = "<__media__>"
TOLERANCE = 0.1
# The limits for the images that have to be resized, which a server is given too.
MIN_TOKENS = 12
MAX_TOKENS = 140


def paint(width: int, height: int, seed: int) -> Image.Image:
    """Coloured shapes on a gradient: no two patches, rows or channels are alike."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    image = Image.fromarray(
        np.stack([255 * x // width, (x // 5 + y // 3) % 2 * 160, 255 - 255 * y // height], -1).astype(np.uint8)
    )
    pen = ImageDraw.Draw(image)
    for i in range(40):
        left, top, across, down = (rng.random(4) * [width, height, width / 3, height / 3]).astype(int).tolist()
        shape = pen.ellipse if i % 2 else pen.rectangle
        shape(
            (left - across // 2, top - down // 2, left + across // 2, top + down // 2),
            fill=tuple(rng.integers(0, 256, 3).tolist()),
        )
    return image


def qwen_inputs(preprocessor: Json, images: list[Image.Image], resize: bool) -> tuple[Json, list[int]]:
    area = (2 * preprocessor["patch_size"]) ** 2
    size = {"shortest_edge": MIN_TOKENS * area, "longest_edge": MAX_TOKENS * area}
    batch = Qwen2VLImageProcessorPil(do_resize=resize, size=size, **preprocessor)(images, return_tensors="pt")
    return dict(batch), (batch["image_grid_thw"].prod(-1) // 4).tolist()


def gemma4_inputs(_: Json, images: list[Image.Image], resize: bool) -> tuple[Json, list[int]]:
    batch = Gemma4ImageProcessorPil(do_resize=resize, max_soft_tokens=MAX_TOKENS)(images, return_tensors="pt")
    patches = (batch["image_position_ids"][..., 0] >= 0).sum(1)
    # The rest is padding.
    inputs = {key: batch[key][:, : int(patches.max())] for key in ("pixel_values", "image_position_ids")}
    return inputs, (patches // 9).tolist()


@dataclass
class Maker:
    """What the models of one maker share."""

    image_tokens: tuple[str, str, str]
    # The configuration's names for those three.
    token_keys: tuple[str, str, str]
    # The model's inputs, and each image's number of tokens.
    inputs: Callable[[Json, list[Image.Image], bool], tuple[Json, list[int]]]
    # The tokens across and down two images that need no resizing.
    grids: tuple[tuple[int, int], tuple[int, int]]
    q_gain: float


QWEN = Maker(
    QWEN_IMAGE, ("vision_start_token_id", "vision_end_token_id", "image_token_id"), qwen_inputs, ((7, 4), (3, 6)), 2.0
)
GEMMA = Maker(GEMMA4_IMAGE, ("boi_token_id", "eoi_token_id", "image_token_id"), gemma4_inputs, ((10, 7), (6, 12)), 0.25)


@dataclass
class Sighted:
    cls: str
    maker: Maker
    text: Json
    tower: Json
    # Pixels along each side of the square that becomes one token.
    side: int
    preprocessor: Json


def qwen(cls: str, text: Json, patch: int, mean: list[float], deviation: list[float], **tower: Any) -> Sighted:
    preprocessor = {
        "image_mean": mean,
        "image_std": deviation,
        "patch_size": patch,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }
    tower = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 304, "out_hidden_size": 128, **tower}
    return Sighted(cls, QWEN, text, tower, 2 * patch, preprocessor)


def gemma(hidden: int, text: Json, **tower: Any) -> Sighted:
    text = shape(4, 2, 1, True, hidden, 64, **gemma4("sfsf", 96), **text)
    tower = {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "position_embedding_size": 1024,
        **tower,
    }
    return Sighted(
        "Gemma4ForConditionalGeneration", GEMMA, text, tower, 48, {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    )


HALVES = [0.5] * 3
# They have the published head sizes and RoPE: with narrower heads, the axis of the columns hardly turns.
MODELS = {
    "qwen35": qwen(
        "Qwen3_5ForConditionalGeneration",
        shape(8, 2, 1, ff=128, **delta_net(1, 2, 256, (11, 11, 10))),
        16,
        HALVES,
        HALVES,
        num_position_embeddings=81,
    ),
    "qwen3vl": qwen(
        "Qwen3VLForConditionalGeneration",
        shape(3, 2, 1, head_dim=128, rope_parameters=rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)),
        16,
        HALVES,
        HALVES,
        depth=3,
        deepstack_visual_indexes=[0, 1],
        num_position_embeddings=81,
    ),
    # The sections of the rows and the columns have the slow pairs, which a small base makes count.
    "qwen25vl": qwen(
        "Qwen2_5_VLForConditionalGeneration",
        shape(3, 1, 1, rope_parameters=rope(100.0, mrope_section=[16, 24, 24])),
        14,
        [0.48, 0.46, 0.41],
        [0.27, 0.26, 0.28],
        depth=4,
        hidden_size=160,
        intermediate_size=300,
        fullatt_block_indexes=[1, 3],
    ),
    "gemma4": gemma(
        128,
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        hidden_size=144,
        head_dim=72,
        intermediate_size=304,
        standardize=True,
    ),
    # No key says whether an image attends both ways. llama.cpp goes by the width, so this one has E2B's.
    "gemma4e": gemma(
        1536,
        {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2},
        hidden_size=128,
        head_dim=64,
        intermediate_size=256,
        use_clipped_linears=True,
    ),
}


def fill_tower(model: Any, q_gain: float) -> None:
    for name, p in model.state_dict().items():
        if not TOWER.search(name):
            continue
        if name.endswith(("_min", "_max")):
            p.copy_((1.0 + torch.rand(())) * (-1 if name.endswith("_min") else 1))
        elif name.endswith("std_bias"):
            p.copy_(10 * torch.randn_like(p))
        elif name.endswith("std_scale"):
            p.copy_(0.02 + 0.06 * torch.rand_like(p))
        else:
            alias = name.replace("patch_embed.proj.weight", "patch_embedding").replace(
                "pos_embed", "position_embedding"
            )
            gain = 0.5 if name.endswith("bias") else 1.5 if name.endswith("qkv.weight") else 1.0
            p.copy_(gain * random_tensor(alias, p, q_gain, True))
    round_to_f16(model)


def record(model: Any, sighted: Sighted, pictures: dict[str, Image.Image], files: list[str], parts: list[str]) -> Json:
    """The likeliest tokens after each of `parts`. The first has a marker for each of `files`."""
    sp = tokenizer(sighted.maker.image_tokens)
    start, end, soft = sighted.maker.image_tokens
    images = [pictures[file] for file in files]
    is_whole = all(length % sighted.side == 0 for image in images for length in image.size)
    inputs, counts = sighted.maker.inputs(sighted.preprocessor, images, not is_whole)

    def expand(prompt: str) -> list[int]:
        for count in counts:
            prompt = prompt.replace(MARKER, start + soft * count + end, 1)
        return [BOS, *encode(sp, prompt)]

    prefixes = ["".join(parts[: i + 1]) for i in range(len(parts))]
    tokens = expand(prefixes[-1])
    positions = [len(expand(prefix)) - 1 for prefix in prefixes]
    assert all(tokens[: at + 1] == expand(prefix) for at, prefix in zip(positions, prefixes, strict=True))
    ids = torch.tensor([tokens])
    logits = model(
        input_ids=ids, mm_token_type_ids=(ids == sp.piece_to_id(soft)).long(), use_cache=False, **inputs
    ).logits
    top = logits[0, positions].log_softmax(-1).topk(10)
    return {
        "images": files,
        "prefixes": prefixes,
        "positions": positions,
        "top_ids": top.indices.tolist(),
        "top_logprobs": rounded(top.values),
    }


def make(name: str, out: Path) -> None:
    sighted = MODELS[name]
    maker = sighted.maker
    sp = tokenizer(maker.image_tokens)
    ids = dict(zip(maker.token_keys, map(sp.piece_to_id, maker.image_tokens), strict=True))
    model = instantiate(sighted.cls, sighted.text, sighted.tower, **ids)
    torch.manual_seed(zlib.crc32(name.encode()))
    enliven(model, sighted.text, maker.q_gain, text_ids(sp))
    fill_tower(model, maker.q_gain)
    convert(model, out / f"{name}.gguf", sp, preprocessor=sighted.preprocessor, fused=False)

    wide, tall = ((across * sighted.side, down * sighted.side) for across, down in maker.grids)
    sizes = {"wide": wide, "tall": tall, "odd": (333, 209), "large": (701, 923), "small": (45, 23)}
    pictures = {f"{name}-{kind}.png": paint(*size, seed) for seed, (kind, size) in enumerate(sizes.items())}
    for file, picture in pictures.items():
        picture.save(out / file)
    files = list(pictures)
    case = partial(record, model, sighted, pictures)
    opening = "<|im_start|>user\n"
    closing = "<|im_end|>\n<|im_start|>assistant\n"
    write_json(
        out / f"{name}.json",
        {
            "tolerance": TOLERANCE,
            "min_tokens": MIN_TOKENS,
            "max_tokens": MAX_TOKENS,
            "cases": [
                case(files[:1], [f"{opening}Look at this: {MARKER}", " What", " is in the picture?", closing]),
                case(files[1:2], [MARKER, " Name", " the shapes that you see, from the top to the bottom.", closing]),
                case(files[:2], [f"{opening}First {MARKER} and then {MARKER}", " How", " do the two differ?", closing]),
            ],
            "chats": [case([file], [f"{opening}{MARKER}What is this?{closing}"]) for file in files[2:]],
        },
    )
