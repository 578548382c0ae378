"""Learning online from few ratings that come late."""

import asyncio
from statistics import fmean

import aiohttp
import pytest

from rollstream.log.topics import Topic
from tests.support.cli import wait_until
from tests.support.online import online_run

PER_STEP, ONE_IN, LATE, STEPS = 8, 20, 20, 80


async def converse(run):
    """The id and the reward of each of one step's conversations."""

    async def one(word):
        body = {"messages": [{"role": "user", "content": f"say {word}"}]}
        async with http.post(f"{run.url}/chat/completions", json=body) as answer:
            reply = await answer.json()
        return reply["id"], sum(map(str.isdigit, reply["choices"][0]["message"]["content"])) / 6

    async with aiohttp.ClientSession(headers={"x-api-key": run.key}) as http:
        return await asyncio.gather(
            *map(one, ["one", "two", "six", "ten"] * (PER_STEP * ONE_IN // 4))
        )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_tiny_model_learns_from_one_rating_in_twenty_that_comes_twenty_versions_late(task):
    """Until a rating can be that late, versions come from equal ratings, which teach nothing."""
    settings = [
        f"train.groups_per_step={PER_STEP}",
        "train.steps=1000",
        "train.lr=1e-3",
        "masker.score=true",
    ]
    means, waiting = [], {}
    with online_run(task, *settings) as run:
        for version in range(STEPS):
            wait_until(lambda version=version: run.served_version() == version)
            replies = asyncio.run(converse(run))
            means.append(fmean(reward for _, reward in replies))
            waiting[version + LATE] = replies[:PER_STEP]
            for id, reward in waiting.pop(version, [(id, 0.2) for id, _ in replies[-PER_STEP:]]):
                run.client.post(
                    "/rl/set_reward", body={"reward": reward, "interaction_id": id}, cast_to=object
                )
        events = run.records(Topic.WEIGHTS)
    print(
        "mean reward by version:",
        [round(mean, 2) for mean in means[::5]],
        round(fmean(means[-5:]), 2),
    )
    assert len({event.checksum for event in events[:LATE]}) == 1
    assert {event.metrics["lag_mean"] for event in events[LATE:]} == {LATE}
    assert fmean(means[:LATE]) < 0.35
    assert fmean(means[-5:]) > 0.8
