from collections import Counter
from dataclasses import replace

import pytest

from rollstream.log.health import Health, Process, read_health
from rollstream.log.topics import Topic
from rollstream.roles import ROLES
from rollstream.runs.progress import Reporter
from rollstream.runs.status import diagnose
from rollstream.schemas.records import Drop
from rollstream.terminal import show_event
from tests.support.records import group, recipe, sample, trajectory, weights

RECIPE = recipe(data={"train": "tasks"}, reward={"function": "reward.py:reward"})


def health(waited=0.9, drops=(), processes=None, **lag):
    step = weights(1, "abcd").model_copy(
        update={"metrics": {"seconds": 1, "waited_seconds": waited}}
    )
    everyone = {role: [Process("host:1", 1, True)] for role in ROLES} | (processes or {})
    return Health(None, everyone, dict.fromkeys(ROLES, 0) | lag, [step], Counter(drops))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (health(rollout=12), "rollouts are the bottleneck, with 12 tickets unfinished"),
        (health(waited=0, trainer=4, rollout=4), "the trainer is the bottleneck"),
        (health(masker=9, rollout=2), "the masker is the bottleneck"),
        (health(grouper=5000), "the grouper is the bottleneck"),
        (health(drops=["no_signal"] * 30), "30 of the last 34 groups, mostly as no_signal"),
        (health(processes={"masker": [Process("h:1", 40, True)]}), "the masker, which is down"),
        (health(processes={"trainer": [Process("h:1", 1, False)]}), "trainer, which is starting"),
        (health(processes={role: [] for role in ROLES}), "no role is running"),
        (
            replace(
                health(processes={"rollout": [], "masker": [], "trainer": []}), supervised=True
            ),
            "the rollout worker, masker and trainer, which are starting",
        ),
    ],
)
def test_the_bottleneck_is_named(state, words):
    assert words in diagnose(state, RECIPE).text


async def test_lag_and_health_are_read_from_the_log(log):
    for number in range(5):
        await log.write(Topic.TRAJECTORIES, trajectory(number=number))
    for name in "abc":
        await log.write(Topic.GROUPS, group(name))
    for name in "abb":
        await log.write(Topic.SAMPLES, sample(name))
    await log.report("masker", "heartbeat")
    found = await read_health(log)
    assert found.lag == {"rollout": 0, "grouper": 5, "masker": 3, "trainer": 2}
    assert [(p.alive, p.ready) for p in found.processes["masker"]] == [(True, False)]


def test_an_agents_run_that_makes_no_step_gets_the_cause_and_the_remedy(capsys):
    with_agent = recipe(data={"train": "tasks"}, agent={"command": "true"})
    drop = Drop(group="ticket-0", stage="grouper", reason="no_signal", detail="all got 0")
    stuck = replace(health(drops=["no_signal"]), steps=[], latest_drops={"no_signal": drop})
    assert "all got 0. The model must sometimes do better" in diagnose(stuck, with_agent).text
    assert "whether the agent loops" in diagnose(replace(health(), steps=[]), with_agent).text
    progress = Reporter(with_agent, show_event)
    for _ in range(with_agent.train.groups_per_step):
        progress.show(drop)
    assert not capsys.readouterr().out
    for _ in range(3):
        progress.show(drop)
    assert capsys.readouterr().out.count("`rollstream try`") == 1
