"""The machine that `check` or `up` runs on. Importing this does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import psutil

from rollstream.model.accelerator import kind_for
from rollstream.planning.gpu_survey import survey
from rollstream.planning.gpus import may_have_gpus, own_index, visible_gpus
from rollstream.planning.memory.need import DEVICE_CONTEXT
from rollstream.processes.limits import container_limit
from rollstream.roles import holds_a_model, local_roles
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder


@dataclass(frozen=True)
class Machine:
    memory: float
    gpu_memory: float | None = None
    """Of its smallest GPU, if models would run on one."""
    gpu_taken: Mapping[str, float] = field(default_factory=dict)
    """What other programs hold, by the GPU's name, or by its index where none are placed."""

    @classmethod
    def here(cls, recipe: Recipe) -> Self:
        memory = min(psutil.virtual_memory().total, container_limit())
        has_models = any(holds_a_model(role, recipe) for role in local_roles(recipe))
        if not (has_models and may_have_gpus(recipe)):
            return cls(memory)
        found, only = survey(), own_index(recipe)
        gpus = [gpu for index, gpu in enumerate(found.gpus) if only in (None, index)]
        # Apple's GPU is of none of these kinds. It uses the host's memory, as a CPU does.
        if not gpus or found.type != kind_for(found.type or "").type:
            return cls(memory)
        folder = RunFolder(recipe.run.folder)
        is_ours = folder.exists and folder.is_up()
        names = visible_gpus(recipe) or map(str, range(len(found.gpus)))
        taken = {
            name: gpu.used - DEVICE_CONTEXT
            for name, gpu in zip(names, found.gpus, strict=False)
            if gpu.used > DEVICE_CONTEXT and not is_ours
        }
        return cls(memory, min(gpu.memory for gpu in gpus), taken)
