"""The wait for a broker counts only the time in which this process could have heard from it."""

import asyncio
import time

import pytest

from rollstream.log.cluster import Cluster
from rollstream.schemas.errors import RollstreamError


@pytest.fixture
def silent(monkeypatch):
    monkeypatch.setattr("rollstream.log.cluster.OUTAGE_SECONDS", 0.2)
    return Cluster("127.0.0.1:1", timeout=0.2)


async def test_a_slow_import_is_not_taken_for_an_outage(silent):
    async def ask():
        async with silent.bounded("ask"):
            for _ in range(3):  # reading an answer takes a few turns of the loop
                await asyncio.sleep(0.001)
        return "answered"

    asking = asyncio.create_task(ask())
    await asyncio.sleep(0)
    time.sleep(0.3)
    assert await asking == "answered"


async def test_a_broker_that_never_answers_is_named(silent):
    with pytest.raises(RollstreamError, match=r"cannot ask on 127\.0\.0\.1:1: no answer"):
        async with silent.bounded("ask"):
            await asyncio.Event().wait()
