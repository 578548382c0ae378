"""Making sure that a server has the run's model, before anything is loaded into it."""

import asyncio
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rollstream.engines.sglang.api import Api, Json, ServerRefused
from rollstream.engines.sglang.reply import without_routes
from rollstream.engines.sglang.router import Capabilities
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
# Files of every release spell these alike.
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


async def examine(api: Api, model: Path, *, routes: bool = False) -> Capabilities:
    """Checks a server's model by the files it was started from, and returns what it can do."""
    info = await api.get("/server_info")
    capabilities, path, tokenizer, overrides = _read(api, info)
    ours = await asyncio.to_thread(_settings, model)
    theirs = await asyncio.to_thread(_settings, _locate(api, path)) | overrides
    keys = sorted((ours.keys() | theirs.keys()) - BOOKKEEPING_KEYS - _DEFAULTS)
    if difference := _difference(keys, theirs, ours, "model.path"):
        raise InputError(f"{api} has another model, {path}: {difference}")
    if not await asyncio.to_thread(_same_vocabulary, _locate(api, tokenizer), model):
        raise InputError(f"{api} has another tokenizer than model.path: {tokenizer}")
    if not routes:
        return capabilities
    settings = text_settings(ours)
    layers, experts = settings.get("num_hidden_layers"), settings.get("num_experts_per_tok")
    if not (isinstance(layers, int) and isinstance(experts, int)):
        raise InputError(f"moe.routing_replay needs a mixture of experts, and {model} is none")
    if not info.get("enable_return_routed_experts"):
        raise without_routes(api)
    return replace(capabilities, route_layers=layers, route_experts=experts)


async def examine_frozen(api: Api, model: Path) -> tuple[int, str | None]:
    """Checks a server that may be far away, without torch. Returns its longest prompt and doubt."""
    capabilities, path, tokenizer, _ = _read(api, await api.get("/server_info"))
    config = read_json(model / CONFIG)
    kind = (await api.get("/model_info")).get("model_type")
    if kind and kind not in (config.get("model_type"), text_settings(config).get("model_type")):
        raise InputError(
            f"{api} has another model, {path}: it is a {one_line(kind, 80)}, "
            f"and {model} is a {config.get('model_type')}"
        )
    doubt = f"{api} was started from {path}, whose weights are taken to be those of {model}"
    try:
        folder, words = _locate(api, path), _locate(api, tokenizer)
    except InputError:
        return capabilities.max_prompt, doubt
    ours, theirs = text_settings(config), text_settings(read_json(folder / CONFIG))
    if difference := _difference(_SIZES, theirs, ours, str(model)):
        raise InputError(f"{api} has another model, {path}: {difference}")
    if not await asyncio.to_thread(_same_vocabulary, words, model):
        raise InputError(f"{api} has another tokenizer than {model}: {tokenizer}")
    return capabilities.max_prompt, None if folder.samefile(model) else doubt


def _read(api: Api, info: Json) -> tuple[Capabilities, str, str, Json]:
    """What it can do, its model's and its tokenizer's path, and what it overrides in the config."""
    try:
        path = str(info["model_path"])
        tokenizer = str(info.get("tokenizer_path") or path)
        longest = int(info["max_req_input_len"])
        capabilities = Capabilities(
            max_prompt=longest - 1,
            max_total=int(info.get("max_req_len") or longest),
            grammars=info.get("grammar_backend") == "llguidance",
            seeded=bool(info.get("enable_deterministic_inference")),
        )
        overrides = json.loads(info.get("json_model_override_args") or "{}")
    except (KeyError, TypeError, ValueError) as error:
        raise ServerRefused(
            f"{api.url} does not describe itself as SGLang does: {error!r}"
        ) from None
    return capabilities, path, tokenizer, overrides if isinstance(overrides, dict) else {}


def _difference(keys: Iterable[str], theirs: Json, ours: Json, our_name: str) -> str | None:
    for key in keys:
        if (its := theirs.get(key)) != (own := ours.get(key)):
            return f"its {key} is {one_line(its, 80)}, and {our_name} has {one_line(own, 80)}"
    return None


def _same_vocabulary(one: Path, other: Path) -> bool:
    return bool(read_tokenizer(one).get_vocab() == read_tokenizer(other).get_vocab())


def _settings(folder: Path) -> Json:
    """A model's config with its defaults, since releases of transformers write it differently."""
    from transformers import AutoConfig

    try:
        return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())
    except Exception:  # a bad folder surfaces as almost any type
        return read_json(folder / CONFIG)


def _locate(api: Api, path: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(path):
        return Path(path)
    with suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(path, CONFIG), str):
            return Path(cached).parent
    raise InputError(
        f"{api} was started from {path}, which is not here: run `rollstream run sglang` "
        "beside the server, where both see the same files under the same absolute paths"
    )
