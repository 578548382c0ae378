"""Keeping, thinning and smoothing curves, and choosing the charts."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.dashboard.curves import MAX_NAMES, MAX_POINTS, Curve, Curves
from rollstream.dashboard.layout import MAX_LINES, charts_for

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(0, 1500), st.booleans())
def test_every_step_comes_back_exactly_and_the_later_of_two_counts(seed, count, in_order):
    random, written = np.random.default_rng(seed), {}
    versions = np.arange(count) * 3 if in_order else random.integers(0, 1000, count)
    with closing(Curves()) as curves:
        for version in (versions + 2**52).tolist():
            written[version] = random.normal()
            curves.add(version, {"loss": written[version], "other": 0})
        curve = curves.get("loss")
        assert curves.get("unknown").points() == []
    assert curve.points() == sorted(written.items())
    for version in (random.integers(-1, 5000, 5) + 2**52).tolist():
        assert curve.at(version) == max(
            (p for p in written.items() if p[0] <= version), default=None
        )


@given(seeds, st.integers(1, 20_000), st.integers(1, 10**6))
def test_a_thinned_curve_has_only_its_own_points_with_both_ends_and_spikes(seed, count, stride):
    random = np.random.default_rng(seed)
    whole = Curve(np.arange(count) * stride + seed, random.random(count))
    spikes = random.integers(0, count, 2)
    whole.values[spikes] = 50, -50
    thin, points = whole.thinned().points(), whole.points()
    assert thin == sorted(thin) and min(count, MAX_POINTS // 4) <= len(thin) <= MAX_POINTS + 2
    assert {points[each] for each in (0, -1, *spikes)} <= set(thin) <= set(points)


def test_a_range_reaches_just_past_its_edges():
    curve = Curve.of(dict.fromkeys(range(0, 50, 10), 1.0))
    assert curve.between(10, 30).versions.tolist() == [10, 20, 30]
    assert curve.between(11, 19).versions.tolist() == [10, 20]
    assert curve.between(90, 99).versions.tolist() == [40]


@given(seeds, st.integers(1, 300), st.sampled_from([0.3, 0.9, 0.999]))
def test_smoothing_is_a_weighted_mean_of_the_steps_so_far(seed, count, weight):
    values = np.random.default_rng(seed).normal(size=count)
    smooth = Curve(np.arange(count), values.copy()).smoothed(weight).values
    for end in (1, (count + 1) // 2, count):
        mean = np.average(values[:end], weights=weight ** np.arange(end)[::-1])
        assert smooth[end - 1] == pytest.approx(mean, abs=1e-9)


def test_a_flood_of_reward_parts_leaves_room_for_the_trainers_numbers():
    with closing(Curves()) as curves:
        curves.add(1, {f"reward/{number}": 1 for number in range(2 * MAX_NAMES)})
        curves.add(2, {"loss": 1})
        names = list(curves.names)
    assert "loss" in names and len(names) <= MAX_NAMES
    parts, _ = charts_for(names, [], [], compares=False)
    assert list(parts.lines.values()) == list(map(str, range(MAX_LINES)))
    assert parts.left_out == len(names) - 1 - MAX_LINES


def test_a_chart_has_one_kind_of_figure_and_in_a_comparison_one_metric():
    names = ["reward", "reward/a", "reward/role/b", "drops/stale", "dropped", "loss", "seconds"]
    names += ["eval/reward", "eval/reward/hard", "eval/pass@1", "eval/pass@1/hard"]
    alone = charts_for(names, ["hard"], ["seconds"], compares=False)
    assert {chart.title: list(chart.lines) for chart in alone} == {
        "seconds": ["seconds"],
        "Reward": ["reward"],
        "Held-out reward": ["eval/reward", "eval/reward/hard"],
        "Reward parts": ["reward/a"],
        "Held-out pass@1": ["eval/pass@1", "eval/pass@1/hard"],
        "Reward by role": ["reward/role/b"],
        "Loss": ["loss"],
        "Dropped groups": ["drops/stale"],
    }
    compared = charts_for(names, ["hard"], [], compares=True)
    drawn = [name for (name,) in (chart.lines for chart in compared)]
    assert sorted(drawn) == sorted(set(names) - {"drops/stale", "seconds"})
    assert len({chart.title for chart in compared}) == len(compared)
