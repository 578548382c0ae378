"""Who decides how a reply is sampled, and what is said when one is cut."""

import pytest

from tests.support.gateway import in_memory, user

ASKED = {"temperature": 0, "top_p": 0.1, "top_k": 1, "frequency_penalty": 1, "presence_penalty": 1}


def settings(sampling):
    return {name: getattr(sampling, name) for name in ASKED}


async def test_in_a_task_the_recipe_decides_and_each_difference_is_said_once(chat_model):
    async with in_memory(chat_model, rollout={"temperature": 0.7, "top_p": 0.9}) as gateway:
        key = await gateway.start_task()
        await gateway.say(user("hi"), key=key, temperature=0.7, top_p=0.9)
        assert await gateway.notices() == []
        for seed in (1, 1, 2):
            await gateway.say(user("hi"), key=key, seed=seed, **ASKED)
        assert "rollout.temperature is 0.7" in gateway.last.headers["x-rollstream-notice"]
        notices = await gateway.notices()
    used = dict(zip(ASKED, (0.7, 0.9, None, 0, 0), strict=True))
    assert list(map(settings, gateway.engine.samplings)) == [used] * 4
    assert len({each.seed for each in gateway.engine.samplings}) == 4
    assert [sum(f"'s {name} " in each for each in notices) for name in [*ASKED, "seed"]] == [1] * 6


async def test_a_session_that_is_no_task_is_served_as_asked(chat_model):
    async with in_memory(chat_model) as gateway:
        key = (await gateway.start_session(group="mine", group_size=2))["api_key"]
        await gateway.say(user("hi"), key=key, seed=5, **ASKED)
        notices = " ".join(await gateway.notices())
    (sampling,) = gateway.engine.samplings
    assert (settings(sampling), sampling.seed) == (ASKED, 5)
    assert "gateway.temperature" in notices
    assert "gateway.ignore=seed" in notices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("limit", "context", "asked", "cause"),
    [
        (5, 4096, {}, "rollout.max_new_tokens (5)"),
        (5, 4096, {"max_tokens": 5}, "rollout.max_new_tokens (5)"),
        (5, 4096, {"max_tokens": 4}, "the request's own limit"),
        (4096, 4096, {"max_total_tokens": 100}, "max_total_tokens"),
        (4096, 100, {"max_tokens": 200}, "context (100 tokens)"),
    ],
)
async def test_a_cut_is_announced_with_its_cause(chat_model, stream, limit, context, asked, cause):
    async with in_memory(chat_model, context, rollout={"max_new_tokens": limit}) as gateway:
        gateway.engine.will_say("1")
        await gateway.say(user("hi"), stream=stream, **asked)
        assert await gateway.notices() == []
        for _ in range(2):
            gateway.engine.will_say(*"1234567890" * 30)
            await gateway.say(user("hi"), stream=stream, **asked)
        (notice,) = await gateway.notices()
    assert "was cut" in notice
    assert cause in notice
    assert stream or gateway.last.headers["x-rollstream-notice"] == notice
