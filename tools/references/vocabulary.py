"""The SentencePiece tokenizer and the chat template that every model shares."""

import functools
import io
import os
import re
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

VOCAB = 768
BOS = 1
EOS = 4
CONTROL = (
    "<|im_start|>",
    "<|im_end|>",
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
)
# Each family's names for an image's start, end and content.
GEMMA3_IMAGE = ("<start_of_image>", "<end_of_image>", "<image_soft_token>")
GEMMA4_IMAGE = ("<|image>", "<image|>", "<|image|>")
QWEN_IMAGE = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
USER_DEFINED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


CHAT_TEMPLATE = r"""{%- set has_system = messages[0].role == 'system' -%}
{%- if tools or has_system -%}
{{- '<|im_start|>system\n' -}}
{%- if has_system -%}{{- messages[0].content -}}{%- endif -%}
{%- if tools -%}
{%- if has_system -%}{{- '\n\n' -}}{%- endif -%}
{{- 'You can use these tools:\n<tools>\n' -}}
{%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
{{- '</tools>\nTo use one, write:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' -}}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
{%- if message.role == 'tool' -%}
{{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response><|im_end|>\n' -}}
{%- elif not (loop.first and has_system) -%}
{{- '<|im_start|>' + message.role + '\n' -}}
{%- if message.content -%}{{- message.content -}}{%- endif -%}
{%- if message.tool_calls -%}
{%- for call in message.tool_calls -%}
{%- if message.content or not loop.first -%}{{- '\n' -}}{%- endif -%}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' -}}
{%- if call.function.arguments is string -%}{{- call.function.arguments -}}
{%- else -%}{{- call.function.arguments | tojson -}}{%- endif -%}
{{- '}\n</tool_call>' -}}
{%- endfor -%}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""


def licence(name: str) -> str:
    """One of the licence texts that Debian installs, which serve as a corpus."""
    return Path(os.environ.get("LICENCE_DIR", "/usr/share/common-licenses"), name).read_text()


@functools.cache
def tokenizer(image_tokens: tuple[str, str, str] = GEMMA3_IMAGE) -> SentencePieceProcessor:
    texts = [licence(name) for name in ("Apache-2.0", "BSD", "CC0-1.0", "MPL-2.0")]
    lines = [" " + " ".join(line.split()) for text in texts for line in text.splitlines() if line.strip()]
    lines += ['system user assistant {"name": "tool", "arguments": {"x": [0123456789]}} fn(a_b) = c;'] * 40
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        character_coverage=1.0,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        control_symbols=[*CONTROL, *image_tokens],
        user_defined_symbols=USER_DEFINED,
        num_threads=1,
        minloglevel=2,
    )
    sp = SentencePieceProcessor(model_proto=model.getvalue())
    assert sp.piece_to_id("<|im_end|>") == EOS
    return sp


def encode(sp: SentencePieceProcessor, text: str) -> list[int]:
    """Token ids without BOS; control tokens in the text are recognised."""
    special = [sp.id_to_piece(i) for i in range(VOCAB) if sp.is_control(i)]
    ids: list[int] = []
    for part in re.split("(" + "|".join(map(re.escape, special)) + ")", text):
        ids += [sp.piece_to_id(part)] if part in special else sp.encode(part)
    return ids


def text_ids(sp: SentencePieceProcessor) -> list[int]:
    """The ordinary pieces: not bytes and not special."""
    return list(range(sp.piece_to_id("<0xFF>") + 1, VOCAB))


def write_vocab(writer: Any, sp: SentencePieceProcessor) -> None:
    def kind(i: int) -> int:
        if sp.id_to_piece(i) in USER_DEFINED:
            return 4
        return 2 if sp.is_unknown(i) else 3 if sp.is_control(i) else 6 if sp.is_byte(i) else 1

    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([sp.id_to_piece(i).encode() for i in range(VOCAB)])
    writer.add_token_scores([sp.get_score(i) for i in range(VOCAB)])
    writer.add_token_types([kind(i) for i in range(VOCAB)])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_unk_token_id(0)
    for key, piece in {
        "fim_pre": "<|fim_prefix|>",
        "fim_suf": "<|fim_suffix|>",
        "fim_mid": "<|fim_middle|>",
        "fim_pad": "<|fim_pad|>",
        "fim_rep": "<|repo_name|>",
        "fim_sep": "<|file_sep|>",
    }.items():
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", sp.piece_to_id(piece))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(CHAT_TEMPLATE)
