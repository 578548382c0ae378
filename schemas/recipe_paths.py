"""Makes a recipe's paths absolute, so that every role finds the same files."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rollstream.schemas.recipe_syntax import Place, Settings
from rollstream.schemas.user_input import one_line

_FILES = (
    *("model.chat_template", "agent.dir", "kafka.ca_file", "kafka.cert_file", "kafka.key_file"),
    *("swe.repos", "swe.environments", "synth.steer"),
)
_SPEAKERS = ("user", "judge", "synth.writer", "synth.agent")
_FILES_OR_HUB_NAMES = (
    *("model.path", "reference.path", "teacher.path", "critic.path", "reward.model"),
    *("data.train", "data.eval", "data.mix.*.path", "data.mix.*.eval"),
    *(f"{block}.path" for block in _SPEAKERS),
)
_FUNCTIONS = (
    "rollout.engine",
    "reward.function",
    "data.mix.*.reward",
    "advantage.function",
    "loss.function",
    "loss.mask_function",
    "agent.function",
    "reward.group",
    "environment.function",
    "environment.check",
    *(f"{block}.script" for block in _SPEAKERS),
    "gateway.redact",
    "kafka.token_function",
)
_TAU2 = "environment.tau2.python"
_PATHS = ("run.dir", _TAU2, *_FILES, *_FILES_OR_HUB_NAMES, *_FUNCTIONS)
_SET_NAME = re.compile(r"(?<=^data\.mix\.)[^.]+")
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(jsonl?|ndjson|gz|zip|zst|[ct]sv|txt|xlsx|parquet|arrow|safetensors)", re.IGNORECASE
)


def resolve_paths(settings: Settings, recipe_folder: Path) -> Settings:
    resolved = dict(settings)
    for name, setting in settings.items():
        if _for_any_set(name) in _PATHS and isinstance(setting.value, str) and setting.value:
            value = _resolve(name, setting.value, setting.place, recipe_folder)
            resolved[name] = replace(setting, value=value)
    return resolved


def split_path(name: str, value: str) -> tuple[str, str] | None:
    """A resolved key's path and what follows it, such as `:reward`. None if it names no input."""
    is_input = name == "store.uri" or (name != "run.dir" and _for_any_set(name) in _PATHS)
    if not (is_input and os.path.isabs(value)):
        return None
    file, colon, function = value.rpartition(":")
    return (file, colon + function) if colon and _for_any_set(name) in _FUNCTIONS else (value, "")


def _for_any_set(name: str) -> str:
    return _SET_NAME.sub("*", name)


def _resolve(name: str, value: str, place: Place, recipe_folder: Path) -> str:
    if name == "run.dir":
        return os.path.abspath(os.path.expanduser(value))

    folders = [recipe_folder.resolve(), Path.cwd()]
    if not place.in_file:
        folders.reverse()
    if _for_any_set(name) in _FUNCTIONS:
        file, colon, function = value.rpartition(":")
        if not colon or not (file.lower().endswith(".py") or "/" in file):
            return value
        return f"{_find(file, folders) or _refuse(name, file, place, folders)}:{function}"

    if found := _find(value, folders):
        return found
    if name == _TAU2:  # looked for when it is started, so that a recipe loads without it
        return os.path.normpath(folders[0] / os.path.expanduser(value)) if "/" in value else value
    if name not in _FILES and _HUB_NAME.fullmatch(value) and not _FILE_NAME.fullmatch(value):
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
