"""Which of this machine's GPUs each process gets, and whether torch can use them."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rollstream.model import nvidia
from rollstream.model.accelerator import CUDA, Kind, has_a_driver, hold_to_share, kind_for
from rollstream.model.nvidia import has_device_file
from rollstream.planning.gpu_survey import GpuSurvey, survey
from rollstream.roles import engine_of, holds_a_model, local_roles, process_counts
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES

Process = tuple[str, int]
"""A role, and the number of its process or rank."""

_ROUNDING = 1e-6
_LEAST_SHARE = 0.01
_HIDING = ("", "-1", "NoDevFiles")
"""Lists of visible devices that mean none. The last is Slurm's."""


@dataclass(frozen=True)
class GpuAssignment:
    """The GPUs of one process."""

    gpus: tuple[str, ...]
    share: float
    """Of each one's memory."""


def may_have_gpus(recipe: Recipe) -> bool:
    """Whether torch is worth asking, which takes seconds."""
    kind = kind_for(recipe.model.device)
    if recipe.model.device == "cpu" or os.environ.get(kind.visible) in _HIDING:
        return False
    return recipe.model.device != "auto" or kind.is_present or has_a_driver() or has_device_file()


def own_index(recipe: Recipe) -> int | None:
    """The index of the one device that the recipe names for everything, if it does."""
    index = recipe.model.device.partition(":")[2]
    return int(index) if index.isdecimal() else None


def visible_gpus(recipe: Recipe) -> list[str]:
    """The GPUs to assign: those that torch can use, unless the recipe names one for everything."""
    kind = kind_for(recipe.model.device)
    is_placed = recipe.model.device in ("auto", kind.type) and kind.is_present
    if not (is_placed and may_have_gpus(recipe)) or (found := survey()).type != kind.type:
        return []
    listed, count = os.environ.get(kind.visible), len(found.gpus)
    names = [name.strip() for name in listed.split(",")] if listed else map(str, range(count))
    return list(names)[:count]


def can_take_turns(role: str, recipe: Recipe) -> bool:
    return role == "trainer" or engine_of(role, recipe) == "local"


def only_spot_checks(recipe: Recipe) -> bool:
    """Whether the masker has too little to do for a GPU of its own."""
    has_frozen_models = len(recipe.masker_models) > recipe.masker_holds_policy
    return recipe.masker.spot_check and not has_frozen_models


def local_assignments(recipe: Recipe) -> dict[Process, GpuAssignment]:
    here = local_roles(recipe)
    has_models = any(holds_a_model(role, recipe) for role in here)
    return assign_gpus(recipe, visible_gpus(recipe) if has_models else [], here)


def assign_gpus(recipe: Recipe, gpus: list[str], roles: list[str]) -> dict[Process, GpuAssignment]:
    """Gives each process of the roles its GPUs and its share of them.

    Stated shares go first, largest first. The rest spread out, and split what is left.
    A masker that only spot checks comes last, and joins another process. The memory plan's shares
    move no process, but for a masker that it gives a whole GPU.
    """
    counts, stated = process_counts(recipe), recipe.as_stated.gpus
    wishes: dict[Process, float | None] = {
        (role, index): share
        for role, share in stated.shares.items()
        if gpus and role in roles and holds_a_model(role, recipe)
        for index in range(counts[role])
    }
    allocator = _Allocator(recipe, gpus, overlap=bool(stated.take_turns))
    sized = {process: share for process, share in wishes.items() if share is not None}
    for process, share in sorted(sized.items(), key=lambda item: -item[1]):
        allocator.reserve(process, share)
    joins = only_spot_checks(recipe) and recipe.gpus.masker != 1
    others = [process for process in wishes if process not in sized]
    for process in sorted(others, key=lambda each: joins and each[0] == "masker"):
        allocator.spread(process, joins=joins and process[0] == "masker")

    def share_of(process: Process) -> float:
        in_force = recipe.gpus.shares[process[0]]
        return allocator.even_share(process) if in_force is None else min(in_force, 1)

    return {
        process: GpuAssignment(allocator.chosen[process], share_of(process)) for process in wishes
    }


