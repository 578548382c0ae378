"""What an SGLang server says of its model and of itself."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import Json, ServerClient, ServerRefused
from rollstream.engines.servers.identity import (
    first_difference,
    locate,
    require_same_model,
    route_shape,
    same_vocabulary,
)
from rollstream.engines.servers.reply import without_routes
from rollstream.schemas.errors import InputError, one_line
from rollstream.text.model_folder import CONFIG, read_json, text_settings

# Files of every release spell these alike.
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


async def examine(api: ServerClient, model: Path, *, routes: bool = False) -> Capabilities:
    info = await api.get("/server_info")
    capabilities, path, tokenizer, overrides = _read(api, info)
    settings = await require_same_model(api, model, path, tokenizer, overrides)
    if not routes:
        return capabilities
    layers, experts = route_shape(settings, model)
    if not info.get("enable_return_routed_experts"):
        raise without_routes(api)
    return replace(capabilities, route_layers=layers, route_experts=experts)


async def examine_frozen(api: ServerClient, model: Path) -> tuple[int, str | None]:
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
        folder, words = locate(api, path), locate(api, tokenizer)
    except InputError:
        return capabilities.max_prompt, doubt
    ours, theirs = text_settings(config), text_settings(read_json(folder / CONFIG))
    if difference := first_difference(_SIZES, theirs, ours, str(model)):
        raise InputError(f"{api} has another model, {path}: {difference}")
    if not await asyncio.to_thread(same_vocabulary, words, model):
        raise InputError(f"{api} has another tokenizer than {model}: {tokenizer}")
    return capabilities.max_prompt, None if folder.samefile(model) else doubt


def _read(api: ServerClient, info: Json) -> tuple[Capabilities, str, str, Json]:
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
