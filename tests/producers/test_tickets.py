from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.consumers.grouper.group import OpenGroup, close_group
from rollstream.producers.dispatcher.tickets import (
    ERROR_PATIENCE,
    EXPIRY_REPEAT_SECONDS,
    TicketPolicy,
)
from rollstream.schemas.base import ticket_group
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Segment
from tests.support.records import recipe, trajectory, weights


def make_policy(partitions=1, **sections):
    return TicketPolicy(recipe(**sections), partitions, None)


def fill(policy, clock=0.0):
    while policy.has_room():
        policy.issue(clock)


def drop(number, reason="no_signal", reward=0.0, **fields):
    return Drop(group=ticket_group(number), stage="s", reason=reason, reward=reward, **fields)


def drop_until_stop(policy, **fields):
    for count in range(1, 1000):
        fill(policy)
        if stop := policy.on_drop(drop(policy.floor, **fields)):
            return count, stop
    raise AssertionError("the run never stopped")


@given(st.integers(0, 3), st.integers(1, 5), st.randoms())
def test_open_tickets_stay_at_capacity_and_above_the_floor(run_ahead, per_step, rng):
    policy = make_policy(3, staleness={"run_ahead": run_ahead}, train={"groups_per_step": per_step})
    for _ in range(20):
        fill(policy)
        assert len(policy.open) == (run_ahead + 1) * per_step
        assert policy.floor == min(policy.open)
        if rng.random() < 0.5:
            policy.on_drop(drop(rng.choice(list(policy.open))))
        else:
            trained = map(ticket_group, rng.sample(list(policy.open), per_step))
            policy.on_weights(weights(policy.version + 1, trained))


def test_tickets_are_spread_evenly_over_workers():
    fill(policy := make_policy(3))
    assert Counter(ticket.partition for ticket in policy.open.values()) == {0: 4, 1: 4, 2: 4}


def test_a_rejected_record_or_a_failed_rollout_closes_no_ticket():
    fill(policy := make_policy())
    policy.on_drop(drop(0, scope="record"))
    policy.on_drop(drop(1, scope="rollout"))
    assert not policy.has_room()


def test_an_expiry_is_repeated_until_its_drop_arrives():
    policy = make_policy(rollout={"deadline": 5})
    policy.issue(clock=0)
    again = 5 + EXPIRY_REPEAT_SECONDS
    assert [len(policy.overdue(clock)) for clock in (4, 5, 6, again)] == [0, 1, 0, 1]
    policy.on_drop(drop(0, "expired"))
    assert policy.overdue(1000) == []


def test_a_reward_that_is_always_zero_stops_the_run_with_the_cause():
    count, stop = drop_until_stop(make_policy(), detail="all 8 rollouts got the reward 0")
    assert (count, stop.outcome) == (64, "failed")
    assert "(no_signal): all 8 rollouts got the reward 0" in stop.message


def test_a_solved_task_is_no_failure():
    assert drop_until_stop(make_policy(), reward=1.0)[1].outcome == "solved"
    assert drop_until_stop(make_policy(reward={"solved_at": 2}), reward=1.0)[1].outcome == "failed"


def stop_after(policy, fields_of):
    stop = None
    while stop is None:
        fill(policy)
        stop = policy.on_drop(drop(policy.floor, **fields_of(policy.floor)))
    return stop


@pytest.mark.parametrize(
    ("rewards", "said"),
    [
        ([0.1, 0.1, 0.1, 1.1], "0.1 in 48 groups and 1.1 in 16, 0.35 on average"),
        ([1, 1, 1, 0], "1 in 48 groups and 0 in 16, 0.75 on average"),
        ([n / 10 for n in range(8)], "from 0 to 0.7, 0.35 on average"),
    ],
)
def test_a_stop_describes_all_the_groups_and_not_the_last(rewards, said):
    def fields_of(number):
        reward = rewards[number % len(rewards)]
        return {"reward": reward, "detail": f"all 8 rollouts got the reward {reward}"}

    stop = stop_after(make_policy(), fields_of)
    assert stop.outcome == "failed"
    assert said in stop.message
    assert "all 8" not in stop.message


