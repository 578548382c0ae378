"""A whole run with named held-out sets, and the commands that read its rows."""

import json
import re

import pytest

from tests.support.cli import rollstream

pytestmark = pytest.mark.slow


def test_each_set_is_in_the_terminal_and_its_replies_are_on_the_log(task):
    (task / "long.jsonl").write_text(json.dumps({"prompt": "say seventeen"}))
    sets = "data.eval={short: tasks.jsonl, long: long.jsonl}"
    settings = [sets, "eval.every=2", "train.steps=4", "run.dir=run"]
    said = rollstream("up", "tiny.yaml", *settings, cwd=task).stdout
    against = r"reward .*; against version 0: \d fixed, \d broken.* \(\S+ to \S+\)"
    assert re.search(rf"\] version 4 on 5 held-out rows: {against}.* the best", said, re.MULTILINE)
    assert re.search(rf"^  short, 4 rows: {against}$", said, re.MULTILINE)
    assert re.search("the best is version [1-4]: held-out|no trained version beat version 0", said)

    shown = rollstream("tail", "run", "held_out", cwd=task).stdout
    assert re.search(r"v4 row 0  long/long.jsonl:1 .*\n  user: say seventeen\n", shown)
    assert "seventeen" not in rollstream("tail", "run", "tasks", "--from-start", cwd=task).stdout
