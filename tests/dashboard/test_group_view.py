"""What the page is told of one group, without a browser."""

from contextlib import closing

import pytest

from rollstream.dashboard.group_view import group_view
from rollstream.log.topics import Topic
from rollstream.runs import group_reading
from rollstream.runs.index import TOPICS, GroupIndex
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Segment
from tests.support.records import trajectory, weights
from tests.support.rollout_logs import Script

pytestmark = pytest.mark.integration


async def test_advantages_of_roles_and_lone_rollouts_and_the_limits(log, make_recipe, monkeypatch):
    recipe = make_recipe()
    script = Script.for_log(log, recipe)
    moves = [Segment(tokens=[5], logprobs=[-1.0], version=0, role=role) for role in "xo"]
    for number, won in enumerate((1.0, -1.0)):
        game = {"segments": [Segment(tokens=[2]), *moves], "role_rewards": {"x": won, "o": -won}}
        # A producer's clock may be far ahead of the broker's.
        await script.send(trajectory("game", number, 0.0, time=4e9, **game))
    await script.send(*(trajectory(name, reward=1.0, size=1) for name in ("lone", "waiting")))
    for number, reward in enumerate((0.5, 1.0, 0.0)):
        await script.send(*(trajectory(name, number, reward, size=3) for name in ("a", "b")))
    baseline = Baseline(weight=50.0, mean=0.75, variance=0.25)
    script.put(
        Topic.WEIGHTS, weights(1, ["game", "lone"]).model_copy(update={"baseline": baseline})
    )
    await script.write(log)

    with closing(GroupIndex.for_log(log, recipe)) as index:
        for topic in TOPICS:
            async for entry in log.scan(topic):
                index.add(topic, entry)

        async def advantages(name):
            cards = (await group_view(index, log, name, "log"))["cards"]
            return [pytest.approx(each["advantages"], abs=0.01) for each in cards]

        assert await advantages("game") == [{"x": 0.707, "o": -0.707}, {"x": -0.707, "o": 0.707}]
        assert await advantages("lone") == [{"": 0.5}]
        assert await advantages("waiting") == [{}]

        monkeypatch.setattr(group_reading, "MAX_ROLLOUTS", 1)
        for order, rollout, advantage in (("worst", "a-2", -1), ("best", "a-1", 1)):
            view = await group_view(index, log, "a", order)
            ((card,), left_out) = view["cards"], view["left_out"]
            assert (card["rollout"], left_out) == (rollout, 2)
            assert card["advantages"][""] == pytest.approx(advantage, abs=0.01)
