import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.log import parts
from rollstream.log.parts import PART_WAIT_SECONDS, Assembler, Message, split
from rollstream.schemas import wire
from tests.support.records import sample, trajectory


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 50)
        yield


def feed(assembler, messages, time=0.0, first_offset=0):
    return [
        entry
        for offset, (value, headers) in enumerate(messages, first_offset)
        for entry in assembler.add(Message(0, offset, time, b"g", value, headers))
    ]


@given(st.integers(0, 2**32))
def test_interleaved_and_repeated_parts_give_each_record_once(seed):
    rng = np.random.default_rng(seed)
    sent = [sample(f"g{number}") for number in range(3)]
    queues = [split(record) for record in sent]
    messages = []
    while queues := [queue for queue in queues if queue]:
        messages += [queues[rng.integers(len(queues))].pop(0)] * rng.integers(1, 3)
    received = [entry.record for entry in feed(Assembler(), messages)]
    assert sorted(map(wire.to_json, received)) == sorted(map(wire.to_json, sent))


def test_an_unfinished_record_holds_the_restart_offset_back():
    assembler, messages = Assembler(), split(sample())
    assert feed(assembler, messages[:-1], first_offset=7) == []
    assert assembler.first_unfinished == 7
    (entry,) = feed(assembler, messages[-1:], first_offset=30)
    assert (entry.span.first, entry.span.last, assembler.first_unfinished) == (7, 30, None)


def test_a_record_whose_producer_died_is_given_up_with_a_reason():
    assembler = Assembler()
    feed(assembler, split(sample())[:-1])
    lost, whole = feed(assembler, split(trajectory()), time=PART_WAIT_SECONDS + 1, first_offset=50)
    assert "last parts never came" in str(lost.record)
    assert (whole.record.type, assembler.first_unfinished) == ("trajectory", None)


@pytest.mark.parametrize("header", [b"", b"0/2 a", b"3/2 a", b"1/999999 a", b"one of two"])
def test_a_malformed_part_header_is_a_bad_record(header):
    (entry,) = feed(Assembler(), [(b"x", [("part", header)])])
    assert entry.record.reason == "invalid"


def test_a_producer_that_slept_between_two_parts_loses_nothing():
    assembler, messages = Assembler(), split(sample())
    feed(assembler, messages[:1])
    (entry,) = feed(assembler, messages[1:], time=10 * PART_WAIT_SECONDS, first_offset=1)
    assert entry.record.type == "sample"
