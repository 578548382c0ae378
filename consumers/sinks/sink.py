"""What a sink is, and how each is opened. A library is imported only if its sink is on."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

from rollstream.consumers.sinks.points import Point
from rollstream.schemas.errors import InputError, to_install
from rollstream.schemas.recipe import Recipe


@dataclass(frozen=True)
class Source:
    recipe: Recipe
    id: str
    """The run's name and when it began: after `--fresh` the same name is another log."""

    @property
    def folder(self) -> Path:
        return self.recipe.run.folder / "sinks"


class Sink(Protocol):
    where: str
    resume_at: int
    """When it was opened, it had every point below this offset."""

    def send(self, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...


def open_sink(name: str, source: Source) -> Sink:
    try:
        module = import_module(f"{__package__}.to_{name}")
    except ModuleNotFoundError as error:
        raise InputError(f"{error}: {to_install(name)}") from None
    sink: Sink = module.open_sink(source)
    return sink
