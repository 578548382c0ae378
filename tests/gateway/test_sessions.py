"""AReaL's protocol, as its clients speak it."""

import asyncio

import pytest

from tests.support.gateway import ADMIN, in_memory, user


async def test_a_session_from_start_to_training(gateway):
    async with gateway.http.get(f"{gateway.url}/health") as answer:
        assert (await answer.json()).items() >= {"status": "ok", "workers": 1}.items()
    session = await gateway.start_session("demo")
    assert session.keys() == {"session_id", "api_key"}
    assert session["session_id"] == "demo-0"
    key = session["api_key"]
    body = {"model": "default", "messages": [user("hi")], "metadata": {"any": "thing"}}
    assert (await gateway.post("/chat/completions", body, key))["id"].startswith("chatcmpl-")
    assert (await gateway.post("/responses", {"input": "hi"}, key))["id"].startswith("resp-")
    await gateway.rate(0.25, key, interaction_id=None)
    assert (await gateway.rate(0.75, key))["message"] == "success"
    ended = await gateway.post("/rl/end_session", key=key)
    assert ended == {"message": "success", "interaction_count": 2}
    (trajectory,) = await gateway.trajectories()
    assert (trajectory.reward, trajectory.returns()) == (0.75, [0.75, 0.75])
    await gateway.say(user("hi"), key=key, status=401)
    assert "too late" in (await gateway.rate(1, key, status=409))["detail"]


async def test_a_session_says_that_it_has_one_history(gateway):
    key = (await gateway.start_session())["api_key"]
    for name in ("first", "second"):
        await gateway.post("/responses", {"input": "hi", "conversation": name}, key)
        assert "a session has one history" in gateway.last.headers["x-rollstream-notice"]


async def test_rewards_by_turn_are_discounted_in_request_order(start):
    gateway = await start(discount=0.9)
    key = (await gateway.start_session())["api_key"]
    ids = [(await gateway.say(user(f"q{n}"), key=key))["id"] for n in range(3)]
    await gateway.rate(0.5, key, interaction_id=ids[0])
    await gateway.rate(1, key)
    await gateway.post("/rl/end_session", {}, key)
    (trajectory,) = await gateway.trajectories()
    assert trajectory.reward == 1.5
    assert trajectory.returns() == pytest.approx([1.31, 0.9, 1])


async def test_a_reward_after_the_end_still_counts(gateway):
    key = (await gateway.start_session())["api_key"]
    await gateway.say(user("hi"), key=key)
    await gateway.post("/rl/end_session", key=key)
    await gateway.rate(1, key)
    assert (await gateway.trajectories())[0].reward == 1


async def test_starting_again_keeps_a_known_key_and_replaces_an_unknown_one(gateway):
    first = await gateway.start_session(api_key="made-up")
    key = first["api_key"]
    assert key != "made-up"
    await gateway.say(user("hi"), key=key)
    await gateway.rate(1, key)
    assert await gateway.start_session(api_key=key) == {"session_id": "task-1", "api_key": key}
    assert (await gateway.trajectories())[0].reward == 1
    assert "no recorded" in (await gateway.rate(1, key, status=400))["detail"]
    await gateway.post("/rl/end_session", key=key)
    assert (await gateway.start_session(api_key=key))["api_key"] == key


async def test_sessions_that_start_together_get_ids_of_their_own(gateway):
    sessions = await asyncio.gather(*(gateway.start_session() for _ in range(8)))
    assert {each["session_id"] for each in sessions} == {f"task-{n}" for n in range(8)}


async def test_every_slot_of_a_group_is_filled_and_none_with_a_zero(start):
    gateway = await start(session_timeout=4)
    rated, failed, silent, empty, unrated = [
        (await gateway.start_session(group="g", group_size=5))["api_key"] for _ in range(5)
    ]
    await asyncio.gather(
        *(gateway.say(user("hi"), key=key) for key in (rated, failed, silent, unrated))
    )
    await gateway.rate(1, rated)
    await gateway.post("/rl/end_session", {"error": "the sandbox broke"}, failed)
    for key in (empty, unrated):
        await gateway.post("/rl/end_session", key=key)
    ends = await gateway.trajectories(5)
    assert {(each.group, each.group_size) for each in ends} == {("g", 5)}
    assert sorted(getattr(each, "reason", "rated") for each in ends) == [
        *("abandoned", "agent_error", "nothing_sampled", "rated", "unrated")
    ]


async def test_errors_have_areals_shapes(gateway):
    key = (await gateway.start_session())["api_key"]
    assert isinstance(await gateway.post("/rl/start_session", {"task_id": "t"}, key, 401), str)
    assert "not known" in await gateway.rate(1, "wrong", 401)
    assert (
        "admin key cannot"
        in (await gateway.say(user("hi"), key=ADMIN, status=401))["error"]["message"]
    )
    await gateway.say(user("hi"), key=key)
    assert "chatcmpl-0" in (await gateway.rate(1, key, 400, interaction_id="chatcmpl-0"))["detail"]
    for body in ('{"reward": NaN}', '{"reward": 1e999}', '{"reward": "good"}', "{}", "{", "[]"):
        (problem,) = (await gateway.post("/rl/set_reward", None, key, 422, data=body))["detail"]
        assert "reward" in problem["msg"] or "JSON" in problem["msg"]
    assert "response" in (await gateway.rate(1, key, 422, response="x"))["detail"][0]["msg"]
    assert "agent.remote" in (await gateway.post("/rl/next_task", status=404))["detail"]


async def test_a_rollout_of_too_many_segments_fails_with_the_cause(chat_model, monkeypatch):
    monkeypatch.setattr("rollstream.producers.gateway.finalizer.MAX_SEGMENTS", 1)
    async with in_memory(chat_model) as gateway:
        key = await gateway.start_task()
        await gateway.say(user("hi"), key=key)
        failure = await gateway.finish(key)
    assert (failure.reason, "2 segments, over 1" in failure.detail) == ("too_long", True)
