"""Following a stored recipe's paths when their folder has been renamed or moved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollstream.schemas.recipe.paths import split_path
from rollstream.schemas.recipe.recipe import Recipe


class Move(NamedTuple):
    old: Path
    new: Path

    @classmethod
    def between(cls, old: Path, new: Path) -> "Move":
        """Of the folders in which the two paths begin to differ."""
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        return cls(old, new)

    def of(self, path: Path) -> Path:
        return self.new / path.relative_to(self.old) if path.is_relative_to(self.old) else path


def local_paths(recipe: Recipe) -> dict[str, Path]:
    """By key, each file or folder that the recipe reads."""
    found = {}

    def walk(block: dict[str, Any], prefix: str) -> None:
        for name, value in block.items():
            if isinstance(value, dict):
                walk(value, f"{prefix}{name}.")
            elif isinstance(value, str) and (parts := split_path(prefix + name, value)):
                found[prefix + name] = Path(parts[0])

    walk(recipe.model_dump(), "")
    return found


def with_paths(recipe: Recipe, paths: Mapping[str, Path]) -> Recipe:
    def changed(block: Any, names: list[str], key: str) -> Any:
        if not names:
            parts = split_path(key, block)
            assert parts is not None
            return f"{paths[key]}{parts[1]}"
        name, *rest = names
        if isinstance(block, dict):
            return block | {name: changed(block[name], rest, key)}
        return block.model_copy(update={name: changed(getattr(block, name), rest, key)})

    for key in paths:
        recipe = changed(recipe, key.split("."), key)
    return recipe


def moved_like(was: Recipe, now: Recipe) -> Recipe:
    """An earlier recipe of a run, with the places that a later one shows its files to have now.

    The model is the same in all of a run's recipes, so its path always follows.
    """
    old, new = local_paths(was), local_paths(now)
    differing = [key for key in old if new.get(key, old[key]) != old[key]]
    moves = [
        Move.between(old[key], new[key])
        for key in differing
        if key == "model.path" or (old[key].name == new[key].name and not os.path.exists(old[key]))
    ]
    paths = {}
    for key, path in old.items():
        for target in (move.of(path) for move in moves):
            if target == new.get(key) or (os.path.exists(target) and not os.path.exists(path)):
                paths[key] = target
                break
    return with_paths(was, paths)
