"""The containers of compose/gpu.yaml: their GPUs, and their memory plan."""

import os
from dataclasses import replace

from rollstream.events import Notify
from rollstream.planning.checks.preflight import RunInputs
from rollstream.planning.gpus import GpuAssignment, Process, require_usable_gpus
from rollstream.planning.memory.fitting import fitted
from rollstream.planning.memory.machine import Machine
from rollstream.roles import engine_of, process_counts
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES

_PLACES = "ROLLSTREAM_COMPOSE_GPUS"
"""Such as `trainer=0,1 sglang=0`."""


def with_own_servers(recipe: Recipe) -> Recipe:
    """As if the run started the servers that Compose starts for it."""
    engine = recipe.servers.engine
    args = os.environ.get(f"{engine.upper()}_ARGS", "")
    own: dict[str, object] = {"urls": [], "eval_url": None, "servers": 1, "args": args}
    return recipe.with_servers(recipe.gpus.shares[engine], **own)


def assigned_gpus() -> dict[str, list[str]]:
    """The GPUs that Compose gives each role."""
    words = (word.partition("=") for word in os.environ.get(_PLACES, "").split())
    return {role: [gpu for gpu in gpus.split(",") if gpu] for role, _, gpus in words}


def fitted_to_containers(recipe: Recipe, inputs: RunInputs, notify: Notify) -> Recipe:
    if not (assigned := assigned_gpus()):
        return recipe
    if recipe.gpus.evaluator == 0:  # it samples on the CPU, by itself
        recipe = recipe.with_servers(recipe.gpus.shares[recipe.servers.engine], eval_url=None)
    whole = with_own_servers(recipe)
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
        if engine_of(role, recipe) in SERVER_ENGINES:
            return gpus
        return [gpus[index]] if role == "trainer" else gpus[:1]

    return {
        (role, index): GpuAssignment(tuple(own(role, index)), 1)
        for role in assigned
        for index in range(counts.get(role, 0))
    }
