"""The containers of compose/gpu.yaml: their memory plan, and the settings of SGLang's server."""

import json
import os
import secrets
import shlex
from dataclasses import replace
from pathlib import Path

from rollstream.engines.servers.keys import admin_key_variable, api_key_file
from rollstream.events import Notify
from rollstream.planning.checks.preflight import RunInputs
from rollstream.planning.gpus import GpuAssignment, Process, require_usable_gpus
from rollstream.planning.memory.fitting import fitted
from rollstream.planning.memory.machine import Machine
from rollstream.roles import process_counts
from rollstream.runtime.compose.current import link
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import write_key, write_private

_PLACES = "ROLLSTREAM_COMPOSE_GPUS"
"""Such as `trainer=0,1 sglang=0`."""


def _with_the_server(recipe: Recipe) -> Recipe:
    """As if the run started the server that Compose starts for it."""
    own = {"urls": [], "servers": 1, "args": os.environ.get("SGLANG_ARGS", "")}
    return recipe.model_copy(update={"sglang": recipe.sglang.model_copy(update=own)})


def assigned_gpus() -> dict[str, list[str]]:
    """The GPUs that Compose gives each role."""
    words = (word.partition("=") for word in os.environ.get(_PLACES, "").split())
    return {role: [gpu for gpu in gpus.split(",") if gpu] for role, _, gpus in words}


def fitted_to_containers(recipe: Recipe, inputs: RunInputs, notify: Notify) -> Recipe:
    if not (assigned := assigned_gpus()):
        return recipe
    whole = _with_the_server(recipe)
    require_usable_gpus(whole, process_counts(whole))
    # What is in use may be the server's, which outlasts a run.
    machine = replace(Machine.here(whole), gpu_taken={})
    planned = fitted(whole, inputs, notify, machine, _assignments(whole, assigned))
    return recipe.with_choices(planned.choices)


def _assignments(recipe: Recipe, assigned: dict[str, list[str]]) -> dict[Process, GpuAssignment]:
    counts = process_counts(recipe)
    if len(ranks := assigned.get("trainer", [])) < recipe.train.ranks:
        raise InputError(
            f"train.ranks is {recipe.train.ranks}, but TRAINER_GPUS names {len(ranks)} GPU(s)"
        )

    def own(role: str, index: int) -> list[str]:
        gpus = assigned[role]
        return gpus if role == "sglang" else [gpus[index]] if role == "trainer" else gpus[:1]

    return {
        (role, index): GpuAssignment(tuple(own(role, index)), 1)
        for role in assigned
        for index in range(counts.get(role, 0))
    }


def describe_server(recipe: Recipe, model: Path) -> None:
    """Writes a file of variables for SGLang's container, whose image cannot read a recipe."""
    key = {admin_key_variable("sglang"): secrets.token_hex(32)}
    if _variables_file().exists():  # a server that is still running has the old key
        key = server_admin_key()
    flags = ["--config", str(_config_with_api_key(recipe)), *_server_flags(recipe, model)]
    values = {"MODEL": str(model), "FLAGS": " ".join(flags)} | key
    lines = (f"{name}={shlex.quote(value)}" for name, value in values.items())
    write_private(_variables_file(), "\n".join(lines))


def server_admin_key() -> dict[str, str]:
    """The server's admin key, as a variable for its follower."""
    values = dict(line.split("=", 1) for line in shlex.split(_variables_file().read_text()))
    return {admin_key_variable("sglang"): values[admin_key_variable("sglang")]}


def _config_with_api_key(recipe: Recipe) -> Path:
    """Writes the API key to a file, since the host's `ps` shows a container's arguments."""
    config = _variables_file().with_suffix(".yaml")
    if not config.exists():
        write_private(config, json.dumps({"api-key": secrets.token_hex(32)}))
    write_key(api_key_file(recipe), json.loads(config.read_text())["api-key"])
    return config


def _server_flags(recipe: Recipe, model: Path) -> list[str]:
    """The server's flags. None has a space, since the container's shell splits them."""
    from rollstream.engines.sglang.lora import server_flags
    from rollstream.model.precision import choose_dtype
    from rollstream.planning.memory.roles import ways_of
    from rollstream.planning.memory.servers import memory_flags  # torch takes seconds to import

    recipe, dtype = _with_the_server(recipe), choose_dtype(recipe, on_cpu=False)
    flags: dict[str, object] = {
        "--dtype": str(dtype).removeprefix("torch."),
        "--max-running-requests": recipe.rollout.max_batch,
    }
    if memory := Machine.here(recipe).gpu_memory:
        ways = ways_of(recipe, len(assigned_gpus().get("sglang", [])))
        flags |= memory_flags(recipe, model, dtype.itemsize, memory, ways)
    words = [str(word) for pair in flags.items() for word in pair]
    return words + server_flags(recipe, model, dtype, on_cpu=False)


def _variables_file() -> Path:
    return link().with_name("sglang.env")
