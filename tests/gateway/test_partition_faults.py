"""Several partitions of `turns` under outages, deletion, repair and the run's commands."""

import asyncio
import copy
import json
import time

import aiohttp
import pytest

from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run
from rollstream.log.repair import repair_log
from rollstream.log.retention import delete_below, plan_cut
from rollstream.log.topics import Topic
from rollstream.producers.gateway import peers, share, turn_log
from rollstream.producers.gateway.shared_routing import SharedRoute
from rollstream.schemas import wire
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.records import Bookmark
from tests.support.cli import rollstream
from tests.support.gateway import assistant, gateway_on, user
from tests.support.gateway_processes import paused
from tests.support.kafka import records
from tests.support.partitions import held, homes, session_at, until

pytestmark = pytest.mark.slow

PARTITIONS = 4


@pytest.fixture
def partitions(monkeypatch):
    monkeypatch.setattr(share, "_LINGER_SECONDS", 0)
    return PARTITIONS


async def divided(*gateways):
    await until(lambda: all(len(held(each)) == PARTITIONS // 2 for each in gateways))
    return gateways


async def sessions_everywhere(gateway):
    """A key for each partition, with one turn."""
    keys = []
    for partition in range(PARTITIONS):
        session = await gateway.start_session(group=f"ticket-{partition}", group_size=8)
        keys.append(session["api_key"])
        await gateway.say(user("hi"), key=keys[-1])
    return keys


async def go_on_and_end(gateway, keys):
    for key in keys:
        await gateway.say(user("hi"), assistant("ok"), user("on"), key=key)
        await gateway.rate(1, key)
        await gateway.post("/rl/end_session", key=key)
    sent = await gateway.trajectories(len(keys))
    assert [sum(s.sampled for s in each.segments) for each in sent] == [2] * len(keys)


async def test_a_stream_from_a_gateway_that_hangs_is_broken_off(start, monkeypatch):
    monkeypatch.setattr(peers, "_PROBE_SECONDS", 1)
    front, owner = await divided(await start(), await start())
    key = await session_at(owner, front)
    owner.engine.gate = asyncio.Semaphore(0)
    body = {"model": "m", "messages": [user("hi")], "stream": True}
    answer = await front.http.post(
        f"{front.url}/chat/completions", json=body, headers={"x-api-key": key}
    )
    monkeypatch.setattr(SharedRoute, "answer", lambda _: asyncio.Event().wait())
    with pytest.raises(aiohttp.ClientPayloadError):
        await asyncio.wait_for(answer.read(), 20)
    await front.say(user("hi"), key=key)


async def test_the_others_serve_for_a_gateway_that_alone_has_lost_the_broker(start, log):
    front, owner = await divided(await start(), await start(log_timeout=1))
    key, back = await session_at(owner, front), asyncio.Event()

    async def ends_at(wanted):
        await back.wait()
        return await log.ends_at(wanted)

    owner.context.turn_log._log = copy.copy(log)
    owner.context.turn_log._log.ends_at = ends_at
    await front.say(user("hi"), key=key, status=503)
    await until(lambda: len(held(front)) == PARTITIONS)
    await front.say(user("hi"), key=key)
    back.set()
    await divided(front, owner)
    await go_on_and_end(front, [key])


async def test_without_the_broker_each_gateway_serves_every_known_key(gateway_recipe, tmp_path):
    recipe = gateway_recipe(log_timeout=4, when_broker_down="serve")
    recipe = recipe.model_copy(update={"kafka": KafkaSettings()})
    async with (
        writable_log(recipe, tmp_path / "kafka", print) as (log, broker),
        gateway_on(recipe, log) as one,
        gateway_on(recipe, log) as two,
    ):
        await divided(one, two)
        one.key = two.key = await one.new_key("agent")
        keys = await sessions_everywhere(one)
        first = await one.post("/responses", {"model": "m", "input": "before"})
        with paused(broker.pid):
            # The second has had no request when the first finds out, and then neither has the log.
            await one.post("/rl/runaways", status=503)
            await asyncio.sleep(2)
            for each in (two, one):
                for key in (*keys, one.key):
                    await each.say(user("during"), key=key)
                    await each.say(user("during"), key=key, padding=" " * 2**18)
                await each.post("/responses", {"input": "on", "previous_response_id": first["id"]})
                assert "before" in one.prompt() + two.prompt()
                await each.say(user("during"), key="wrong", status=401)
                await each.rate(1, status=503)
        await until(lambda: not (one.context.turn_log.down or two.context.turn_log.down))
        assert (one.context.unrecorded + two.context.unrecorded) == {"broker_down": 22}
        await go_on_and_end(two, keys)


async def test_the_first_gateway_back_crowds_out_nothing_while_the_others_start(
    gateway_recipe, log, monkeypatch
):
    async with gateway_on(gateway_recipe(), log) as before:
        before.key = await before.new_key("agent")
        for number in range(8):
            await before.say(user(f"say {number}"))
        half = before.context.store.size / 2e6
    async with gateway_on(gateway_recipe(max_open_mb=half), log) as first:
        await first.context.finalizer._make_room()
        assert len(first.context.store.conversations) == 8
        monkeypatch.setattr(turn_log, "_NEW_SECONDS", 0)
        assert {each.reason for each in await first.drops(4)} == {"crowded_out"}


async def test_retention_keeps_each_partitions_open_conversations(gateway_recipe, log):
    async with gateway_on(gateway_recipe(), log) as before:
        for key in await sessions_everywhere(before):
            await before.post("/rl/end_session", {"discard": True}, key)
        keys = await sessions_everywhere(before)
    await delete_below(log, (await plan_cut(log, Bookmark(time=time.time()))).offsets)
    assert len(await homes(log)) == PARTITIONS
    async with gateway_on(gateway_recipe(), log) as after:
        await go_on_and_end(after, keys)


async def test_gateways_go_on_after_a_repair_of_each_partitions_tail(start, gateway_recipe, log):
    await begin_run(log, recipe := gateway_recipe())
    one, two = await divided(await start(), await start())
    keys = await sessions_everywhere(one)
    once = {p: end + 3 * p for p, end in (await log.ends(Topic.TURNS)).items()}
    seen = {f"turns/{partition}": end for partition, end in once.items()}
    assert "18 of turns" in (await repair_log(log, recipe, seen, leads=False))[0]
    assert await log.ends(Topic.TURNS) == once
    await go_on_and_end(two, keys[:2])
    third = await start()
    for key in keys[2:]:
        assert (await third.post("/rl/transcript", {}, key))["messages"][0] == user("hi")


async def test_rate_tail_and_forget_reach_every_partition(start, gateway_recipe, log, tmp_path):
    async def command(name, *words):
        line = name, log.name, *words, "--bootstrap", log.cluster.bootstrap
        return (await asyncio.to_thread(rollstream, *line, cwd=tmp_path)).stdout

    await begin_run(log, gateway_recipe())
    one, two = await divided(await start(), await start())
    ids = []
    for number in range(24):
        who = "ann" if number % 3 else "bob"
        ids.append((await one.post("/responses", {"input": f"{who} {number}", "user": who}))["id"])
    # These go on under a name, and so in another partition.
    for number, id in enumerate(ids[:6]):
        body = {"input": "on", "previous_response_id": id}
        ids.append(
            (await two.post("/responses", body, headers={"x-session-id": f"{number}"}))["id"]
        )
    assert len({partition for _, partition in (await homes(log)).values()}) == PARTITIONS

    lines = (await command("tail", "turns", "--json", "--from-start", "--no-follow")).splitlines()
    assert [json.loads(each)["id"] for each in lines] == ids
    assert f"gave 1 to {ids[-1]}" in await command("rate", "1")
    assert f"gave 2 to {ids[-3]}" in await command("rate", "2", "--user", "bob")
    assert [each.reward for each in await one.trajectories(2)] == [1, 2]

    assert "erased conversations: 20," in await command("forget", "--user", "ann")
    turns, sent = [await records(log, topic) for topic in (Topic.TURNS, Topic.TRAJECTORIES)]
    assert "ann" not in "".join(map(wire.to_json, turns))
    assert {each.id for each in turns if each.type == "turn"} == set(ids[::3])
    assert {each.reward for each in sent if each.type == "trajectory"} == {2}
    assert one.context.store.by_turn.keys() | two.context.store.by_turn.keys() == set(ids[::3])
