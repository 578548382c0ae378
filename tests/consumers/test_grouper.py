import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.consumers import closed as closed_module
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.consumers.grouper import grouper as grouper_module
from rollstream.consumers.grouper.grouper import Grouper
from rollstream.log.topics import Topic
from rollstream.schemas.rollouts import Expiry, Failure, Reward, Segment
from tests.support.records import FACTS, entry, recipe, trajectory, weights
from tests.support.tiny import CONTEXT, VOCAB_SIZE


def make_grouper(**sections):
    return Grouper(recipe(**sections), FACTS, lambda group: 0, ClosedGroups())


def run(*records, grouper=None, partition=0):
    """What the grouper writes for these records, by topic."""
    grouper = grouper or make_grouper()
    written = {topic: [] for topic in Topic}

    async def handle_all():
        for offset, record in enumerate(records):
            for topic, output in await grouper.handle(entry(record, offset, partition)):
                written[topic].append(output)

    asyncio.run(handle_all())
    return written


def drops(written):
    return [(drop.scope, drop.reason) for drop in written[Topic.DROPS]]


def failure(number, size):
    return Failure(group="g", group_size=size, rollout=f"g-{number}", reason="reward_error")


def test_a_group_is_found_by_its_id_whatever_its_prompts():
    rollouts = [
        trajectory("g", number, reward, size=4, prompt=[2, 10 + number, 3])
        for number, reward in enumerate([1.0, 0.0, 0.0, 1.0])
    ]
    (group,) = run(*rollouts)[Topic.GROUPS]
    assert group.advantages == pytest.approx([0.866, -0.866, -0.866, 0.866], abs=1e-3)


def test_a_group_without_signal_is_dropped_and_still_counts_in_the_reported_reward():
    pair = [trajectory("g", n, 1.0, reward_parts={"style": float(n)}) for n in range(2)]
    written = run(*pair)
    assert (drops(written), written[Topic.GROUPS]) == ([("group", "no_signal")], [])
    values = written[Topic.METRICS][0].values
    rewards = {name: values[name] for name in values if name.startswith(("rollouts", "reward"))}
    assert rewards == {"rollouts": 2, "reward": 1, "reward/style": 0.5}


def test_dynamic_filtering_can_be_turned_off():
    grouper = make_grouper(advantage={"drop_no_signal": False})
    written = run(trajectory("g", 0), trajectory("g", 1), grouper=grouper)
    assert written[Topic.GROUPS][0].advantages == [0, 0]


def test_the_first_reward_wins_whether_it_comes_before_or_after_its_trajectory():
    written = run(
        Reward(group="g", rollout="g-0", reward=1.0),
        Reward(group="g", rollout="g-0", reward=1.0),
        Reward(group="g", rollout="g-0", reward=5.0),
        trajectory("g", 0, reward=None),
        trajectory("g", 1, reward=None),
        Reward(group="g", rollout="g-1", reward=0.0),
        Reward(group="g", rollout="g-1", reward=0.0),
        Reward(group="g", rollout="g-1", reward=9.0),
    )
    assert [group.rewards for group in written[Topic.GROUPS]] == [[1, 0]]
    assert drops(written) == [("record", "second_reward"), ("record", "late")]


def test_the_first_complete_attempt_fills_a_slot():
    written = run(
        trajectory("g", 0, reward=None, slot=0),
        trajectory("g", 1, reward=1.0, slot=0),
        trajectory("g", 2, reward=1.0, slot=0),
        trajectory("g", 3, reward=0.0, slot=1),
    )
    assert [each.rollout for each in written[Topic.GROUPS][0].trajectories] == ["g-1", "g-3"]
    assert drops(written) == [("record", "second_attempt")]


def test_a_failed_rollout_is_left_out_and_never_scored():
    written = run(trajectory("g", 0, 3.0, size=3), failure(1, 3), trajectory("g", 2, 4.0, size=3))
    assert written[Topic.GROUPS][0].rewards == [3, 4]
    assert drops(written) == [("rollout", "reward_error")]


def test_a_group_with_one_survivor_is_dropped_for_the_failures_reason():
    written = run(trajectory("g", 0), failure(1, 2))
    assert drops(written) == [("rollout", "reward_error"), ("group", "reward_error")]


def test_a_group_of_greedy_rollouts_is_dropped_with_that_reason():
    greedy = [Segment(tokens=[2]), Segment(tokens=[9], version=0, temperature=0.0)]
    written = run(*(trajectory("g", n, float(n), segments=greedy) for n in range(2)))
    assert drops(written)[-1] == ("group", "nothing_sampled")


