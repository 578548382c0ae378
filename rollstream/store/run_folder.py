"""A run's folder: `recipe.json` for good, and `run.json` while the run is up."""

import asyncio
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import make_private, require_room, write_atomically
from rollstream.store.locks import is_locked, try_lock

_MOVING = "earlier/moving"
# Any of these shows that a folder is a run's.
_RUN_NAMES = {"recipe.json", "lock", "earlier", "weights", "checkpoints", "images", "admin.key"}
# These show neither that, nor that it has another use: what is written before any of the above or
# on a role's own host, and what a new volume, Finder, git or Jupyter leaves in an empty folder.
_NEUTRAL_NAMES = {"inputs", "cache", "attempts", "turns", "ranks", "sinks", "logs"}
_NEUTRAL_NAMES |= {"lost+found", ".DS_Store", ".gitkeep", ".gitignore", ".ipynb_checkpoints"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def kafka(self) -> Path:
        return self.path / "kafka"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def inputs(self) -> Path:
        """Holds the functions and rows that a recipe in Python has given."""
        return self.path / "inputs"

    @property
    def forks(self) -> Path:
        """Holds a link to the folder of each fork."""
        return self.path / "forks"

    @property
    def earlier(self) -> list["RunFolder"]:
        """The runs that were set aside, the newest first."""
        numbered = (path for path in self.path.glob("earlier/*") if path.name.isdecimal())
        return [RunFolder(path) for path in sorted(numbered, key=lambda path: -int(path.name))]

    @property
    def exists(self) -> bool:
        return (self.path / "recipe.json").exists()

    def make(self) -> None:
        """Creates the folder with mode 700, but refuses to close a shared one with other files."""
        try:
            names = {each.name for each in self.path.glob("*")} - _NEUTRAL_NAMES
            if names and not names & _RUN_NAMES and self.path.stat().st_mode & 0o077:
                raise InputError(
                    f"run.dir: {self.path} is a shared folder that holds other files, so other "
                    "users could read the run: name a new folder inside it"
                )
            make_private(self.path)
        except OSError as error:
            raise InputError(f"run.dir: cannot create {self.path}: {error.strerror}") from error

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Locks the folder, which keeps every other `up` out."""
        require_room(self.path)
        self.make()
        # `is_up` holds the lock for an instant, so one refusal proves nothing.
        with try_lock(self.path / "lock", timeout=0.25) as held:
            if not held:
                raise InputError(
                    f"a run is already up in {self.path}: stop it, or set another run.dir"
                )
            status = self.path / "run.json"
            status.unlink(missing_ok=True)
            if (self.path / _MOVING).exists():
                self.set_aside()
            try:
                yield
            finally:
                status.unlink(missing_ok=True)

    def close_to_others(self) -> None:
        """Gives a stored run's folder mode 700 if it can: it may be another user's."""
        with suppress(OSError, InputError):
            make_private(self.path)

    def claim(self, recipe: Recipe) -> None:
        """Makes a folder that is held this run's, unless it is another's."""
        self.logs.mkdir(exist_ok=True)
        if not self.exists:
            self.save_recipe(recipe)
        elif (name := self.recipe().run.name) != recipe.run.name:
            raise InputError(f"{self.path} holds the run {name!r}: set another run.dir")

    def set_aside(self) -> Path | None:
        """Moves the run into `earlier/N`. If that is cut short, the next `hold` completes it."""
        moving = self.path / _MOVING
        if not (self.exists or moving.exists() or (self.path / "weights").exists()):
            return None
        with try_lock(self.kafka / "lock") if self.kafka.exists() else nullcontext(True) as free:
            if not free:
                raise InputError(f"another rollstream command is reading {self.path}: end it first")
            moving.mkdir(parents=True, exist_ok=True)
            stored = ("kafka", "logs", "weights", "checkpoints", "promoted", "images", "attempts")
            for name in (*stored, "ends.json", "recipe.json"):
                if (self.path / name).exists():
                    (self.path / name).rename(moving / name)
        numbered = (moving.with_name(str(number)) for number in itertools.count(1))
        return moving.rename(next(path for path in numbered if not path.exists()))

    def save_recipe(self, recipe: Recipe) -> None:
        stated = recipe.as_stated.model_dump(mode="json")
        self._write("recipe.json", {"recipe": stated, "choices": recipe.choices})

    def recipe(self) -> Recipe:
        """The resolved recipe of the latest `up`, pointed at where the folder is now."""
        if not self.exists:
            why = "it has no recipe.json, or not yet" if self.path.exists() else "it does not exist"
            runs = sorted(str(each.parent) for each in Path("runs").glob("*/recipe.json"))
            others = f". The runs here: {one_line(', '.join(runs))}" if runs else ""
            raise InputError(f"{self.path} is not a run's folder: {why}{others}")
        try:
            stored = self._read("recipe.json")
            fields = stored["recipe"]
            fields["run"]["dir"] = self.path.absolute()
            return Recipe.model_validate(fields).with_choices(stored.get("choices", {}))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path / 'recipe.json'} is damaged") from error

    def save_parent(self, parent: "RunFolder") -> None:
        self._write("parent.json", {"folder": str(parent.path.resolve())})

    def parent(self) -> "RunFolder | None":
        """The folder that a fork's parent had when the fork was made."""
        with suppress(OSError, InputError, KeyError, TypeError):
            return RunFolder(Path(self._read("parent.json")["folder"]))
        return None

    def publish(
        self, name: str, bootstrap: str, pids: dict[str, list[int]], gateway_url: str | None = None
    ) -> None:
        serving = {"gateway_url": gateway_url} if gateway_url else {}
        self._write("run.json", {"name": name, "bootstrap": bootstrap, "pids": pids} | serving)

    def gateway_url(self) -> str | None:
        """The gateway's address, once a run that is up has one."""
        with suppress(FileNotFoundError):
            return self._read("run.json").get("gateway_url")
        return None

    def is_up(self) -> bool:
        return is_locked(self.path / "lock")

    async def live_bootstrap(self) -> str | None:
        """The broker's address, once a run that is up has one. None if the run is not up."""
        while self.exists and self.is_up():
            try:
                return str(self._read("run.json")["bootstrap"])
            except FileNotFoundError:
                await asyncio.sleep(0.1)
        return None

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        write_atomically(self.path / name, [json.dumps({"format": FORMAT} | fields, indent=2)])

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            fields = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        if fields.get("format") != FORMAT:
            raise InputError(f"{path} has format {fields.get('format')}, and we read {FORMAT}")
        return fields
