"""The learning rate over a run."""

import math
from typing import NamedTuple, Self

from rollstream.schemas.events import Extent
from rollstream.schemas.recipe import TrainSettings


class Course(NamedTuple):
    """How far a run is, in steps."""

    done: float
    total: int

    @classmethod
    def of(cls, version: int, floor: int, settings: TrainSettings, extent: Extent | None) -> Self:
        """Dropped groups use up an epoch without making a step, so closed tickets count too."""
        steps = math.ceil(extent.tickets / settings.groups_per_step) if extent else None
        if steps is None or steps > settings.steps:
            return cls(version, settings.steps)
        return cls(max(version, floor / settings.groups_per_step), steps)


def lr_share(done: float, total: int, settings: TrainSettings) -> float:
    """The share of `train.lr` for the step that follows `done` of `total`."""
    warmup = math.ceil(settings.warmup * total)
    if done < warmup:
        return min((done + 1) / warmup, 1)  # from above 0, so that no batch is wasted
    if settings.lr_schedule == "constant":
        return 1.0
    progress = min((done - warmup) / max(total - warmup, 1), 1)
    cosine = settings.lr_schedule == "cosine"
    left = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
