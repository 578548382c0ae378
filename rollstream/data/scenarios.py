"""Tasks in τ²-bench's layout, which environments share: a user's wishes, and how to check them."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rollstream.data.columns import Row
from rollstream.schemas.errors import InputError, nearest, one_line

MAX_CHECKER_CHARS = 100_000
MAX_SPLITS_BYTES = 50_000_000
_NESTED = ("user_scenario", "evaluation_criteria", "initial_state")

_Words = Annotated[str, Field(pattern=r"\S")]


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True)


class _Action(_Shape):
    name: _Words
    arguments: dict[str, Any] = {}
    requestor: Literal["assistant", "user"] = "assistant"


class _Call(_Shape):
    env_type: Literal["assistant", "user"]
    func_name: _Words
    arguments: dict[str, Any]


class _Criteria(_Shape):
    # A misspelt `actions` would let every episode pass.
    model_config = ConfigDict(extra="forbid")

    actions: list[_Action] | None = None
    env_assertions: list[_Call] | None = None
    communicate_info: list[str] | None = None
    nl_assertions: list[str] | None = None
    reward_basis: (
        list[Literal["DB", "ENV_ASSERTION", "NL_ASSERTION", "ACTION", "COMMUNICATE"]] | None
    ) = None


class _Start(_Shape):
    initialization_data: dict[str, Any] | None = None
    initialization_actions: list[_Call] | None = None
    message_history: list[dict[str, Any]] | None = None


def _as_wishes(value: object) -> object:
    return {"reason_for_call": value} if isinstance(value, str) else value


class _Wishes(_Shape):
    domain: str | None = None
    reason_for_call: _Words
    known_info: str | None = None
    unknown_info: str | None = None
    task_instructions: str | None = None


class _Scenario(_Shape):
    persona: str | None = None
    instructions: Annotated[_Wishes, BeforeValidator(_as_wishes)]


class _Task(_Shape):
    id: _Words | int | None = None
    user_scenario: _Scenario | None = None
    evaluation_criteria: _Criteria | None = None
    initial_state: _Start | None = None
    db_path: _Words | None = None
    checker: Annotated[str, Field(max_length=MAX_CHECKER_CHARS)] | None = None


def checked_task(row: Row, folder: Path | None = None, needed: tuple[str, ...] = ()) -> Row:
    """Checks a task, parses its nested JSON text, and with `folder` makes `db_path` absolute."""
    name = "the task" if row.get("id") is None else f"task {one_line(repr(row['id']), 100)}"
    try:
        row = row | {field: _parsed(row, field) for field in _NESTED if row.get(field) is not None}
        if isinstance(text := row.get("user_scenario"), str):
            row["user_scenario"] = {"instructions": text}
        if lacking := [field for field in needed if row.get(field) is None]:
            raise InputError(f"{lacking[0]} is missing")
        _Task.model_validate(row)
        if folder and row.get("db_path"):
            row["db_path"] = _database(row["db_path"], folder)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][: 1 if first["loc"][0] == "id" else None]))
        problem = {
            "missing": "is missing",
            "extra_forbidden": "is no known field",
            "string_pattern_mismatch": "is empty",
            "model_type": "must be an object",
        }.get(first["type"], "must" + first["msg"].partition("should")[2])
        raise InputError(f"{name}: {one_line(field, 150)} {problem}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return row


def ids_of_split(tasks: Path, split: str) -> set[str]:
    """A split's task ids, which the benchmark lists in `split_tasks.json` beside `tasks.json`."""
    file = tasks.with_name(f"split_{tasks.name}")
    try:
        if file.stat().st_size > MAX_SPLITS_BYTES:
            raise ValueError(f"it is larger than {MAX_SPLITS_BYTES // 10**6} MB")
        splits = json.loads(file.read_bytes())
        if not isinstance(splits, dict) or not isinstance(splits.get(split, []), list):
            raise ValueError("it must map each split's name to a list of ids")
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"the split {split!r} needs {file}: {cause}") from None
    if split not in splits:
        meant = nearest(split, splits) or one_line(", ".join(splits))
        raise InputError(f"{file} has no split {split!r}: it has {meant}")
    return set(map(str, splits[split]))


def has_scenario(row: Row) -> bool:
    return row.get("user_scenario") is not None


def scenario_text(row: Row) -> str:
    scenario = row.get("user_scenario") or {}
    wishes = scenario.get("instructions", "")
    if isinstance(wishes, dict):
        wishes = "\n".join(wishes.get(name) or "" for name in list(_Wishes.model_fields)[1:])
    return "\n".join(filter(None, f"{scenario.get('persona') or ''}\n{wishes}".splitlines()))


def domain_of(row: Row) -> str | None:
    wishes = (row.get("user_scenario") or {}).get("instructions")
    return wishes.get("domain") if isinstance(wishes, dict) else None


def reference_actions(row: Row) -> list[dict[str, Any]] | None:
    return (row.get("evaluation_criteria") or {}).get("actions")


def facts_to_tell(row: Row) -> list[str]:
    return (row.get("evaluation_criteria") or {}).get("communicate_info") or []


def _parsed(row: Row, field: str) -> object:
    """Parses a field that holds JSON text, as in AReaL-SEA's rows and in any from a table."""
    value = row[field]
    if not isinstance(value, str) or (field == "user_scenario" and value.lstrip()[:1] != "{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{field} is text, and not valid JSON: {one_line(error)}") from None


def _database(path: str, folder: Path) -> str:
    # Not resolved, since the files of a downloaded data set are links into its cache.
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise InputError(f"db_path must lie within the task file's folder: {one_line(path)}")
    if not os.path.isfile(file := folder / path):
        raise InputError(f"db_path names {one_line(path)}, which is not in {folder}")
    return str(file.absolute())
