import asyncio

import pytest

from benchmarks.harness import QUICKSTART
from benchmarks.learning import greedy_accuracy
from tests.dashboard.support import warnings_ever
from tests.support.cli import first_and_last_reward, ledger, rollstream, tail


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_real_model_learns_to_add(tmp_path):
    rollstream("up", QUICKSTART, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    before, after = first_and_last_reward(tail("trajectories", "quickstart", cwd=tmp_path), 96)
    assert before < 0.35
    assert after >= 0.9
    assert max(e["metrics"]["lag_max"] for e in tail("weights", "quickstart", cwd=tmp_path)) > 0
    assert ledger("quickstart", cwd=tmp_path)["trained_twice"] == 0
    assert asyncio.run(warnings_ever(tmp_path / "runs/quickstart")) == {}
    rollstream("export", "quickstart", "model", cwd=tmp_path)
    assert greedy_accuracy(tmp_path / "model") >= 0.9
