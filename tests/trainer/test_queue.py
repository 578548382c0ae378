from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.trainer import queue as queue_module
from rollstream.trainer.queue import SampleQueue
from tests.support.records import FACTS, entry, group, sample


def filled(*samples, max_lag=8, state=None):
    queue = SampleQueue(FACTS, max_lag, state)
    for offset, each in enumerate(samples):
        assert queue.offer(entry(each, offset)) is None
    return queue


def names(batch):
    return [queued.sample.group for queued in batch]


def test_the_oldest_samples_go_first_and_the_rest_hold_the_offset_back():
    queue = filled(sample("a", 2), sample("b", 3), sample("c", 1))
    assert names(queue.take(2)) == ["c", "a"]
    assert queue.state(read_to=[3]).offsets == [1]


def test_a_sample_that_aged_while_it_waited_is_dropped():
    queue = filled(sample("old", 0), sample("edge", 1), max_lag=2)
    assert queue.drop_stale(version=2) == []
    assert [(drop.group, drop.reason) for drop in queue.drop_stale(version=3)] == [("old", "stale")]
    assert names(queue.take(5)) == ["edge"]


def test_tickets_below_the_floor_are_ignored_and_forgotten():
    queue = filled(sample("ticket-1"), sample("ticket-4"))
    queue.take(2)
    for offset, each in enumerate([sample("ticket-9", floor=3), sample("ticket-2")], 2):
        queue.offer(entry(each, offset))
    assert names(queue.take(5)) == ["ticket-9"]
    assert queue.closed_tickets == 5
    assert queue.state([4]).trained == ["ticket-4", "ticket-9"]


@pytest.mark.integration
def test_a_repeat_is_remembered_for_as_long_as_it_is_not_stale():
    queue = SampleQueue(FACTS, 8, None, per_step=256)
    for offset in range(8 * 256):
        queue.offer(entry(sample(f"outside-{offset}"), offset))
    queue.take(8 * 256)
    queue.state([8 * 256])
    queue.offer(entry(sample("outside-0"), 8 * 256))
    assert len(queue) == 0


def test_another_kind_of_record_is_rejected():
    assert filled().offer(entry(group())).reason == "wrong_topic"


@pytest.mark.integration
@given(st.randoms(), st.sampled_from(["ticket-", "outside-"]))
def test_restarts_train_every_group_exactly_once(rng, prefix):
    """With a window of one, only the ids that recovery needs are remembered."""
    log = [sample(f"{prefix}{number}", rng.randrange(4)) for number in range(20)]
    trained, queue, position = Counter(), SampleQueue(FACTS, 8, None), 0
    restarts = [rng.random() < 0.4 for _ in range(15)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue_module, "OUTSIDE_WINDOW", 1)
        while position < len(log) or len(queue):
            for _ in range(min(rng.randint(1, 6), len(log) - position)):
                queue.offer(entry(log[position], position))
                position += 1
            trained.update(names(queue.take(2)))
            state = queue.state([position])
            if restarts and restarts.pop():
                queue, position = SampleQueue(FACTS, 8, state), state.offsets[0]
    assert trained == Counter(each.group for each in log)


def test_a_sample_that_was_erased_while_it_waited_is_never_trained():
    queue = SampleQueue(FACTS, 8, None)
    for offset, name in enumerate(("kept", "erased")):
        queue.offer(entry(sample(name), offset))
    assert [(drop.group, drop.reason) for drop in queue.drop_erased({"erased"})] == [
        ("erased", "forgotten")
    ]
    assert [queued.sample.group for queued in queue.take(2)] == ["kept"]
