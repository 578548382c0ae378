"""A run's folder: `recipe.json` for good, and `run.json` while the run is up."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollstream.cli.locks import try_lock
from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe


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
    def exists(self) -> bool:
        return (self.path / "recipe.json").exists()

    @contextmanager
    def claim(self, recipe: Recipe) -> Iterator[None]:
        """Holds the folder for one `up`."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"run.dir: cannot create {self.path}: {error.strerror}") from error
        with self._lock():
            if not self.exists:
                self.save_recipe(recipe)
            elif (name := self.recipe().run.name) != recipe.run.name:
                raise InputError(f"{self.path} holds the run {name!r}: set another run.dir")
            status = self.path / "run.json"
            status.unlink(missing_ok=True)
            try:
                yield
            finally:
                status.unlink(missing_ok=True)

    def save_recipe(self, recipe: Recipe) -> None:
        self._write("recipe.json", {"recipe": recipe.model_dump(mode="json")})

    def recipe(self) -> Recipe:
        """The resolved recipe of the latest `up`, pointed at where the folder is now."""
        if not self.exists:
            raise InputError(f"{self.path} is not a run's folder: it has no recipe.json")
        try:
            fields = self._read("recipe.json")["recipe"]
            fields["run"]["dir"] = self.path.absolute()
            return Recipe.model_validate(fields)
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{self.path / 'recipe.json'} is damaged") from error

    def publish(self, name: str, bootstrap: str, pids: dict[str, list[int]]) -> None:
        self._write("run.json", {"name": name, "bootstrap": bootstrap, "pids": pids})

    def is_up(self) -> bool:
        with try_lock(self.path / "lock", shared=True) as free:
            return not free

    async def live_bootstrap(self) -> str | None:
        """The broker's address, once a run that is up has one. None if the run is not up."""
        while self.exists and self.is_up():
            try:
                return str(self._read("run.json")["bootstrap"])
            except FileNotFoundError:
                await asyncio.sleep(0.1)
        return None

    @contextmanager
    def _lock(self) -> Iterator[None]:
        # `is_up` holds the lock for an instant, so one refusal proves nothing.
        for _ in range(5):
            with try_lock(self.path / "lock") as held:
                if held:
                    yield
                    return
            time.sleep(0.05)
        raise InputError(f"a run is already up in {self.path}: stop it, or set another run.dir")

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_text(json.dumps({"format": FORMAT} | fields, indent=2) + "\n")
        draft.replace(self.path / name)

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            fields = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        if fields.get("format") != FORMAT:
            raise InputError(f"{path} has format {fields.get('format')}, and we read {FORMAT}")
        return fields
