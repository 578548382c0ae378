import asyncio
from contextlib import AsyncExitStack

import pytest

from rollstream.log.topics import Topic
from rollstream.runtime.rendezvous import Rendezvous
from rollstream.schemas.errors import RollstreamError


@pytest.mark.parametrize("restarted", [0, 2])
async def test_ranks_agree_on_a_place_and_give_up_when_one_starts_again(log, restarted):
    async with AsyncExitStack() as stack, asyncio.timeout(60):

        async def start(rank):
            news = log.reader(Topic.METRICS, await log.ends(Topic.METRICS))
            rendezvous = Rendezvous(log, await stack.enter_async_context(news), rank, 3)
            return rendezvous, asyncio.create_task(rendezvous.find_place("127.0.0.1"))

        ranks = {rank: await start(rank) for rank in (2, 0, 1)}
        (place,) = {await finding for _, finding in ranks.values()}
        assert place.startswith("127.0.0.1:")

        del ranks[restarted]
        watches = {
            r: asyncio.create_task(each.fail_on_newcomer()) for r, (each, _) in ranks.items()
        }
        assert not (await asyncio.wait(watches.values(), timeout=0.5))[0]
        _, finding = await start(restarted)
        for rank in [0] if restarted else [1, 2]:
            with pytest.raises(RollstreamError, match=f"rank {restarted} has started again"):
                await watches[rank]
        assert not finding.done()
        for task in (finding, *watches.values()):
            task.cancel()
