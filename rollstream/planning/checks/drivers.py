"""Refusing to go on, on the CPU, beside a GPU that torch cannot use."""

import os
import shutil
from collections.abc import Iterable

from rollstream.model import nvidia
from rollstream.model.accelerator import CUDA, Kind, kind_for
from rollstream.planning.gpu_survey import GpuSurvey, survey
from rollstream.planning.gpus import may_have_gpus, own_index
from rollstream.roles import holds_a_model
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe


def require_usable_gpus(recipe: Recipe, roles: Iterable[str]) -> None:
    """Raises if the roles, which would run on this machine, want a GPU that torch cannot use."""
    wanted = any(holds_a_model(r, recipe) and recipe.gpus.shares[r] != 0 for r in roles)
    kind = kind_for(recipe.model.device)
    is_meant = recipe.model.device.partition(":")[0] in ("auto", kind.type)
    if not (wanted and is_meant and may_have_gpus(recipe)):
        return
    try:
        _require(kind, survey(), own_index(recipe))
    except InputError as error:
        raise InputError(f"{error}. To run on the CPU all the same, set model.device=cpu") from None


def _require(kind: Kind, found: GpuSurvey, only: int | None) -> None:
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
