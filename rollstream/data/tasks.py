"""Loads the tasks that a recipe names, and checks every row before the run starts."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollstream.data import limits
from rollstream.data.folders import training_files
from rollstream.data.hub import read_hub_rows
from rollstream.data.json_files import read_rows
from rollstream.data.prompts import prompt_problem
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Task
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_data import DataSettings
from rollstream.schemas.user_input import deeper_than, one_line

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def training_tasks(recipe: Recipe) -> list[Task]:
    """An agent is handed the whole row, which need not have a prompt."""
    return load_tasks(recipe.data, prompted=recipe.agent is None) if recipe.data.train else []


def evaluation_tasks(recipe: Recipe) -> list[Task]:
    settings = recipe.data.model_copy(update={"train": recipe.data.eval})
    return load_tasks(settings) if recipe.data.eval else []


def load_tasks(settings: DataSettings, *, prompted: bool = True) -> list[Task]:
    if settings.train is None:
        raise InputError("data.train is not set, so there are no tasks")
    tasks: list[Task] = []
    total_bytes = 0
    for row, source in _read(settings.train, settings.subset):
        if not isinstance(row, dict):
            raise InputError(f"{source}: a row must be a JSON object, not {one_line(row, 60)}")
        total_bytes += _size(row, source)
        _check_fields(row, source, settings, prompted)
        tasks.append(Task(row=row, source=source))
        if total_bytes > limits.MAX_DATA_BYTES:
            raise InputError(f"{settings.train}: {limits.DATA_TOO_LARGE}")
        if len(tasks) > limits.MAX_ROWS:
            raise InputError(f"{settings.train} has more than {limits.MAX_ROWS:,} rows")
    if not tasks:
        raise InputError(f"{settings.train} has no rows")
    return tasks


def _read(train: str, subset: str | None) -> Iterator[tuple[object, str]]:
    path = Path(train)
    if os.path.isdir(path):
        files = {name: path / name for name in training_files(path)}
    elif os.path.exists(path) or path.is_absolute():
        files = {path.name: path}
    else:
        yield from read_hub_rows(train, subset)
        return
    if sum(map(os.path.getsize, filter(os.path.isfile, files.values()))) > limits.MAX_DATA_BYTES:
        raise InputError(f"{train}: {limits.DATA_TOO_LARGE}")
    for name, file in files.items():
        yield from read_rows(file, one_line(name))


def _size(row: dict[str, Any], source: str) -> int:
    """The row's size as JSON, which is how it travels in a ticket."""
    try:
        encoded = _encode(row).encode()
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{source}: {_why_not_json(row)}") from None
    if len(encoded) > limits.MAX_ROW_BYTES:
        raise InputError(f"{source}: {limits.ROW_TOO_LARGE}")
    may_be_deep = encoded.count(b"[") + encoded.count(b"{") > limits.MAX_ROW_DEPTH
    if may_be_deep and deeper_than(row, limits.MAX_ROW_DEPTH):
        raise InputError(f"{source}: {limits.ROW_TOO_DEEP}")
    return len(encoded)


def _why_not_json(row: dict[str, Any]) -> str:
    for field, value in row.items():
        try:
            _encode({field: value}).encode()
        except UnicodeError:
            return f"the field {field!r} is not valid Unicode: save the file as UTF-8"
        except ValueError:
            return f"the field {field!r} holds NaN or infinity, which JSON does not have: use null"
        except TypeError as error:
            return f"the field {field!r} cannot travel as JSON: {error}"
        except RecursionError:
            break
    return limits.ROW_TOO_DEEP


def _check_fields(row: dict[str, Any], source: str, settings: DataSettings, prompted: bool) -> None:
    for field in (*[settings.prompt_field] * prompted, *settings.fields):
        if row.get(field) is None:
            key = "data.prompt_field" if field == settings.prompt_field else "data.fields"
            what = "has null in the field" if field in row else "has no field"
            present = one_line(", ".join(map(repr, row))) or "none"
            raise InputError(f"{source}: the row {what} {field!r} ({key}); its fields: {present}")
    if prompted and (problem := prompt_problem(row[settings.prompt_field])):
        raise InputError(f"{source}: the field {settings.prompt_field!r} {problem}")