def test_an_expiry_drops_an_open_group_once_and_leaves_a_closed_one_alone():
    written = run(
        trajectory("slow", 0),
        *(trajectory("done", n, float(n)) for n in range(2)),
        *(Expiry(group=name) for name in ["slow", "done", "slow", "ticket-4"]),
    )
    expired = [(drop.group, drop.reason) for drop in written[Topic.DROPS]]
    assert expired == [("slow", "expired"), ("ticket-4", "expired")]


def test_only_outside_groups_expire_by_the_wall_clock():
    grouper = make_grouper(rollout={"deadline": 60})
    run(trajectory("outside"), trajectory("ticket-1"), grouper=grouper)
    assert grouper.due(59) == []
    assert [(r.type, r.group) for _, r in grouper.due(61)] == [("expiry", "outside")]


def test_groups_below_the_floor_are_ignored_and_forgotten():
    grouper = make_grouper()
    written = run(
        trajectory("ticket-1", 0, 0.0),
        trajectory("ticket-7", 0, floor=5),
        trajectory("ticket-1", 1, 1.0),
        grouper=grouper,
    )
    assert not any(written.values())
    assert grouper.first_open_offset() == 1


def test_a_record_on_the_wrong_partition_is_forwarded():
    record = trajectory()
    assert run(record, partition=1)[Topic.TRAJECTORIES] == [record]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (trajectory("g", 1, prompt=[VOCAB_SIZE]), "out_of_vocabulary"),
        (trajectory("g", 1, prompt=[-1]), "out_of_vocabulary"),
        (trajectory("g", 1, prompt=[5] * CONTEXT), "too_long"),
        (trajectory("g", 1, size=3), "invalid"),
        (trajectory("g", 1, slot=2), "invalid"),
        (weights(1), "wrong_topic"),
    ],
)
def test_a_rejected_record_leaves_its_group_open_for_a_good_one(record, reason):
    written = run(trajectory("g", 0, 0.0), record, trajectory("g", 1, 1.0))
    assert drops(written) == [("record", reason)]
    assert written[Topic.GROUPS][0].rewards == [0, 1]


@given(st.randoms())
def test_in_any_order_and_with_repeats_every_group_ends_once(rng):
    names, records = [f"g{number}" for number in range(4)], []
    for name in names:
        for number in range(3):
            records.append(trajectory(name, number, reward=None, size=3))
            records.append(Reward(group=name, rollout=f"{name}-{number}", reward=rng.random()))
        records += [Expiry(group=name)] * (rng.random() < 0.3)
    records += rng.choices(records, k=15)
    rng.shuffle(records)
    written = run(*records)
    ended = written[Topic.GROUPS] + [d for d in written[Topic.DROPS] if d.scope == "group"]
    assert Counter(each.group for each in ended) == Counter(names)


def test_closed_groups_are_forgotten_unless_a_new_owner_would_meet_them(monkeypatch):
    monkeypatch.setattr(closed_module, "OUTSIDE_WINDOW", 1)
    closed = ClosedGroups()
    for offset, name in enumerate(["a", "ticket-1", "b", "c", "ticket-3", "d"]):
        closed.close(name, Mark(offset=offset))
    closed.raise_floor(2)
    assert closed.forget(reread_from=3) == ["a", "b", "ticket-1"]
    assert [name in closed for name in ["a", "c", "d", "ticket-1"]] == [False, True, True, True]


def test_a_ticket_under_another_runs_floor_still_ends():
    written = run(trajectory("ticket-500", floor=490), Expiry(group="ticket-2"))
    assert drops(written) == [("group", "below_floor")]


def test_unfinished_outside_groups_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(grouper_module, "MAX_OPEN_TOKENS", 16_000)
    finished = [trajectory(f"done{g}", n, float(n)) for g in range(9) for n in range(2)]
    written = run(*finished, *map(trajectory, ["ticket-0", "a", "b", "c", "d"]))
    assert [(d.group, d.reason) for d in written[Topic.DROPS]] == [(n, "crowded_out") for n in "ab"]


def test_branches_that_no_single_pass_could_hold_are_rejected():
    branches = [Segment(tokens=[9] * 400, logprobs=[-1] * 400, version=0, parent=0)] * 100
    written = run(trajectory(segments=[Segment(tokens=[2]), *branches]))
    assert drops(written) == [("record", "too_long")]


def test_large_rewards_keep_their_differences():
    written = run(trajectory("g", 0, 30.0), trajectory("g", 1, 90.0))
    assert written[Topic.GROUPS][0].advantages == pytest.approx([-0.707, 0.707], abs=1e-3)


def test_a_group_of_one_is_left_to_the_trainers_baseline():
    written = run(trajectory("alone", size=1, reward=0.0))
    assert ([each.group for each in written[Topic.GROUPS]], drops(written)) == (["alone"], [])
