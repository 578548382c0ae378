"""Makes a recipe's paths absolute, so that every role finds the same files."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rollstream.config.syntax import Place, Settings
from rollstream.schemas.recipe.paths import (
    FILE_KEYS,
    FUNCTION_KEYS,
    PATH_KEYS,
    TAU2_KEY,
    for_any_set,
)
from rollstream.schemas.user_input import one_line

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(jsonl?|ndjson|gz|zip|zst|[ct]sv|txt|xlsx|parquet|arrow|safetensors)", re.IGNORECASE
)


def resolve_paths(settings: Settings, recipe_folder: Path) -> Settings:
    resolved = dict(settings)
    for name, setting in settings.items():
        if for_any_set(name) in PATH_KEYS and isinstance(setting.value, str) and setting.value:
            value = _resolve(name, setting.value, setting.place, recipe_folder)
            resolved[name] = replace(setting, value=value)
    return resolved


def _resolve(name: str, value: str, place: Place, recipe_folder: Path) -> str:
    if name == "run.dir":
        return os.path.abspath(os.path.expanduser(value))

    folders = [recipe_folder.resolve(), Path.cwd()]
    if not place.in_file:
        folders.reverse()
    if for_any_set(name) in FUNCTION_KEYS:
        file, colon, function = value.rpartition(":")
        if not colon or not (file.lower().endswith(".py") or "/" in file):
            return value
        return f"{_find(file, folders) or _refuse(name, file, place, folders)}:{function}"

    if found := _find(value, folders):
        return found
    if name == TAU2_KEY:  # looked for when it is started, so that a recipe loads without it
        return os.path.normpath(folders[0] / os.path.expanduser(value)) if "/" in value else value
    if name not in FILE_KEYS and _HUB_NAME.fullmatch(value) and not _FILE_NAME.fullmatch(value):
        return value
    return _refuse(name, value, place, folders)


def _find(path: str, folders: list[Path]) -> str | None:
    candidates = (os.path.normpath(folder / os.path.expanduser(path)) for folder in folders)
    return next(filter(os.path.exists, candidates), None)


def _refuse(name: str, path: str, place: Place, folders: list[Path]) -> NoReturn:
    problem = f"{name} names {one_line(path)}, which does not exist"
    if not os.path.isabs(os.path.expanduser(path)):
        problem += " in " + " or ".join(dict.fromkeys(map(str, folders)))
    raise place.error(problem)
