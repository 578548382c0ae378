"""Weights & Biases. Its own step must only rise, so that is the offset, and curves use `version`.

Online, the server says how far it has got. Offline, only a part that was closed is known to be
whole, so one that a crash cut short is set aside and written again.
"""

import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

# Before the import, which may already report.
os.environ["WANDB_ERROR_REPORTING"] = "false"

import wandb

from rollstream.consumers.sinks.sink import SECTIONS, Sink, SinkOffset, Source, sink_names
from rollstream.log.control import portable
from rollstream.monitor.points import Point
from rollstream.schemas.errors import InputError


def open_sink(source: Source) -> Sink:
    mode = source.recipe.sinks.wandb.mode
    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    if mode:
        settings.mode = mode
    folder = source.folder / "wandb" / source.id
    if (in_effect := wandb.setup(settings).settings.mode) == "disabled":
        raise InputError("WANDB_MODE is disabled: unset it, or set sinks.wandb.mode")
    offline = in_effect in ("offline", "dryrun")
    return _OfflineRun(source, folder) if offline else _Run(source, folder / "online")


class _Run:
    def __init__(self, source: Source, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        recipe = source.recipe
        self._run = wandb.init(
            project=recipe.sinks.wandb.project,
            entity=recipe.sinks.wandb.entity,
            name=recipe.run.name,
            id=source.id,
            resume="allow",
            dir=folder,
            config=portable(recipe),
        )
        self._run.define_metric("version")
        for section in SECTIONS:
            self._run.define_metric(f"{section}/*", step_metric="version")
        self.resume_at = self._run.step
        self.where = str(folder if self._run.offline else self._run.url)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            row = sink_names(point) | {"version": point.version}
            self._run.log(row, step=point.offset, commit=True)

    def close(self) -> None:
        self._run.finish()
        wandb.teardown()


class _OfflineRun(_Run):
    def __init__(self, source: Source, folder: Path) -> None:
        self._next = SinkOffset.read(folder).offset
        self._part = folder / f"part-{self._next:012}"
        if self._part.exists():
            self._part.rename(folder / f"cut-short-{time.time_ns()}")
        super().__init__(source, self._part)
        self.resume_at = self._next

    def send(self, points: Sequence[Point]) -> None:
        super().send(points)
        self._next = points[-1].offset + 1

    def close(self) -> None:
        super().close()
        if self._next == self.resume_at:
            shutil.rmtree(self._part)
        else:
            SinkOffset(offset=self._next).write(self._part.parent)
