"""The recipes in examples/alignment, with their real model, on the awkward rows of hh-rlhf."""

import gzip
import math
from pathlib import Path

import pytest

from tests.support.cli import ledger, rollstream, tail

EXAMPLES = Path(__file__).parents[2] / "examples/alignment"
ONE_ANSWER_IS_EMPTY = [86, 516, 925, 1103]
DIFFER_BEFORE_THE_LAST_TURN = [1254, 1688, 1950, 1952, 2036]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "reward_model", "dpo"])
def test_rows_that_differ_early_are_trained_and_empty_ones_counted(
    name, shared, tmp_path, on_cluster
):
    with gzip.open(shared("data/hh-rlhf/harmless-base-test.jsonl.gz")) as file:
        rows = file.readlines()
    awkward = [rows[number] for number in ONE_ANSWER_IS_EMPTY + DIFFER_BEFORE_THE_LAST_TURN]
    (tmp_path / "awkward.jsonl").write_bytes(b"".join(awkward))
    options = ["data.train=awkward.jsonl", "data.holdout=null", "data.max_tokens=1024", *on_cluster]
    rollstream("up", EXAMPLES / f"{name}.yaml", *options, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})

    counts = ledger("run", cwd=tmp_path)
    assert (counts["trained"], counts["dropped"], counts["open"]) == (5, {"empty": 4}, 0)
    (step,) = [event["metrics"] for event in tail("weights", "run", cwd=tmp_path)]
    assert 0 < step["grad_norm"] < math.inf
    if name != "sft":
        assert step["loss"] == pytest.approx(math.log(2), abs=1e-5)
