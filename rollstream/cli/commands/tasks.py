"""`rollstream tasks`: which tasks are solved, and how one task's replies have changed."""

import json
from typing import Any

from rollstream.cli.tables import say_next_page, say_table
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.tasks import TaskReport
from rollstream.schemas.errors import InputError
from rollstream.terminal import clip, say

Data = dict[str, Any]
_TITLE_CHARS, _REPLY_CHARS, _POINTS = 60, 300, 6


def command(
    ref: RunRef,
    task: str | None,
    status: str | None,
    search: str,
    set_name: str | None,
    role: str | None,
    limit: int,
    skip: int,
    as_json: bool,
) -> None:
    if task is not None and (status or search or set_name):
        raise InputError("--solved, --search and --set choose among tasks: leave them or TASK out")

    async def ask(run: AttachedRun) -> Data:
        async with TaskReport.read(run) as report:
            if task is not None:
                return await report.replies(task, role=role, offset=skip, limit=limit)
            return await report.find(
                status=status, search=search, set_name=set_name, role=role, offset=skip, limit=limit
            )

    found = ref.read(ask)
    if as_json:
        print(json.dumps(found))
        return
    (_show_tasks if task is None else _show_replies)(found)
    say_next_page(found["total"], skip, limit)


def _show_tasks(found: Data) -> None:
    counts = found["counts"]
    say(
        f"{sum(counts.values()):,} tasks: {counts['never']:,} never solved, "
        f"{counts['sometimes']:,} sometimes, {counts['always']:,} always"
        + (f", {counts['unscored']:,} with no reward" if counts["unscored"] else "")
        + f" (solved is a reward of {found['solved_at']:g} or more)"
    )
    if found["trimmed"]:
        say("the oldest rollouts are deleted from the log, and are not counted")
    if found["over_time"]:
        say(f"pass rate: {_over_time(found['over_time'])}")
    if found["tasks"]:
        say_table([["id", "passed", "first", "last", "failed", "task"], *map(_row, found["tasks"])])


def _row(task: Data) -> list[str]:
    rates = (_percent(task[name]) for name in ("first_rate", "last_rate"))
    title = task["title"][: _TITLE_CHARS - 1] + "…" * (len(task["title"]) >= _TITLE_CHARS)
    return [task["id"], f"{task['passed']}/{task['rollouts']}", *rates, str(task["failed"]), title]


def _over_time(points: list[Data]) -> str:
    """Joins neighbouring points until a line has room for them."""
    size, parts = -(-len(points) // _POINTS), []
    for own in (points[first : first + size] for first in range(0, len(points), size)):
        first, last = own[0]["version"], own[-1]["last_version"]
        passed, rollouts = (sum(each[name] for each in own) for name in ("passed", "rollouts"))
        versions = f"v{first}" if first == last else f"v{first}-{last}"
        parts.append(f"{versions} {_percent(passed / rollouts if rollouts else None)}")
    return ", ".join(parts)


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0%}"


def _show_replies(found: Data) -> None:
    task = found["task"]
    say(f"{task['source'] or task['id']}: {task['passed']:,} of {task['rollouts']:,} passed")
    for line in task["text"].splitlines():
        say(f"  {line}")
    for group in found["groups"]:
        outcome = f"trained in {group['trained_in']}" if group["trained_in"] else group["outcome"]
        version = "" if group["version"] is None else f"version {group['version']}, "
        say(
            f"{version}{group['group']}: {group['passed']} of {group['rollouts']} passed, {outcome}"
        )
        if group["missing"]:
            say(f"  ({group['missing']})")
        for reply in group["replies"]:
            reward = "failed" if reply["failure"] else f"{reply['reward']:.2f}"
            text = f"{reply['failure']}: {reply['error']}" if reply["failure"] else reply["text"]
            say(f"  {reward:>6}  {reply['count']}x  {clip(text, _REPLY_CHARS)}")
