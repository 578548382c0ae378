"""Finding poison pills: the items that end a role each time that it works on them.

A role notes an attempt in a file of the item's own before it begins, and deletes the file when it
succeeds. What is left counts the failures, also those that were a SIGKILL. The files are only
evidence: the drop on the log is what ends a group, and a host that loses them counts again.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from rollstream.log.run_log import RunLog
from rollstream.schemas.base import MAX_DETAIL_CHARS
from rollstream.schemas.errors import BadRecord, Hung, RollstreamError, RunFailed, one_line
from rollstream.schemas.recipe import Recipe

# More than chance explains, and few enough for the default of `run.restarts`.
FAILURES, FAILURES_ALONE = 4, 2
MAX_STREAK = 8
"""So many culprits in a row stop the run. One that crashed the role counts twice."""
CULPRIT_METRIC = "culprit"

_KILLED = "it was killed, perhaps for lack of memory"
_KEPT_FILES = 4096


class Attempts:
    def __init__(self, recipe: Recipe, log: RunLog, role: str) -> None:
        self._log, self._role = log, role
        self._folder = attempts_folder(recipe, role)
        self._streak_file = self._folder / "streak"
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            files = sorted(self._folder.iterdir(), key=lambda file: file.stat().st_mtime)
            for file in files[:-_KEPT_FILES]:
                file.unlink()
        self._streak = _read(self._streak_file)

    def failures(self, item: str) -> int:
        return len(_read(self._file(item)))

    @contextmanager
    def at(
        self, *items: str, alone: bool, blames: Callable[[Exception], bool] = lambda _: True
    ) -> Iterator[None]:
        """Records an attempt at these items. `blames` says if an error may be their doing."""
        earlier = {file: _read(file) for file in map(self._file, items)}

        def note(cause: str | None) -> None:
            latest = [{"alone": alone, "cause": cause}] if cause else []
            for file, notes in earlier.items():
                _write(file, notes + latest)

        note(_KILLED)
        try:
            yield
        except BaseException as error:
            is_evidence = isinstance(error, Exception) and blames(error)
            note(_in_words(error) if is_evidence else None)
            raise
        for file in earlier:
            _write(file, [])
        if self._streak:
            self._set_streak([])

    async def verdict(self, item: str, name: str) -> BadRecord | None:
        """Why the item is to be dropped, if it is. `name` is what messages call it."""
        if not (notes := _read(self._file(item))):
            return None
        if "reason" in notes[-1]:
            return BadRecord(notes[-1]["reason"], notes[-1]["detail"])
        if len(notes) < FAILURES or sum(each["alone"] for each in notes) < FAILURES_ALONE:
            return None
        cause = f"the process ended {len(notes)} times while at work on it: {notes[-1]['cause']}"
        return await self.blame(item, name, BadRecord("crashed", cause), weight=2)

    async def blame(self, item: str, name: str, fault: BadRecord, weight: int = 1) -> BadRecord:
        """Records the verdict and tells the user. Raises RunFailed if nothing else succeeds."""
        detail = f"the {self._role} role cannot take {name}: {fault}"[:MAX_DETAIL_CHARS]
        _write(self._file(item), [{"reason": fault.reason, "detail": detail}])
        streak = self._streak + [{"weight": weight}] * bool(weight)
        if sum(each["weight"] for each in streak) >= MAX_STREAK:
            self._set_streak([])  # the user may mend the cause before resuming
            raise RunFailed(f"{len(streak)} items in a row have failed, the last {name}: {fault}")
        self._set_streak(streak)
        await self._log.report(self._role, "notice", f"dropped {name} ({fault.reason}): {fault}")
        await self._log.report(self._role, CULPRIT_METRIC)
        return BadRecord(fault.reason, detail)

    def _set_streak(self, streak: list[dict[str, Any]]) -> None:
        self._streak = streak
        _write(self._streak_file, streak)

    def _file(self, item: str) -> Path:
        return self._folder / xxhash.xxh3_128_hexdigest(f"{self._log.name}/{item}".encode())


def attempts_folder(recipe: Recipe, role: str) -> Path:
    return recipe.run.folder / "attempts" / role


def culprit_count(recipe: Recipe, role: str) -> int:
    """How many items the role has given up."""
    files = attempts_folder(recipe, role).glob("*")
    return sum("reason" in note for file in files for note in _read(file))


def may_be_item_fault(error: Exception) -> bool:
    """Whether an item may have caused the error. Outages raise our errors or the system's."""
    if isinstance(error, ExceptionGroup):
        return any(map(may_be_item_fault, error.exceptions))
    return isinstance(error, Hung) or not isinstance(error, RollstreamError | OSError)


def _in_words(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(f"{type(error).__name__}: {error}", 500)


def _read(file: Path) -> list[dict[str, Any]]:
    try:
        return list(json.loads(file.read_bytes()))
    except (OSError, ValueError):  # there is none, or a kill or a power cut has left it empty
        return []


def _write(file: Path, notes: list[dict[str, Any]]) -> None:
    with suppress(OSError):  # a role works on without a folder that it can write to
        if notes:
            file.write_text(json.dumps(notes))
        else:
            file.unlink()
