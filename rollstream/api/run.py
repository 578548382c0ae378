"""`Run`: whatever a command asks of a run, from Python."""

import logging
from collections.abc import Coroutine
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from rollstream.concurrency import run_blocking
from rollstream.runs.attach import RunRef, find_folder
from rollstream.runs.status import newest_version, read_metrics, read_status, wait_for_version
from rollstream.schemas.recipe import Recipe

T = TypeVar("T")


class Run:
    """A run, live or stored."""

    def __init__(self, run: str | PathLike[str], bootstrap: str | None = None) -> None:
        name = str(Path(run).absolute() if bootstrap is None else run)
        self._ref = RunRef(name, bootstrap, logging.getLogger("rollstream").info)

    @property
    def folder(self) -> Path | None:
        return folder.path if (folder := self._ref.folder) else None

    @property
    def recipe(self) -> Recipe:
        return find_folder(self._ref.run).recipe()

    @property
    def version(self) -> int:
        return _wait(self._ref.read(newest_version))

    def metrics(self) -> list[dict[str, float]]:
        return _wait(self._ref.read(read_metrics))

    def status(self) -> dict[str, Any]:
        return _wait(self._ref.read(read_status))

    def wait_for(self, version: int) -> int:
        return _wait(self._ref.read(lambda run: wait_for_version(run, version)))

    def close(self) -> None:
        """Unloads the model of `chat`, and stops the page of `dashboard`."""


def open_run(run: str | PathLike[str], bootstrap: str | None = None) -> Run:
    return Run(find_folder(str(run)).path if bootstrap is None else run, bootstrap)


def _wait(work: Coroutine[Any, Any, T]) -> T:
    return run_blocking(work)
