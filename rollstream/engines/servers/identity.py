"""Making sure that a server has the run's model, before anything is loaded into it."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollstream.engines.servers.client import Json, ServerClient
from rollstream.schemas.errors import InputError, one_line
from rollstream.text.model_folder import (
    BOOKKEEPING_KEYS,
    CONFIG,
    read_json,
    read_tokenizer,
    text_settings,
)

# Defaults for sampling or for new weights, which no forward pass reads.
_DEFAULTS = {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"}


async def require_same_model(
    api: ServerClient, model: Path, path: str, tokenizer: str, overrides: Json
) -> Json:
    """Compares the files that a server was started from with `model`, whose config it returns."""
    ours = await asyncio.to_thread(_settings, model)
    theirs = await asyncio.to_thread(_settings, locate(api, path)) | overrides
    keys = sorted((ours.keys() | theirs.keys()) - BOOKKEEPING_KEYS - _DEFAULTS)
    if difference := first_difference(keys, theirs, ours, "model.path"):
        raise InputError(f"{api} has another model, {path}: {difference}")
    if not await asyncio.to_thread(same_vocabulary, locate(api, tokenizer), model):
        raise InputError(f"{api} has another tokenizer than model.path: {tokenizer}")
    return ours


def route_shape(config: Json, model: Path) -> tuple[int, int]:
    """The model's layers, and the experts that a token uses in each."""
    settings = text_settings(config)
    layers, experts = settings.get("num_hidden_layers"), settings.get("num_experts_per_tok")
    if not (isinstance(layers, int) and isinstance(experts, int)):
        raise InputError(f"moe.routing_replay needs a mixture of experts, and {model} is none")
    return layers, experts


def first_difference(keys: Iterable[str], theirs: Json, ours: Json, our_name: str) -> str | None:
    for key in keys:
        if (its := theirs.get(key)) != (own := ours.get(key)):
            return f"its {key} is {one_line(its, 80)}, and {our_name} has {one_line(own, 80)}"
    return None


def same_vocabulary(one: Path, other: Path) -> bool:
    return bool(read_tokenizer(one).get_vocab() == read_tokenizer(other).get_vocab())


def _settings(folder: Path) -> Json:
    """A model's config with its defaults, since releases of transformers write it differently."""
    from transformers import AutoConfig

    try:
        return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())
    except Exception:  # a bad folder surfaces as almost any type
        return read_json(folder / CONFIG)


def locate(api: ServerClient, path: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(path):
        return Path(path)
    with suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(path, CONFIG), str):
            return Path(cached).parent
    raise InputError(
        f"{api} was started from {path}, which is not here: run "
        f"`rollstream run {api.kind.engine}` beside the server, where both see the same files "
        "under the same absolute paths"
    )