def test_a_stop_counts_each_reason():
    stop = stop_after(make_policy(), lambda n: {"reason": "stale" if n % 4 else "no_signal"})
    assert "64 groups were dropped in a row (48 stale, 16 no_signal)" in stop.message


@pytest.mark.parametrize(
    ("trained", "rewards", "outcome"),
    [(True, (1, -1), "solved"), (False, (1, -1), "failed"), (True, (0, 0), "failed")],
)
def test_a_game_that_one_side_has_learned_to_win_is_no_failure(trained, rewards, outcome):
    turns = [Segment(tokens=[8], logprobs=[-1.0], version=0, role=role) for role in "xo"]
    fields = {
        "segments": [Segment(tokens=[2]), *turns],
        "role_rewards": dict(zip("xo", rewards, strict=True)),
    }
    games = {n: trajectory("g", n, 0.0, **fields) for n in range(2)}
    (_, dropped), _ = close_group("g", OpenGroup(0, 0, size=2, slots=games), recipe())
    policy = make_policy()
    policy.on_weights(weights(int(trained)))
    stop = stop_after(policy, lambda _: {"detail": dropped.detail})
    assert stop.outcome == outcome
    assert ("self-play has converged" in stop.message) == (outcome == "solved")


def test_errors_stop_the_run_sooner():
    count, stop = drop_until_stop(
        make_policy(), reason="reward_error", reward=None, detail="r.py:3"
    )
    assert (count, stop.outcome) == (ERROR_PATIENCE, "failed")
    assert "r.py:3" in stop.message


@pytest.mark.integration
def test_a_hard_task_that_sometimes_has_signal_goes_on():
    policy = make_policy(train={"groups_per_step": 64})
    for number in range(3000):
        fill(policy)
        if number % 50:
            assert policy.on_drop(drop(number)) is None


def test_one_task_that_is_always_wrong_does_not_unsolve_the_rest():
    policy, stop = make_policy(), None
    while stop is None:
        fill(policy)
        stop = policy.on_drop(drop(policy.floor, reward=float(policy.floor != 7)))
    assert stop.outcome == "solved"


def test_epochs_end_the_tickets_and_name_those_that_remain():
    sections = {"algorithm": "sft", "data": {"train": "rows"}, "staleness": {"run_ahead": 0}}
    policy = TicketPolicy(recipe(**sections, train={"epochs": 1.5}), 1, None, rows=4)
    fill(policy)
    assert (policy.extent().tickets, policy.extent().remaining) == (6, None)
    policy.on_weights(weights(1, map(ticket_group, range(4))))
    fill(policy)
    policy.on_drop(drop(4, "empty", None))
    fill(policy)
    assert (policy.next_number, policy.extent().remaining) == (6, ["ticket-5"])


def test_unfit_rows_stop_a_run_only_as_late_as_groups_without_signal():
    count, stop = drop_until_stop(make_policy(algorithm="dpo"), reason="too_long", reward=None)
    assert count == 64
    assert "data.max_tokens" in stop.message


def test_rows_that_are_labelled_bad_stop_only_a_run_that_has_found_no_others():
    policy = make_policy()
    assert drop_until_stop(policy, reason="labelled_bad")[0] == 64
    fill(policy := make_policy())
    policy.on_weights(weights(1, map(ticket_group, list(policy.open)[:4])))
    for _ in range(200):
        fill(policy)
        assert policy.on_drop(drop(policy.floor, reason="labelled_bad")) is None


@given(st.sets(st.integers(0, 30)))
def test_a_lost_ticket_is_issued_again_unless_it_was_closed(closed):
    policy = make_policy()
    policy.on_weights(weights(1, map(ticket_group, closed)))
    issued = [policy.issue(0).number for _ in range(40 - len(closed))]
    assert issued == sorted(set(range(40)) - closed)
    assert not policy.closed_ahead


def test_groups_that_the_log_lost_make_no_streak():
    policy = make_policy()
    for _ in range(200):
        fill(policy)
        assert policy.on_drop(drop(policy.floor, "lost", None)) is None
