"""A file of variables for SGLang's container, whose image cannot read a recipe."""

import json
import os
import secrets
import shlex
from pathlib import Path

from rollstream.engines.sglang.api import ADMIN_KEY_VARIABLE, api_key_file
from rollstream.planning.memory.machine import Machine
from rollstream.runtime.compose.current import link
from rollstream.runtime.compose.gpus import assigned_gpus, with_the_server
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import write_key


def describe_server(recipe: Recipe, model: Path) -> None:
    # A server that is still running has the old key.
    key = admin_key() if _file().exists() else {ADMIN_KEY_VARIABLE: secrets.token_hex(32)}
    flags = ["--config", str(_config_with_api_key(recipe)), *_flags(recipe, model)]
    values = {"MODEL": str(model), "FLAGS": " ".join(flags)} | key
    draft = _file().with_suffix(".draft")
    draft.touch(0o600)
    draft.write_text("".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items()))
    os.replace(draft, _file())


def admin_key() -> dict[str, str]:
    """The server's admin key, as a variable for its follower."""
    values = dict(line.split("=", 1) for line in shlex.split(_file().read_text()))
    return {ADMIN_KEY_VARIABLE: values[ADMIN_KEY_VARIABLE]}


def _config_with_api_key(recipe: Recipe) -> Path:
    """Writes the API key to a file, since the host's `ps` shows a container's arguments."""
    config = _file().with_suffix(".yaml")
    if not config.exists():
        draft = config.with_suffix(".draft")
        draft.touch(0o600)
        draft.write_text(json.dumps({"api-key": secrets.token_hex(32)}))
        draft.replace(config)
    write_key(api_key_file(recipe), json.loads(config.read_text())["api-key"])
    return config


def _flags(recipe: Recipe, model: Path) -> list[str]:
    """The server's flags. None has a space, since the container's shell splits them."""
    from rollstream.engines.sglang.lora import server_flags
    from rollstream.model.precision import choose_dtype
    from rollstream.planning.checks.models import skeleton_of  # torch takes seconds to import
    from rollstream.planning.memory.roles import ways_of
    from rollstream.planning.memory.sglang import memory_flags
    from rollstream.planning.memory.sizes import Sizes

    recipe, dtype = with_the_server(recipe), choose_dtype(recipe, on_cpu=False)
    flags: dict[str, object] = {
        "--dtype": str(dtype).removeprefix("torch."),
        "--max-running-requests": recipe.rollout.max_batch,
    }
    if memory := Machine.here(recipe).gpu_memory:
        sizes = Sizes.of(
            skeleton_of(str(model), trusted=recipe.model.trust_remote_code), recipe.lora
        )
        ways = ways_of(recipe, len(assigned_gpus().get("sglang", [])))
        flags |= memory_flags(recipe, sizes, dtype.itemsize, memory, ways)
    words = [str(word) for pair in flags.items() for word in pair]
    return words + server_flags(recipe, model, dtype, on_cpu=False)


def _file() -> Path:
    return link().with_name("sglang.env")
