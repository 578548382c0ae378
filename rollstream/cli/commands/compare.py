"""`rollstream compare`: several runs' figures, and the settings in which they differ."""

import json

from rollstream.cli.named_run import named_run
from rollstream.cli.tables import say_table
from rollstream.runs.compare import as_table, compare_runs


def command(runs: list[str], bootstrap: str | None, as_json: bool) -> None:
    rows = compare_runs([named_run(run, bootstrap) for run in runs])
    if as_json:
        for row in rows:
            print(json.dumps(row))
    else:
        say_table(as_table(rows))
