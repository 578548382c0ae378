from functools import lru_cache

from hypothesis import given
from hypothesis import strategies as st

from rollstream.data.tasks import Spool, Tasks, TaskSet, encode_row


@lru_cache(maxsize=1)
def numbered_rows(count):
    spool = Spool()
    for index in range(count):
        spool.append(encode_row({"index": index}), f"rows:{index}")
    spool.flush()
    return Tasks([TaskSet(None, spool)])


def task_index(seed, number, count):
    return numbered_rows(count).for_ticket(seed, number).row["index"]


def epoch(seed, number, count):
    return [task_index(seed, number * count + position, count) for position in range(count)]


def test_the_order_that_stored_runs_depend_on():
    assert epoch(0, 0, 5) + epoch(0, 1, 5) == [2, 0, 3, 4, 1, 2, 4, 1, 0, 3]
    assert [task_index(7, n, 7473) for n in (0, 1, 7473, 10**9)] == [7086, 6832, 6469, 2925]


@given(st.integers(0, 2**32 - 1), st.integers(0, 10**12), st.integers(1, 200))
def test_an_epoch_has_every_row_once(seed, number, count):
    assert sorted(epoch(seed, number, count)) == list(range(count))


def test_seeds_and_epochs_shuffle_differently():
    assert len({tuple(epoch(seed, number, 30)) for seed in range(5) for number in range(5)}) == 25
