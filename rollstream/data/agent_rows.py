"""Checks the rows of an environment or of coding tasks, whose fields Rollstream itself reads."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rollstream.data.columns import Row
from rollstream.data.media import FIELD, lists_images, require_places
from rollstream.data.messages import parsed
from rollstream.data.prompts import agents_prompt
from rollstream.data.scenarios import checked_task, domain_of, has_scenario, ids_of_split
from rollstream.data.splits import Split, base_folder
from rollstream.schemas.errors import InputError, nearest, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings

Prepare = Callable[[Row], Row | None]
"""Gives a row as tickets carry it, or None for one of another split."""
TEST_LISTS = ("FAIL_TO_PASS", "PASS_TO_PASS")
_FORMS = {
    "instance_id": (r"\S.*", "text"),
    "repo": (r"\w[\w.-]*(/\w[\w.-]*)?", "a name such as owner/project"),
    "base_commit": (r"\w[\w./-]{0,200}", "a commit's id, or a tag"),
    "problem_statement": (r"(?s).*\S.*", "text"),
}


def agent_row_check(recipe: Recipe, path: Path, split: Split, data: DataSettings) -> Prepare | None:
    """The check for the rows at `path`. None for the user's own agent, which gets them unread."""
    if recipe.swe:
        return checked_issue
    if recipe.tau2:
        return _benchmark_check(recipe.tau2.domain, path, split)
    own = recipe.environment and not recipe.environment.library
    return partial(_checked_environment_row, recipe, data) if own else None


def _checked_environment_row(recipe: Recipe, data: DataSettings, row: Row) -> Row:
    row, user = checked_task(row), recipe.user
    if not has_scenario(row) and data.prompt_field not in row:
        return row  # an environment with steps needs neither, and only starting it tells
    if has_scenario(row) and user is None and row.get(data.prompt_field) is None:
        raise InputError("its user_scenario needs a simulated user: set user.url, path or script")
    if user and not user.script:
        checked_task(row, needed=("user_scenario",))
    if not has_scenario(row) or row.get(data.prompt_field) is not None:
        messages = agents_prompt(row, data)
        if recipe.model.images and lists_images(row):
            require_places(messages, len(row[FIELD]))
    return row


def _benchmark_check(domain: str | None, path: Path, split: Split) -> Prepare:
    wanted = ids_of_split(path, split.name) if split.name and path.is_file() else None
    folder = base_folder(path)

    def prepare(row: Row) -> Row | None:
        row = checked_task(row, folder, ("id", "user_scenario", "evaluation_criteria"))
        own = domain_of(row)
        if not (own or domain):
            problem = "user_scenario.instructions has no domain: set environment.tau2.domain"
            raise InputError(f"task {row['id']!r}: {problem}")
        if domain and own and not domain.startswith(own) and nearest(own, [domain]):
            problem = f"user_scenario.instructions.domain is {own!r}: did you mean {domain}?"
            raise InputError(f"task {row['id']!r}: {problem}")
        in_split = wanted is None or str(row["id"]) in wanted
        # One file may hold all domains, and `telecom-workflow` takes telecom's tasks.
        return row if in_split and (not (domain and own) or domain.startswith(own)) else None

    return prepare


def checked_issue(row: Row) -> Row:
    """Checks a row in SWE-bench's layout, and parses its lists of tests, which are JSON text."""
    try:
        for field, (pattern, form) in _FORMS.items():
            if (value := row.get(field)) is None:
                raise InputError(f"{field} is missing")
            if not (isinstance(value, str) and re.fullmatch(pattern, value)):
                raise InputError(f"{field} must be {form}, not {one_line(repr(value), 60)}")
        for field in ("test_patch", "patch", "eval_script"):
            if not isinstance(row.get(field) or "", str):
                raise InputError(f"{field} must be text")
        row = row | {field: _tests(row, field) for field in TEST_LISTS}
        if not (row["FAIL_TO_PASS"] or row.get("eval_script")):
            raise InputError("FAIL_TO_PASS names no test, and there is no eval_script")
    except InputError as error:
        name = one_line(repr(row["instance_id"]), 100) if row.get("instance_id") else "with no id"
        raise InputError(f"task {name}: {error}") from None
    return row


def _tests(row: Row, field: str) -> list[str]:
    tests = parsed(row.get(field) or [])
    if not isinstance(tests, list) or not all(isinstance(t, str) and t.strip() for t in tests):
        raise InputError(f"{field} must be a list of tests' names, or that list as JSON text")
    return tests
