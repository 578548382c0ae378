"""The terminal, TensorBoard and Python, at every step of a real run."""

import numpy as np
import pytest

import rollstream
from tests.support.cli import ledger, sabotage
from tests.support.cli import rollstream as command
from tests.support.monitor import as_printed, step_lines, watched_run
from tests.support.sink_readers import tensorboard_curves

TAGS = {
    "reward": "rollout/reward",
    "reward/digits": "rollout/reward/digits",
    "reward/letters": "rollout/reward/letters",
    "rollout/entropy": "rollout/entropy",
    "tokens_per_second": "train/tokens_per_second",
    "drops/no_signal": "drops/no_signal",
    "eval/reward": "eval/reward",
}


@pytest.mark.slow
def test_every_reader_has_the_same_number_at_every_step(tmp_path, tiny_model, on_cluster):
    run = watched_run(tmp_path, tiny_model, *on_cluster)
    rows = {row["version"]: row for row in rollstream.open_run(run.path).metrics()}
    assert list(run.lines) == [*range(1, 9)]
    for step, printed in run.lines.items():
        own = {name: rows[step][name] for name in printed}
        own |= {name: n for name, n in rows[step].items() if name.startswith("drops/") and n}
        assert {name: as_printed(own[name], printed[name]) for name in own} == printed

    curves = tensorboard_curves(run.path)
    for name, tag in TAGS.items():
        expected = [(step, np.float32(row[name])) for step, row in rows.items() if name in row]
        assert curves[tag] == expected != []

    # The steps cover all that was trained, and the dropped groups among it.
    dropped = sum(row.get("dropped", 0) for row in rows.values())
    assert 0 < dropped <= ledger("run", cwd=tmp_path)["dropped"]["no_signal"]
    assert sum(row.get("rollout/count", 0) for row in rows.values()) == 8 * (8 * 4 + dropped)
    assert "ETA" in run.output


DIES_AFTER_A_COMMIT = """
import os
from rollstream.trainer import publisher

async def report_step(log, event, report=publisher.report_step):
    if event.version in (2, 4):
        os._exit(9)
    await report(log, event)

publisher.report_step = report_step
"""


@pytest.mark.slow
def test_a_trainer_that_dies_between_a_commit_and_its_metric_leaves_no_gap(task, on_cluster):
    env = sabotage(task, "trainer", DIES_AFTER_A_COMMIT)
    output = command("up", "tiny.yaml", "train.steps=4", *on_cluster, cwd=task, env=env).stdout
    assert output.count("restarting it") == 2
    assert list(step_lines(output)) == [1, 2, 3, 4]
    rows = rollstream.open_run(task / "run").metrics()
    assert [(row["version"], "reward" in row) for row in rows] == [(n, True) for n in range(1, 5)]
