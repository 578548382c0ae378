from rollstream.consumers.sinks.points import Points
from rollstream.log.parts import Entry
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.events import Metric, Span


def metric(name, values):
    return Metric(role="test", name=name, values=values)


def points_of(*records, with_rewards=True):
    points = Points(with_rewards=with_rewards)
    entries = [Entry(Span(partition=0, first=n, last=n), "", 0, r) for n, r in enumerate(records)]
    return [(point.version, point.flat()) for point in map(points.add, entries) if point]


def test_a_step_has_the_mean_reward_of_the_rollouts_since_the_step_before():
    assert points_of(
        metric("group", {"rollouts": 6, "reward": 1, "reward/style": 0.5}),
        metric("evaluation", {"version": 0, "reward": 0.1}),
        metric("group", {"rollouts": 2, "reward": 0}),
        metric("step", {"version": 1, "loss": 2}),
        metric("step", {"version": 2, "loss": 1}),
    ) == [
        (0, {"eval/reward": 0.1}),
        (
            1,
            {"train/loss": 2, "rollout/reward": 0.75, "rollout/reward/style": 0.5}
            | {"rollout/count": 8},
        ),
        (2, {"train/loss": 1}),
    ]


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
