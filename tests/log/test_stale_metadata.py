"""A group's leader whose metadata lacks the topic, as when it starts while the broker is away."""

import asyncio
import time

import pytest
from aiokafka.consumer.group_coordinator import GroupCoordinator

from rollstream.consumers.grouper.grouper import run_grouper
from rollstream.log.topics import Topic
from rollstream.producers.inbox import Inbox
from tests.support.kafka import running, wait_for_records
from tests.support.records import trajectory

pytestmark = pytest.mark.slow


@pytest.fixture
def blind_assignments(monkeypatch):
    """Their times. Those of the first two seconds see no topic, and give out no partition."""
    times, assign = [], GroupCoordinator._perform_assignment

    async def blindly(coordinator, response):
        if times and time.monotonic() > times[0] + 2:
            return await assign(coordinator, response)
        times.append(time.monotonic())
        client = coordinator._client

        async def forget_topics():
            await type(client)._maybe_wait_metadata(client)
            client.cluster._partitions = {}

        with monkeypatch.context() as patch:
            patch.setattr(client, "_maybe_wait_metadata", forget_topics)
            return await assign(coordinator, response)

    monkeypatch.setattr(GroupCoordinator, "_perform_assignment", blindly)
    return times


async def test_a_stage_gets_its_partitions(log, make_recipe, blind_assignments):
    for slot in range(2):
        await log.write(Topic.TRAJECTORIES, trajectory("g", slot, float(slot)))
    async with running(run_grouper(make_recipe(), log)):
        assert await asyncio.wait_for(wait_for_records(log, Topic.GROUPS, 1), 30)
    assert blind_assignments


async def test_a_worker_gets_its_partitions(log, blind_assignments):
    async with Inbox.open(log) as inbox, asyncio.timeout(30):
        while not inbox._consumer.assignment():
            await inbox._consumer.getmany(timeout_ms=200)
    assert blind_assignments
