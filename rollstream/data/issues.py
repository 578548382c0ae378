"""Rows in SWE-bench's layout: a repository at a commit, an issue, and the tests of its fix."""

import json
import re

from rollstream.data.columns import Row
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

TEST_LISTS = ("FAIL_TO_PASS", "PASS_TO_PASS")
_FORMS = {
    "instance_id": (r"\S.*", "text"),
    "repo": (r"\w[\w.-]*(/\w[\w.-]*)?", "a name such as owner/project"),
    "base_commit": (r"\w[\w./-]{0,200}", "a commit's id, or a tag"),
    "problem_statement": (r"(?s).*\S.*", "text"),
}


def checked_issue(row: Row) -> Row:
    """With its lists of tests parsed: SWE-bench stores them as JSON text."""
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
    tests = row.get(field) or []
    try:
        tests = json.loads(tests) if isinstance(tests, str) else tests
    except (ValueError, RecursionError):
        tests = None
    if not isinstance(tests, list) or not all(isinstance(t, str) and t.strip() for t in tests):
        raise InputError(f"{field} must be a list of tests' names, or that list as JSON text")
    return tests
