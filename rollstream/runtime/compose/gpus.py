"""The memory plan for the containers of compose/gpu.yaml, whose GPUs that file assigns."""

import os
from dataclasses import replace

from rollstream.events import Notify
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.preflight import RunInputs
from rollstream.planning.gpus import GpuAssignment, Process
from rollstream.planning.memory.fitting import fitted
from rollstream.planning.memory.machine import Machine
from rollstream.roles import process_counts
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

_PLACES = "ROLLSTREAM_COMPOSE_GPUS"
"""Such as `trainer=0,1 sglang=0`."""


def with_the_server(recipe: Recipe) -> Recipe:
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
    whole = with_the_server(recipe)
    require_usable_gpus(whole, process_counts(whole))
    # What is in use may be the server's, which outlasts a run.
    machine = replace(Machine.here(whole), gpu_taken={})
    return recipe.with_choices(
        fitted(whole, inputs, notify, machine, _assignments(whole, assigned)).choices
    )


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
