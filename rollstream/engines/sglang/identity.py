"""Making sure that a server has the run's model, before anything is loaded into it."""

import asyncio
import json
import os
from pathlib import Path

from rollstream.engines.sglang.api import Api, Refused
from rollstream.engines.sglang.router import Abilities
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line
from rollstream.text.model_folder import BOOKKEEPING_KEYS, CONFIG, read_json, read_tokenizer

# Defaults for sampling or for new weights, which no forward pass reads.
_DEFAULTS = {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"}


async def examine(api: Api, model: Path) -> Abilities:
    """SGLang does not tell its model's shape, so this reads the files that it was started from."""
    info = await api.get("/server_info")
    try:
        paths = str(info["model_path"]), str(info.get("tokenizer_path") or info["model_path"])
        longest = int(info["max_req_input_len"])
        abilities = Abilities(
            max_prompt=longest - 1,
            max_total=int(info.get("max_req_len") or longest),
            grammars=info.get("grammar_backend") == "llguidance",
            seeded=bool(info.get("enable_deterministic_inference")),
        )
        overrides = json.loads(info.get("json_model_override_args") or "{}")
    except (KeyError, TypeError, ValueError) as error:
        raise Refused(f"{api.url} does not describe itself as SGLang does: {error!r}") from None
    await asyncio.to_thread(_compare, str(api), model, *paths, overrides)
    return abilities


def _compare(server: str, model: Path, path: str, tokenizer: str, overrides: object) -> None:
    ours = _settings(model)
    theirs = _settings(_locate(server, path)) | (overrides if isinstance(overrides, dict) else {})
    for key in sorted((ours.keys() | theirs.keys()) - BOOKKEEPING_KEYS - _DEFAULTS):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"{server} has another model, {path}: its {key} is "
                f"{one_line(theirs.get(key), 80)}, and model.path has {one_line(ours.get(key), 80)}"
            )
    if read_tokenizer(_locate(server, tokenizer)).get_vocab() != read_tokenizer(model).get_vocab():
        raise InputError(f"{server} has another tokenizer than model.path: {tokenizer}")


def _settings(folder: Path) -> dict[str, object]:
    """With defaults filled in, since two releases of transformers write one model differently."""
    from transformers import AutoConfig

    try:
        return dict(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())
    except Exception:  # a bad folder surfaces as almost any type
        return read_json(folder / CONFIG)


def _locate(server: str, path: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(path):
        return Path(path)
    try:
        if isinstance(cached := try_to_load_from_cache(path, CONFIG), str):
            return Path(cached).parent
    except ValueError:
        pass
    raise InputError(
        f"{server} was started from {path}, which is not here: run `rollstream run sglang` "
        "beside the server, where both see the same files under the same absolute paths"
    )
