"""Tells from their names which files of a folder, or splits on the hub, are meant."""

import re
from dataclasses import dataclass

_TRAIN = {"train", "training", "trainset"}
_VALIDATION = {"val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"}
_TEST = {"test", "tests", "testing", "testset"}


@dataclass(frozen=True)
class Split:
    name: str | None
    """As the recipe gives it."""
    held_out: bool

    @property
    def key(self) -> str:
        return "data.eval_split" if self.held_out else "data.split"

    def among(self, names: list[str]) -> list[str]:
        if self.name:
            return [name for name in names if _words(self.name) <= _words(name)]
        # Validation comes first, since a run picks its best version by these rows.
        if self.held_out and (found := _named(names, _VALIDATION) or _named(names, _TEST)):
            return found
        others = [name for name in names if not _words(name) & (_VALIDATION | _TEST)]
        return _named(others, _TRAIN) or others


def _named(names: list[str], words: set[str]) -> list[str]:
    return [name for name in names if _words(name) & words]


def _words(name: str) -> set[str]:
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+", name)
    return {word.lower() for word in found}