class _Allocator:
    def __init__(self, recipe: Recipe, gpus: list[str], overlap: bool) -> None:
        """With `overlap`, processes that take turns may have the same memory."""
        self._recipe, self._gpus, self._overlap = recipe, gpus, overlap
        self._reserved: dict[str, list[tuple[str, float]]] = defaultdict(list)
        self._unsized: dict[str, list[str]] = defaultdict(list)
        self.chosen: dict[Process, tuple[str, ...]] = {}

    def reserve(self, process: Process, share: float) -> None:
        count, each = int(share) if share >= 1 else int(share > 0), min(share, 1)
        self.chosen[process] = tuple(self._with_room(process, each, count)[:count])
        for gpu in self.chosen[process]:
            self._reserved[gpu].append((process[0], each))

    def spread(self, process: Process, joins: bool) -> None:
        role, options = process[0], self._with_room(process, _LEAST_SHARE, 1)
        if joins:
            options = [
                gpu for gpu in options if self._reserved[gpu] or self._unsized[gpu]
            ] or options
        room = {
            gpu: self._free(gpu, role, False) / (len(self._unsized[gpu]) + 1) for gpu in options
        }
        equals = [gpu for gpu in options if room[gpu] == max(room.values())]
        # Of equals the first that is empty, or else the last, away from the trainer.
        gpu = equals[0 if max(room.values()) == 1 else -1]
        self.chosen[process] = (gpu,)
        self._unsized[gpu].append(role)

    def even_share(self, process: Process) -> float:
        (gpu,) = self.chosen[process]
        return round(self._free(gpu, process[0], self._overlap) / len(self._unsized[gpu]), 3)

    def _with_room(self, process: Process, share: float, count: int) -> list[str]:
        role, index = process
        # Collective libraries refuse two ranks on one GPU.
        ranks = {
            gpu for (other, _), own in self.chosen.items() if other == "trainer" for gpu in own
        }
        allowed = [gpu for gpu in self._gpus if role != "trainer" or gpu not in ranks]
        for overlap in (False, self._overlap):
            found = [g for g in allowed if self._free(g, role, overlap) >= share - _ROUNDING]
            if len(found) >= count:
                return found
        if role == "trainer":
            what, remedy = f"rank {index} of the trainer", "each rank needs a GPU that no other has"
        else:
            what, remedy = f"{role} process {index}", f"gpus.{role}=0 puts it on the CPU"
        raise InputError(
            f"the {len(self._gpus)} visible GPU(s) have no room for {what}: lower the shares "
            f"under gpus, or start fewer processes ({remedy})"
        )

    def _free(self, gpu: str, role: str, overlap: bool) -> float:
        def in_turns(each: str) -> bool:
            return overlap and can_take_turns(each, self._recipe)

        always = sum(share for each, share in self._reserved[gpu] if not in_turns(each))
        by_turns = max((share for each, share in self._reserved[gpu] if in_turns(each)), default=0)
        return 1 - always - (0 if in_turns(role) else by_turns)


def describe(assignments: dict[Process, GpuAssignment]) -> list[str]:
    lines: dict[str, list[str]] = {}
    for (role, index), assignment in assignments.items():
        name = f"{role} {index}" if (role, 1) in assignments else role
        place = f"GPU {','.join(assignment.gpus)}" if assignment.gpus else "CPU"
        lines.setdefault(place, []).append(
            f"{name} ({assignment.share:.0%})" if 0 < assignment.share < 1 else name
        )
    return [f"{place}: {', '.join(names)}" for place, names in lines.items()]


def limit_memory(role: str, recipe: Recipe) -> None:
    """Holds this process to a stated share. Call it before torch is imported."""
    share, kind = recipe.gpus.shares.get(role), kind_for(recipe.model.device)
    if share == 0:
        os.environ.update(kind.showing([]))
    elif share is not None and share < 1 and role not in SERVER_ENGINES:
        hold_to_share(kind, share)


def require_usable_gpus(recipe: Recipe, roles: Iterable[str]) -> None:
    """Raises if the roles, which would run on this machine, want a GPU that torch cannot use."""
    wanted = any(holds_a_model(r, recipe) and recipe.gpus.shares[r] != 0 for r in roles)
    kind = kind_for(recipe.model.device)
    is_meant = recipe.model.device.partition(":")[0] in ("auto", kind.type)
    if not (wanted and is_meant and may_have_gpus(recipe)):
        return
    try:
        _require_working(kind, survey(), own_index(recipe))
    except InputError as error:
        raise InputError(f"{error}. To run on the CPU all the same, set model.device=cpu") from None


def _require_working(kind: Kind, found: GpuSurvey, only: int | None) -> None:
    faults = {n: gpu.fault for n, gpu in enumerate(found.gpus) if gpu.fault and only in (None, n)}
    if found.gpus and not faults:
        return
    said = next(iter(faults.values()), found.fault)
    said = f" (torch says: {said})" if said else ""
    if (listed := os.environ.get(kind.visible)) and not found.gpus:
        said += f", and {kind.visible} is {listed}"
    if len(faults) < len(found.gpus) and only is None:
        said += f"; list the other GPUs in {kind.visible} to use those alone"
    cards = nvidia.cards() if kind is CUDA else []
    for card in cards if found.torch else []:
        if why := nvidia.diagnose(card, found.torch, found.toolkit):
            raise InputError(f"torch cannot use the {card}{said}: {why}")
    if cards or faults:
        which = f"GPU {min(faults)}" if faults else "any GPU"
        has = f"this machine has the {cards[0]}, but " if cards else ""
        raise InputError(f"{has}torch cannot use {which}{said}")
    if kind is not CUDA and shutil.which(kind.tool):
        raise InputError(
            f"this machine has {kind.tool}, but torch finds no {kind.type} device{said}: install "
            "the maker's build of torch, or its plug-in"
        )
