from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rollstream.producers.dispatcher.tickets import (
    ERROR_PATIENCE,
    EXPIRY_REPEAT_SECONDS,
    TicketPolicy,
)
from rollstream.schemas.base import ticket_group
from rollstream.schemas.records import Drop
from tests.support.records import recipe, weights


def make_book(partitions=1, **sections):
    return TicketPolicy(recipe(**sections), partitions, None)


def fill(book, clock=0.0):
    while book.has_room():
        book.issue(clock)


def drop(number, reason="no_signal", reward=0.0, **fields):
    return Drop(group=ticket_group(number), stage="s", reason=reason, reward=reward, **fields)


def drop_until_stop(book, **fields):
    for count in range(1, 1000):
        fill(book)
        if stop := book.on_drop(drop(book.floor, **fields)):
            return count, stop
    raise AssertionError("the run never stopped")


@given(st.integers(0, 3), st.integers(1, 5), st.randoms())
def test_open_tickets_stay_at_capacity_and_above_the_floor(run_ahead, per_step, rng):
    book = make_book(3, staleness={"run_ahead": run_ahead}, train={"groups_per_step": per_step})
    for _ in range(20):
        fill(book)
        assert len(book.open) == (run_ahead + 1) * per_step
        assert book.floor == min(book.open)
        if rng.random() < 0.5:
            book.on_drop(drop(rng.choice(list(book.open))))
        else:
            trained = map(ticket_group, rng.sample(list(book.open), per_step))
            book.on_weights(weights(book.version + 1, trained))


def test_tickets_are_spread_evenly_over_workers():
    fill(book := make_book(3))
    assert Counter(ticket.partition for ticket in book.open.values()) == {0: 4, 1: 4, 2: 4}


def test_a_rejected_record_or_a_failed_rollout_closes_no_ticket():
    fill(book := make_book())
    book.on_drop(drop(0, scope="record"))
    book.on_drop(drop(1, scope="rollout"))
    assert not book.has_room()


def test_an_expiry_is_repeated_until_its_drop_arrives():
    book = make_book(rollout={"deadline": 5})
    book.issue(clock=0)
    again = 5 + EXPIRY_REPEAT_SECONDS
    assert [len(book.overdue(clock)) for clock in (4, 5, 6, again)] == [0, 1, 0, 1]
    book.on_drop(drop(0, "expired"))
    assert book.overdue(1000) == []


def test_a_reward_that_is_always_zero_stops_the_run_with_the_cause():
    count, stop = drop_until_stop(make_book(), detail="all 8 rollouts got the reward 0")
    assert (count, stop.outcome) == (64, "failed")
    assert "(no_signal): all 8 rollouts got the reward 0" in stop.message


def test_a_solved_task_is_no_failure():
    assert drop_until_stop(make_book(), reward=1.0)[1].outcome == "solved"
    assert drop_until_stop(make_book(reward={"solved_at": 2}), reward=1.0)[1].outcome == "failed"


def test_errors_stop_the_run_sooner():
    count, stop = drop_until_stop(make_book(), reason="reward_error", reward=None, detail="r.py:3")
    assert (count, stop.outcome) == (ERROR_PATIENCE, "failed")
    assert "r.py:3" in stop.message


def test_a_hard_task_that_sometimes_has_signal_goes_on():
    book = make_book(train={"groups_per_step": 64})
    for number in range(3000):
        fill(book)
        if number % 50:
            assert book.on_drop(drop(number)) is None


def test_one_task_that_is_always_wrong_does_not_unsolve_the_rest():
    book, stop = make_book(), None
    while stop is None:
        fill(book)
        stop = book.on_drop(drop(book.floor, reward=float(book.floor != 7)))
    assert stop.outcome == "solved"


def test_epochs_end_the_tickets_and_name_those_that_remain():
    sections = {"algorithm": "sft", "data": {"train": "rows"}, "staleness": {"run_ahead": 0}}
    book = TicketPolicy(recipe(**sections, train={"epochs": 1.5}), 1, None, rows=4)
    fill(book)
    assert (book.extent().tickets, book.extent().remaining) == (6, None)
    book.on_weights(weights(1, map(ticket_group, range(4))))
    fill(book)
    book.on_drop(drop(4, "empty", None))
    fill(book)
    assert (book.next_number, book.extent().remaining) == (6, ["ticket-5"])


def test_unfit_rows_stop_a_run_only_as_late_as_groups_without_signal():
    count, stop = drop_until_stop(make_book(algorithm="dpo"), reason="too_long", reward=None)
    assert count == 64
    assert "data.max_tokens" in stop.message


def test_rows_that_are_labelled_bad_stop_only_a_run_that_has_found_no_others():
    book = make_book()
    assert drop_until_stop(book, reason="labelled_bad")[0] == 64
    fill(book := make_book())
    book.on_weights(weights(1, map(ticket_group, list(book.open)[:4])))
    for _ in range(200):
        fill(book)
        assert book.on_drop(drop(book.floor, reason="labelled_bad")) is None


@given(st.sets(st.integers(0, 30)))
def test_a_lost_ticket_is_issued_again_unless_it_was_closed(closed):
    book = make_book()
    book.on_weights(weights(1, map(ticket_group, closed)))
    issued = [book.issue(0).number for _ in range(40 - len(closed))]
    assert issued == sorted(set(range(40)) - closed)
    assert not book.closed_ahead


def test_groups_that_the_log_lost_make_no_streak():
    book = make_book()
    for _ in range(200):
        fill(book)
        assert book.on_drop(drop(book.floor, "lost", None)) is None
