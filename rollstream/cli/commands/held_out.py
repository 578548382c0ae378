"""`rollstream held-out`: a version's held-out replies, and what changed between two versions."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from rollstream.cli.records import held_out_lines
from rollstream.cli.tables import say_next_page, say_table
from rollstream.runs import held_out
from rollstream.runs.attach import RunRef
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Estimate
from rollstream.terminal import say

Data = dict[str, Any]


def command(
    ref: RunRef,
    version: int | str | None,
    against: int | str | None,
    row: int | None,
    set_name: str | None,
    search: str,
    limit: int,
    skip: int,
    as_json: bool,
) -> None:
    if row is not None and (version, against, set_name, search) != (None, None, None, ""):
        raise InputError("--row shows one row under every version, and takes no other choice")
    among: Data = {"set_name": set_name, "search": search}
    show: Callable[[Data], None]
    if row is not None:
        ask, show = partial(held_out.row_history, row=row), _show_rows
    elif against is not None:
        ask = partial(held_out.compare, before=against, after=version, **among)
        show = _show_comparison
    else:
        ask = partial(held_out.rows, version=version, **among)
        show = _show_version
    found = ref.read(lambda run: ask(run.log, offset=skip, limit=limit))
    if as_json:
        print(json.dumps(found))
        return
    show(found)
    say_next_page(found["total"], skip, limit)


def _show_version(found: Data) -> None:
    say(f"version {found['version']}: {found['total']:,} held-out rows, the worst first")
    _show_rows(found)


def _show_rows(found: Data) -> None:
    for row in found["rows"]:
        for line in held_out_lines(row):
            say(line)


def _show_comparison(found: Data) -> None:
    say(found["summary"])
    kinds = ("rows", "fixed", "broken", "better", "worse", "unchanged")
    sets = [
        [name, *(f"{own[kind]:,}" for kind in kinds), str(Estimate(**own["difference"]))]
        for name, own in found["sets"].items()
    ]
    if sets:
        say_table([["set", *kinds, f"difference in {found['figure']}"], *sets], "  ")
    for pair in found["rows"]:
        say()
        say(f"row {pair['row']} is {pair['change']}")
        _show_rows({"rows": filter(None, (pair["before"], pair["after"]))})
