"""Turns a recipe that may hold functions and rows into one that names files, like any other."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from rollstream.api.saved_functions import save_function
from rollstream.api.saved_rows import has_sets, save_rows
from rollstream.config.loading import Overrides, load_recipe
from rollstream.config.syntax import MAX_DEPTH
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import EVAL, find_key, unknown_key
from rollstream.schemas.recipe.paths import (
    DATA_KEYS,
    FUNCTION_KEYS,
    for_any_set,
    local_paths,
    with_paths,
)
from rollstream.store.run_folder import RunFolder

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
"""A YAML file, or a nested dict with the same keys."""

_UNNAMED = "unnamed-dict-recipe"
_LENGTH_KEYS = ("train.steps", "train.epochs")


@contextmanager
def passing_recipe(source: RecipeSource, overrides: Overrides = ()) -> Iterator[Recipe]:
    """The recipe, with its functions and rows in a temporary folder."""
    with TemporaryDirectory() as passing:
        yield _load(source, overrides, Path(passing))


def lasting_recipe(source: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """The recipe, with its functions and rows in `inputs/` of the run's folder.

    Their names follow their content, so nothing that an earlier start has used is ever lost.
    """
    with TemporaryDirectory() as passing:
        recipe = _load(source, overrides, Path(passing))
        folder = RunFolder(recipe.run.folder)
        for file in Path(passing).iterdir():
            folder.make()
            folder.inputs.mkdir(exist_ok=True)
            draft = shutil.move(file, folder.inputs / f".{os.getpid()}")  # a role may be reading
            os.replace(draft, folder.inputs / file.name)
    saved = {key: path for key, path in local_paths(recipe).items() if str(path.parent) == passing}
    return with_paths(recipe, {key: folder.inputs / path.name for key, path in saved.items()})


def with_saved(value: Any, folder: Path, key: str = "") -> Any:
    """A recipe or overrides, with the name of a file in `folder` for each function and rows."""
    is_plain = value is None or isinstance(value, str | os.PathLike | int | float)
    if not is_plain and for_any_set(key) in DATA_KEYS and not (key == EVAL and has_sets(value)):
        if find_key(key) is None:  # the key is a part of the file's name
            raise InputError(unknown_key(key))
        return save_rows(key, value, folder)
    if isinstance(value, Mapping) and key.count(".") < MAX_DEPTH:
        return {
            name: with_saved(each, folder, f"{key}.{name}".lstrip("."))
            for name, each in value.items()
        }
    if not is_plain and for_any_set(key) in FUNCTION_KEYS:
        return save_function(key, value, folder)
    if callable(value) and f"{key}.function" in FUNCTION_KEYS:
        raise InputError(f"{key} is a block: give the function as {key}.function")
    return value


def _load(source: RecipeSource, overrides: Overrides, folder: Path) -> Recipe:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"a recipe is a YAML file or a dict, not a {type(source).__name__}")
    name = _UNNAMED if isinstance(source, Mapping) else None
    source, overrides = with_saved(source, folder), with_saved(overrides or (), folder)
    recipe = load_recipe(source, overrides, name=name)
    if recipe.run.name == _UNNAMED:
        return load_recipe(source, overrides, name=_name_of(recipe, folder))
    return recipe


def _name_of(recipe: Recipe, inputs: Path) -> str:
    """The model's name and a digest of the settings: only the same call resumes a run."""
    if recipe.run.dir and (folder := RunFolder(recipe.run.folder)).exists:
        return folder.recipe().run.name
    text = json.dumps(
        [*_stated(recipe.model_dump(exclude_unset=True)), recipe.run.dir], default=str
    )
    for place in (inputs, Path.cwd()):
        text = text.replace(json.dumps(f"{place}{os.sep}")[:-1], '"')
    model = re.sub(r"\W+", "-", Path(recipe.model.path).name)[:60]
    return f"{model}-{xxhash.xxh3_64_hexdigest(text.encode())[:8]}"


def _stated(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The settings that say what is learned, and not where or for how long."""
    for name, value in sorted(block.items()):
        if prefix + name in _LENGTH_KEYS or ((key := find_key(prefix + name)) and key.per_host):
            continue
        if isinstance(value, dict):
            yield from _stated(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
