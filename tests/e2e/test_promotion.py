"""Only versions that pass the evaluation are served."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rollstream.log.topics import Topic
from rollstream.producers.evaluation import promotion
from rollstream.producers.evaluation.harness import NothingMeasured
from rollstream.producers.evaluation.promotion import Promoter, shortfall
from rollstream.schemas.recipe.agents import PromotionSettings
from tests.support.cli import wait_until
from tests.support.gateway import user
from tests.support.online import online_run
from tests.support.records import recipe, weights

# The test decides how each version does.
REWARD = "def reward(task, transcript):\n    return float(open('score').read())\n"


def test_what_keeps_a_version_from_promotion():
    settings = PromotionSettings(min_reward=0.3, tolerance=0.1)
    assert shortfall(0.45, 0.5, settings) is None
    assert "served version's 0.5" in shortfall(0.35, 0.5, settings)
    assert "min_reward" in shortfall(0.2, 0.1, settings)


async def test_version_0_is_scored_with_its_own_weights_after_a_failed_evaluation(monkeypatch):
    loaded, scored, faults = [0], [], [NothingMeasured("the judge is down")]

    async def measure():
        if faults:
            raise faults.pop()
        return SimpleNamespace(rows=[], of=loaded[-1])

    async def write(version, measures):
        scored.append((version, measures.of))
        return SimpleNamespace(left_out=0, score=SimpleNamespace(mean=0.5))

    harness = AsyncMock(measure=measure, **{"load.side_effect": lambda v: loaded.append(v.version)})
    control = AsyncMock(served=None, served_version=0, rollbacks=[])
    files = Mock(**{"keep_for_serving.return_value.uri": "kept"})
    monkeypatch.setattr(promotion, "fetch_promoted", AsyncMock(side_effect=lambda _, v: v))
    promoter = Promoter(recipe(), AsyncMock(), files, harness, control, AsyncMock(write=write))
    with pytest.raises(Exception, match="the judge is down"):
        await promoter._served_reward()
    await promoter._consider(weights(3))
    assert scored == [(0, 0), (3, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("in_store", [False, True])
def test_promotion_by_evaluation_and_by_hand_and_rollbacks(task, in_store):
    def train(score, verdict):
        (task / "score").write_text(str(score))
        run.rate(run.say(user("say six")), len(run.records(Topic.WEIGHTS)) % 2)
        wait_until(lambda: verdict in run.output())

    (task / "reward.py").write_text(REWARD)
    (task / "score").write_text("0.5")
    settings = [
        "gateway.serve=promoted",
        "data.eval=tasks.jsonl",
        "reward.function=reward.py:reward",
    ]
    settings += ["promotion.every=1", "train.groups_per_step=1", "train.keep_versions=2"]
    if in_store:
        (task / "store").mkdir()
        settings += ["store.uri=store", "store.snapshot_every=1"]
    with online_run(task, *settings) as run:
        wait_until(lambda: any(each.name == "evaluation" for each in run.records(Topic.METRICS)))
        train(0.4, "version 1 scores 0.4, below the served version's 0.5")
        assert run.served_version() == 0
        train(0.6, "version 2 scores 0.6, and is promoted")
        wait_until(lambda: run.served_version() == 2)
        train("nan", "version 3 is not promoted: an evaluation failed")
        train(0.1, "version 4 scores 0.1, below")
        assert run.records(Topic.TURNS)[-4].segments[-1].version == 2
        assert "no longer kept; these are: 0, 2, 3, 4" in run.cli("promote", "1", code=2)

        run.cli("promote")
        wait_until(lambda: run.served_version() == 4)
        assert "version 2 is served again" in run.cli("rollback")
        wait_until(lambda: run.served_version() == 2)
        wait_until(lambda: "version 5 is version 2 again" in run.output())
        events = run.records(Topic.WEIGHTS)
        assert events[4].checksum == events[1].checksum != events[3].checksum
        run.cli("rollback", "0")
        wait_until(lambda: run.served_version() == 0 and "is version 0 again" in run.output())
