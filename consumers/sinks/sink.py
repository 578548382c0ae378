"""What a sink is, the points that it is sent, and how it remembers its place."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, Self

from pydantic import ValidationError

from rollstream.log.parts import Entry
from rollstream.schemas.base import Count, Part
from rollstream.schemas.errors import InputError, to_install
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric
from rollstream.store.disk import write_atomically

_SECTIONS = {"step": "train", "evaluation": "eval"}
_MAX_VERSION = 2**53
_FILE = "sent.json"


@dataclass(frozen=True)
class Point:
    offset: int
    """Of its record. A sink knows by this what it already has."""
    version: int
    time: float
    sections: dict[str, dict[str, float]]

    def version_of(self, section: str) -> int:
        """The version on a section's axis. Rollouts belong to the one before their step."""
        return max(self.version - 1, 0) if section == "rollout" else self.version

    def named(self, section: str) -> dict[str, float]:
        return {f"{section}/{name}": value for name, value in self.sections[section].items()}


class Points:
    """Turns the records of `metrics` into points. The same log always gives the same points."""

    def __init__(self, *, with_rewards: bool) -> None:
        self._with_rewards = with_rewards
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._rollouts: defaultdict[str, float] = defaultdict(float)

    def add(self, entry: Entry) -> Point | None:
        if not isinstance(metric := entry.record, Metric):
            return None
        values = dict(metric.values)
        if metric.name == "group" and self._with_rewards:
            self._add_group(values)
        version = values.pop("version", -1)
        if metric.name not in _SECTIONS or not 0 <= version < _MAX_VERSION:
            return None
        sections = {_SECTIONS[metric.name]: values}
        if metric.name == "step" and self._rollouts:
            sections["rollout"] = self._take_means()
        return Point(entry.span.last, int(version), metric.time, sections)

    def _add_group(self, values: dict[str, float]) -> None:
        if (rollouts := values.pop("rollouts", 0)) > 0 and "reward" in values:
            for name, mean in values.items():
                if not name.startswith("rollouts/"):
                    # A role's mean covers only the rollouts in which it moved.
                    count = values.get(f"rollouts{name.removeprefix('reward')}") or rollouts
                    self._sums[name] += mean * count
                    self._rollouts[name] += count

    def _take_means(self) -> dict[str, float]:
        means = {name: total / self._rollouts[name] for name, total in self._sums.items()}
        means["count"] = self._rollouts["reward"]
        self._sums.clear()
        self._rollouts.clear()
        return means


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
    """Opens a sink by its name. Its library is imported only now."""
    try:
        module = import_module(f"{__package__}.to_{name}")
    except ModuleNotFoundError as error:
        raise InputError(f"{error}: {to_install(name)}") from None
    sink: Sink = module.open_sink(source)
    return sink


class SinkOffset(Part):
    """How far a sink's files are whole."""

    format: Literal[1] = 1
    offset: Count = 0
    """The files hold every point below this offset of `metrics`."""
    size: Count = 0
    """For a sink with one file, how many of its bytes those points fill."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise InputError(
                f"{folder / _FILE} is damaged: delete its folder to send everything again"
            ) from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / _FILE, [self.model_dump_json()])
