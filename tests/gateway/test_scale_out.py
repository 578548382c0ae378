"""Gateways in processes of their own: what each reads, and one that dies or hangs."""

import asyncio
import itertools
import os
import random
import signal
from collections import defaultdict

import aiohttp
import pytest

from rollstream.log.positions import open_conversations_from
from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.schemas.conversations import IDEMPOTENCY_HEADER
from tests.support.gateway import ADMIN, user
from tests.support.gateway_processes import gateway_processes, paused
from tests.support.kafka import open_log, records, wait_for_records

pytestmark = pytest.mark.slow

PARTITIONS, CONVERSATIONS = 12, 400
KINDS = ("history", "name", "session", "previous")


class Balancer:
    """Sends each request to any gateway, and tries again as a client would."""

    def __init__(self, http, urls):
        self.http, self.urls, self.retries = http, list(urls), 0
        self._calls, self._random = itertools.count(), random.Random(0)

    async def post(self, path, key, **body):
        headers = {"authorization": f"Bearer {key}", IDEMPOTENCY_HEADER: str(next(self._calls))}
        while True:
            try:
                url = self._random.choice(self.urls) + path
                async with self.http.post(url, json=body, headers=headers) as answer:
                    if answer.status != 503:
                        assert answer.ok, await answer.text()
                        return await answer.json()
            except aiohttp.ClientError:
                pass
            self.retries += 1
            await asyncio.sleep(0.05)

    async def health(self, url):
        async with self.http.get(
            f"{url}/health", headers={"authorization": f"Bearer {ADMIN}"}
        ) as answer:
            return await answer.json()

    async def wait_until_divided(self):
        even = [PARTITIONS // len(self.urls)] * len(self.urls)
        async with asyncio.timeout(90):
            while True:
                shares = [(await self.health(url))["partitions"] for url in self.urls]
                if list(map(len, shares)) == even and len(set().union(*shares)) == PARTITIONS:
                    return
                await asyncio.sleep(0.2)


class Talk:
    def __init__(self, balancer, key, number):
        self.post, self.key, self.number = balancer.post, key, number
        self.kind, self.history, self.ids = KINDS[number % len(KINDS)], [], []

    async def say(self, turns):
        if self.kind == "session" and not self.ids:
            self.key = (await self.post("/rl/start_session", ADMIN, task_id="same"))["api_key"]
        for _ in range(turns):
            self.history.append(user(f"{self.number} {len(self.ids)}"))
            if self.kind == "previous":
                previous = {"previous_response_id": self.ids[-1]} if self.ids else {}
                body = {"input": self.history[-1:]} | previous
                reply = await self.post("/responses", self.key, model="m", **body)
            else:
                name = {"conversation_id": str(self.number)} if self.kind == "name" else {}
                body = {"messages": self.history, "metadata": name}
                reply = await self.post("/chat/completions", self.key, model="m", **body)
                self.history.append(reply["choices"][0]["message"])
            self.ids.append(reply["id"])

    async def rate(self):
        by_name = self.kind == "name"
        target = (
            {"conversation_id": str(self.number)} if by_name else {"interaction_id": self.ids[-1]}
        )
        await self.post("/rl/set_reward", self.key, reward=self.number, **target)
        if self.kind == "session":
            await self.post("/rl/end_session", self.key)


async def test_each_reads_a_quarter_and_no_conversation_is_split_or_lost_when_one_is_killed(
    gateway_recipe,
):
    recipe = gateway_recipe(partitions=PARTITIONS, settle=3)
    async with (
        open_log(recipe) as log,
        gateway_processes(recipe, 4) as pids,
        aiohttp.ClientSession() as http,
    ):
        balancer = Balancer(http, pids)
        await balancer.wait_until_divided()
        key = (await balancer.post("/rl/create_key", ADMIN, name="one for all"))["api_key"]
        talks = [Talk(balancer, key, number) for number in range(CONVERSATIONS)]
        await asyncio.gather(*(each.say(2) for each in talks))

        read = [(await balancer.health(url))["turn_bytes"] for url in pids]
        async with log.reader(Topic.TURNS, await log.starts(Topic.TURNS)) as reader:
            messages = reader.messages_until(await log.ends(Topic.TURNS))
            total = sum([len(message.value) async for message in messages])
        print("shares of the bytes:", [round(each / total, 3) for each in read])
        assert sum(read) >= total and max(read) <= 0.35 * total

        # The victim dies with ratings that have not settled, and with requests under way.
        rated, going_on = talks[:60], talks[60:]
        await asyncio.gather(*(each.rate() for each in rated))
        talking = [asyncio.create_task(each.say(2)) for each in going_on]
        assert (await asyncio.wait(talking, return_when=asyncio.FIRST_COMPLETED))[1]
        os.kill(pids[victim := balancer.urls[0]], signal.SIGKILL)
        await asyncio.gather(*talking)
        assert balancer.retries
        balancer.urls.remove(victim)
        await asyncio.gather(*(each.rate() for each in going_on))

        sent = await wait_for_records(
            log, Topic.TRAJECTORIES, lambda all: len({e.reward for e in all}) == CONVERSATIONS
        )
        homes = {t.id: t.conversation for t in await records(log, Topic.TURNS) if t.type == "turn"}
        trained = defaultdict(set)
        for each in sent:
            trained[each.reward].add((each.rollout, sum(s.sampled for s in each.segments)))
        for talk in talks:
            (conversation,) = {homes[id] for id in talk.ids}
            assert trained[talk.number] == {(conversation, len(talk.ids))}, talk.kind
        assert len(set(homes.values())) == CONVERSATIONS
        await balancer.wait_until_divided()


@pytest.mark.parametrize("partitions", [1, PARTITIONS])
async def test_one_that_hangs_while_old_turns_are_deleted_wakes_and_repeats_nothing(
    gateway_recipe, log, partitions
):
    recipe = gateway_recipe(settle=2, rating_window=12)
    async with gateway_processes(recipe, 2) as pids, aiohttp.ClientSession() as http:
        balancer, (sleeper, other) = Balancer(http, pids), pids
        if partitions > 1:
            await balancer.wait_until_divided()
        key = (await balancer.post("/rl/create_key", ADMIN, name="one for all"))["api_key"]
        talks = [Talk(balancer, key, number) for number in range(48)]
        old, new = talks[:24], talks[24:]
        await asyncio.gather(*(each.say(2) for each in old))
        await asyncio.gather(*(each.rate() for each in old[:12]))
        with paused(pids[sleeper]):
            balancer.urls = [other]
            await asyncio.gather(*(each.say(1) for each in old[12:]))
            await asyncio.gather(*(each.rate() for each in old[12:]))
            await wait_for_records(
                log,
                Topic.TURNS,
                lambda all: sum(getattr(e, "stage", "") == "released" for e in all) >= len(old),
            )
            await asyncio.gather(*(each.say(1) for each in new))
            await delete_below(log, {Topic.TURNS: await open_conversations_from(log)})
        balancer.urls = [sleeper]
        async with asyncio.timeout(60):
            await asyncio.gather(*(each.say(1) for each in new))
            await asyncio.gather(*(each.rate() for each in new))
        sent = await wait_for_records(log, Topic.TRAJECTORIES, len(talks))
        turns = sorted((each.reward, sum(s.sampled for s in each.segments)) for each in sent)
        assert turns == [(each.number, len(each.ids)) for each in talks]
