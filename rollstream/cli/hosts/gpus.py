"""Which of this machine's GPUs each process gets."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

from rollstream.cli.running.launch import process_counts
from rollstream.model.accelerator import hold_to_share, kind_for
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

Process = tuple[str, int]
"""A role, and the number of its process or rank."""

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Seat:
    gpus: tuple[str, ...]
    share: float
    """Of each one's memory."""


def visible_gpus(recipe: Recipe) -> list[str]:
    """Those that torch can use. None are placed if the recipe names one device for everything."""
    kind = kind_for(recipe.model.device)
    if recipe.model.device not in ("auto", kind.type) or not kind.is_present:
        return []
    listed = os.environ.get(kind.visible)
    count = int(ask_torch(kind.count_expression) or 0) if listed != "" else 0
    names = [name.strip() for name in listed.split(",")] if listed else map(str, range(count))
    return list(names)[:count]


def free_share() -> float:
    """Of the first visible GPU's memory."""
    return ask_torch("(memory := torch.get_device_module().mem_get_info())[0] / memory[1]") or 1


@cache
def ask_torch(expression: str) -> float | None:
    """In a process of its own, so that this one keeps neither torch nor a device's context."""
    command = [sys.executable, "-P", "-c", f"import torch; print({expression})"]
    try:
        return float(subprocess.run(command, capture_output=True, timeout=300).stdout.split()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return None


def holds_a_model(role: str, recipe: Recipe) -> bool:
    own_engine = recipe.rollout.engine != "sglang"
    speaks = any(each.path for each in recipe.speakers.values())
    samples = own_engine and not (recipe.agent or recipe.offline)
    return {
        "trainer": True,
        "sglang": not recipe.sglang.urls,
        "rollout": samples or recipe.reward.model is not None or speaks,
        "gateway": own_engine,
        "masker": bool(recipe.masker_models),
        "evaluator": True,
    }.get(role, False)


def seat_processes(recipe: Recipe, gpus: list[str], roles: list[str]) -> dict[Process, Seat]:
    """Stated shares go first, largest first. The rest spread out, and split what is left."""
    counts = process_counts(recipe)
    wishes: dict[Process, float | None] = {
        (role, index): share
        for role, share in recipe.gpus.shares.items()
        if gpus and role in roles and holds_a_model(role, recipe)
        for index in range(counts[role])
    }
    free = dict.fromkeys(gpus, 1.0)
    chosen: dict[Process, tuple[str, ...]] = {}

    def with_room(role: str, share: float) -> list[str]:
        # Collective libraries refuse two ranks on one GPU.
        ranks = {gpu for (other, _), own in chosen.items() if other == "trainer" for gpu in own}
        taken = ranks if role == "trainer" else set()
        return [gpu for gpu in gpus if free[gpu] >= share - _ROUNDING and gpu not in taken]

    stated = {process: share for process, share in wishes.items() if share is not None}
    for process, share in sorted(stated.items(), key=lambda item: -item[1]):
        count = int(share) if share >= 1 else int(share > 0)
        chosen[process] = tuple(with_room(process[0], min(share, 1))[:count])
        if len(chosen[process]) < count:
            raise _no_room(process, gpus)
        for gpu in chosen[process]:
            free[gpu] -= min(share, 1)
    guests = dict.fromkeys(gpus, 0)
    for process in (each for each in wishes if each not in stated):
        if not (options := with_room(process[0], 0.01)):
            raise _no_room(process, gpus)
        # Of equals the first that is empty, or else the last, away from the trainer.
        roomiest = max(free[gpu] / (guests[gpu] + 1) for gpu in options)
        equals = [gpu for gpu in options if free[gpu] / (guests[gpu] + 1) == roomiest]
        gpu = equals[0 if roomiest == 1 else -1]
        chosen[process], guests[gpu] = (gpu,), guests[gpu] + 1

    def share_of(process: Process) -> float:
        if process in stated:
            return min(stated[process], 1)
        (gpu,) = chosen[process]
        return round(free[gpu] / guests[gpu], 3)

    return {process: Seat(chosen[process], share_of(process)) for process in wishes}


def describe(seats: dict[Process, Seat]) -> list[str]:
    lines: dict[str, list[str]] = {}
    for (role, index), seat in seats.items():
        name = f"{role} {index}" if (role, 1) in seats else role
        place = f"GPU {','.join(seat.gpus)}" if seat.gpus else "CPU"
        lines.setdefault(place, []).append(
            f"{name} ({seat.share:.0%})" if 0 < seat.share < 1 else name
        )
    return [f"{place}: {', '.join(names)}" for place, names in lines.items()]


def limit_memory(role: str, recipe: Recipe) -> None:
    """Holds this process to a stated share. Call it before torch is imported."""
    share, kind = recipe.gpus.shares.get(role), kind_for(recipe.model.device)
    if share == 0:
        os.environ.update(kind.showing([]))
    elif share is not None and share < 1 and role != "sglang":
        hold_to_share(kind, share)


def _no_room(process: Process, gpus: list[str]) -> InputError:
    role, index = process
    what = f"rank {index} of the trainer" if role == "trainer" else f"{role} process {index}"
    remedy = (
        "each rank needs a GPU that no other has"
        if role == "trainer"
        else f"gpus.{role}=0 puts it on the CPU"
    )
    return InputError(
        f"the {len(gpus)} visible GPU(s) have no room for {what}: lower the shares under gpus, "
        f"or start fewer processes ({remedy})"
    )
