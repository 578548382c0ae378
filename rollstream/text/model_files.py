"""Finds a model's files and reads its facts, without the seconds that importing torch takes."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import xxhash

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.adapter_folder import ADAPTER_CONFIG, base_of, is_adapter, linked_model
from rollstream.text.model_folder import (
    CONFIG,
    GENERATION_CONFIG,
    NO_CONFIG,
    TOKENIZER_CONFIG,
    has_chat_template,
    read_file,
    read_json,
    read_tokenizer,
    text_settings,
    what_is_missing,
)

MAX_TEMPLATE_BYTES = 1_000_000

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Plain words, which a model that has only read documents can go on from.
BASE_TEMPLATE = r"""{{- bos_token or '' }}
{%- for message in messages %}
{%- if not loop.first %}{{ '\n\n' }}{% endif %}
{%- if message.role != 'system' %}{{ message.role | capitalize }}{{ ':\n' }}{% endif %}
{{- message.content }}
{%- if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:\n' }}{% endif %}"""
Stored = Literal["4-bit", "dequantised"]
"""bitsandbytes' 4 bits stay as they are. FP8 and MXFP4 are widened as they are read."""


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    context_length: int
    end_tokens: frozenset[int]
    """Every token that ends a reply, whichever of the model's files declares it."""


def fetch_model(path: str, *, weights: bool = True) -> Path:
    """The folder of a local or hub model. A whole copy in the cache needs no network."""
    folder = _locate(path, weights)
    if is_adapter(folder):
        base = base_of(folder)
        try:
            located = _locate(base, weights)
        except InputError as error:
            cause = str(error).removeprefix("model.path ")
            raise InputError(
                f"the adapter {path} needs its base model, which base_model_name_or_path names in "
                f"its {ADAPTER_CONFIG}: {cause}"
            ) from None
        folder, path = linked_model(folder, located), f"{base}, the base of {path},"
    if problem := what_is_missing(folder, weights=weights):
        raise InputError(f"the model {path} {problem}")
    return folder


def _locate(path: str, weights: bool) -> Path:
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise InputError(f"model.path {path} is a file: name the folder that holds {CONFIG}")
    if os.path.isabs(path):
        raise InputError(f"model.path {path} does not exist")
    from rollstream.text.hub import snapshot  # slow to import

    return snapshot(path, weights=weights)


def read_facts(folder: Path) -> ModelFacts:
    config = read_json(folder / CONFIG)
    if not config:
        raise InputError(f"{folder} {NO_CONFIG}")
    text = text_settings(config)

    end_tokens = _tokenizer_end(folder)
    for settings in (config, text, read_json(folder / GENERATION_CONFIG)):
        declared = settings.get("eos_token_id")
        end_tokens += declared if isinstance(declared, list) else [declared]
    return ModelFacts(
        vocab_size=_size(text, ("vocab_size",), folder),
        context_length=_size(text, _CONTEXT_KEYS, folder),
        end_tokens=frozenset(token for token in end_tokens if isinstance(token, int)),
    )


def vocabulary_digest(folder: Path) -> str:
    """A digest that is equal for two models in which every token id means the same."""
    vocabulary = sorted(read_tokenizer(folder).get_vocab().items())
    return xxhash.xxh3_64_hexdigest(json.dumps(vocabulary).encode())


def read_template(path: str) -> str:
    """The file that `model.chat_template` names."""
    raw = read_file(Path(path), MAX_TEMPLATE_BYTES)
    try:
        # An editor's line endings and last blank lines are not meant for the model.
        template = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError:
        raise InputError(f"model.chat_template {path} is not UTF-8 text") from None
    if "{{" not in template or "messages" not in template:
        raise InputError(f"model.chat_template {path} is no Jinja template that renders `messages`")
    return template.rstrip() if template.rstrip().endswith(("%}", "}}")) else template


def _size(config: dict[str, Any], keys: tuple[str, ...], folder: Path) -> int:
    for key in keys:
        if isinstance(size := config.get(key), int) and size > 0:
            return size
    raise InputError(f"{folder / CONFIG} needs a whole number for {keys[0]}")


def _tokenizer_end(folder: Path) -> list[object]:
    for name in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        token = read_json(folder / name).get("eos_token")
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            return [read_tokenizer(folder).token_to_id(token)]
    return []


def template_for(folder: Path, settings: ModelSettings) -> str | None:
    """The recipe's file, or a plain template for a base model. None stands for the model's own."""
    if settings.chat_template:
        return read_template(settings.chat_template)
    return None if has_chat_template(folder) else BASE_TEMPLATE


def stored_quantization(folder: Path) -> Stored | None:
    """How the weights are quantised, or None. Refuses a format that cannot be trained."""
    config = read_json(folder / CONFIG)
    settings = config.get("quantization_config") or text_settings(config).get("quantization_config")
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else {}
    method = settings.get("quant_method") or "an unnamed method"
    if settings.get("load_in_4bit"):
        return "4-bit"
    if method in ("fp8", "mxfp4"):
        return "dequantised"
    cause = "whose packed weights cannot be trained here or merged with an adapter"
    if settings.get("load_in_8bit"):
        method = "bitsandbytes in 8 bits"
        cause = "whose results depend on the batch, so sampler and trainer would disagree"
    raise InputError(
        f"the model in {folder} is quantised with {method}, {cause}: use its original, "
        "with lora.quantize=true to hold that in 4 bits"
    )
