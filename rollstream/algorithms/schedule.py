"""The learning rate over a run."""

import math

from rollstream.schemas.recipe.training import TrainSettings
from rollstream.schemas.records import Extent, Progress


def progress_at(
    version: int, closed: int, settings: TrainSettings, extent: Extent | None
) -> Progress:
    """How far the run is: by steps or by closed tickets, whichever is nearer its end.

    Versions say nothing about epochs: drops, rollbacks and a new batch size all part the two.
    """
    candidates = [Progress(done=version, total=settings.steps)]
    if extent:
        size = settings.groups_per_step
        total = math.ceil(extent.tickets / size)
        candidates.append(Progress(done=min(closed // size, total - 1), total=total))
    return max(candidates, key=lambda each: (each.done / each.total, -each.total))


def lr_scale(done: int, total: int, settings: TrainSettings) -> float:
    """The share of `train.lr` for the step that follows `done` of `total`."""
    warmup = math.ceil(settings.warmup * total)
    if done < warmup:
        return (done + 1) / warmup  # from above 0, so that no batch is wasted
    if settings.lr_schedule == "constant":
        return 1.0
    progress = min((done - warmup) / max(total - warmup, 1), 1)
    cosine = settings.lr_schedule == "cosine"
    left = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
