"""The real 135M model learns inside a real pydantic-ai agent, whose every reply is constrained."""

from pathlib import Path

import pytest

from tests.support.cli import ledger, tail

RECIPE = Path(__file__).parents[2] / "examples/typed/stock.yaml"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_it_gains_30_points_on_held_out_tasks(network):
    host = network.host("agent")
    print(host.rollstream("up", RECIPE, "run.dir=run", env={"HF_HUB_OFFLINE": "1"}).stdout)
    first, *_, last = (
        each for each in tail("control", "run", cwd=host.folder) if each["type"] == "evaluation"
    )
    assert (first["version"], last["version"]) == (0, 8)
    assert first["rows"] == last["rows"] == 96
    assert last["metrics"]["reward"]["mean"] - first["metrics"]["reward"]["mean"] >= 0.3
    assert ledger("run", cwd=host.folder)["failed_rollouts"] == {}
