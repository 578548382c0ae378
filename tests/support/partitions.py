"""Looking at gateways that divide the partitions of `turns`."""

import asyncio

from rollstream.log.topics import Topic


def held(gateway):
    return sorted(gateway.context.turn_log.positions)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


async def homes(log):
    """Each turn's conversation and partition, by its id."""
    turns = [entry async for entry in log.scan(Topic.TURNS) if entry.record.type == "turn"]
    return {e.record.id: (e.record.conversation, e.span.partition) for e in turns}


async def session_at(gateway, asked):
    """The key of a session in one of the gateway's partitions."""
    group = {"group": f"ticket-{held(gateway)[0]}", "group_size": 8}
    return (await asked.start_session(**group))["api_key"]
