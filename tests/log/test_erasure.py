"""Erasing a group from the flow costs no other group its training."""

from rollstream.log.erasure import erase_groups
from rollstream.log.topics import Topic
from rollstream.schemas.records import TrainerState
from tests.support.records import sample, trajectory, weights


async def test_what_a_reader_still_needs_is_there_after_the_gap(log):
    for name in ("trained", "waiting", "erased", "later"):
        await log.write(Topic.SAMPLES, sample(name), 0)
    state = TrainerState(offsets=[1, 0], read_to=[1, 0], floor=0, trained=["trained"])
    await log.write(Topic.WEIGHTS, weights(1).model_copy(update={"trainer": state}))
    for name in ("open", "erased"):
        await log.write(Topic.TRAJECTORIES, trajectory(name), 0)

    assert await erase_groups(log, {"erased"}, None)
    assert not await erase_groups(log, {"erased"}, None)
    assert [e.record.group async for e in log.scan(Topic.SAMPLES, {0: 1})] == ["waiting", "later"]
    assert [e.record.group async for e in log.scan(Topic.TRAJECTORIES, {0: 0})] == ["open"]
