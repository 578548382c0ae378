import pytest

from rollstream.consumers.sinks.sink import Points
from rollstream.dashboard.curves import Curves
from rollstream.log.parts import Entry
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.records import Drop, Metric, Span


def metric(name, values):
    return Metric(role="test", name=name, values=values)


def points_of(*records, with_rewards=True):
    points = Points(with_rewards=with_rewards)
    entries = [Entry(Span(partition=0, first=n, last=n), "", 0, r) for n, r in enumerate(records)]
    found = filter(None, map(points.add, entries))
    return [(p.version_of(section), p.named(section)) for p in found for section in p.sections]


def test_a_step_has_the_mean_reward_of_the_rollouts_since_the_step_before():
    assert points_of(
        metric("group", {"rollouts": 6, "reward": 1, "reward/style": 0.5}),
        metric("evaluation", {"version": 0, "reward": 0.1}),
        metric("group", {"rollouts": 2, "reward": 0}),
        metric("step", {"version": 1, "loss": 2}),
        metric("step", {"version": 2, "loss": 1}),
    ) == [
        (0, {"eval/reward": 0.1}),
        (1, {"train/loss": 2}),
        (0, {"rollout/reward": 0.75, "rollout/reward/style": 0.5, "rollout/count": 8}),
        (2, {"train/loss": 1}),
    ]


@pytest.mark.parametrize("first", [0, 5000])
def test_the_dashboard_has_the_same_reward_curve_wherever_the_log_begins(first):
    records = [
        metric("group", {"rollouts": 6, "reward": 1}),
        metric("group", {"rollouts": 2, "reward": 0}),
        metric("step", {"version": first + 1}),
        metric("group", {"rollouts": 2, "reward": 0.5}),
        metric("step", {"version": first + 2}),
    ]
    curves = Curves()
    for record in records:
        curves.add_metric(record)
    curves.add_drop(Drop(group="g", stage="masker", reason="stale", time=1))
    sent = [(version, each["rollout/reward"]) for version, each in points_of(*records) if each]
    assert sent == curves.points()["reward"] == [(first, 0.75), (first + 1, 0.5)]
    assert [version for version, rate in curves.points()["drops/stale"] if rate] == [first]


def test_a_run_that_samples_nothing_has_no_reward():
    records = metric("group", {"rollouts": 2, "reward": 1}), metric("step", {"version": 1, "n": 2})
    assert points_of(*records, with_rewards=False) == [(1, {"train/n": 2})]


def test_records_that_make_no_point_are_passed_over():
    assert points_of(
        BadRecord("unreadable", "garbage"),
        metric("heartbeat", {"version": 3}),
        metric("group", {"rollouts": 0, "reward": 1}),
        metric("group", {"rollouts": 2}),
        metric("step", {"loss": 1}),
        metric("step", {"version": 1e300}),
        metric("step", {"version": 1, "loss": 3}),
    ) == [(1, {"train/loss": 3})]
