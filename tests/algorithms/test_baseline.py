"""The running baseline of lone rollouts, under ratings that are honest and ratings that are not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.algorithms.advantages import turn_scores
from rollstream.algorithms.baseline import updated_baseline
from rollstream.schemas.recipe.algorithm import AdvantageSettings
from rollstream.schemas.records import Baseline

pytestmark = pytest.mark.filterwarnings("error")

WINDOW = 64
CENTRED = AdvantageSettings(reward_norm={"std_level": None})
CROWDS = {
    "unnamed": lambda n: None,
    "one key": lambda n: "app",
    "three users": lambda n: f"user-{n % 3}",
    "many users": lambda n: f"user-{n % 40}",
}


def thumbs(count, crowd="unnamed", bad_every=4):
    return [(1.0 if (n + 1) % bad_every else -1.0, CROWDS[crowd](n)) for n in range(count)]


def after(*ratings, baseline=None):
    return updated_baseline(baseline, [each for some in ratings for each in some], WINDOW)


def score(reward, baseline, settings=None):
    return turn_scores([reward], [1], [1], [1], settings or AdvantageSettings(), baseline)[0]


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("before", [0, 1, 2, 5, 200])
@pytest.mark.parametrize("outlier", [1e4, -1e4, 1e30])
def test_one_outlier_turns_no_rating_round(crowd, before, outlier):
    baseline = after(thumbs(before, crowd), [(outlier, CROWDS[crowd](0))])
    assert abs(score(outlier, baseline)) <= 5
    assert abs(score(outlier, baseline, CENTRED)) <= 5.001
    for count in (4, 20):
        later = after(thumbs(count, crowd), baseline=baseline)
        assert score(1, later) > 0.3
        assert score(-1, later) < -1


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("value", [1e4, -1e4, 5.0, -5.0])
@pytest.mark.parametrize("flood", [10, 500])
def test_a_flood_from_one_user_turns_no_rating_round(crowd, value, flood):
    baseline = after(thumbs(100, crowd), [(value, "mallory")] * flood)
    assert 0 < score(1, baseline) < 2
    assert score(-1, baseline) < -0.4
    if abs(value) > 5:
        assert (baseline.mean, baseline.variance) == pytest.approx((0.5, 0.75), abs=0.1)


def test_one_users_many_usual_ratings_weigh_as_few():
    baseline = after(thumbs(100, "many users"), [(-1.0, "mallory")] * 500)
    assert baseline.mean == pytest.approx((32 * 0.5 - 4) / 36)


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize(("scale", "level"), [(1e3, 0), (1e-3, 0), (1, 500)])
def test_it_follows_a_real_change_of_scale_or_level(crowd, scale, level):
    changed = [(value * scale + level, rater) for value, rater in thumbs(WINDOW, crowd)]
    baseline = after(thumbs(100, crowd), changed)
    assert baseline.mean == pytest.approx(level + 0.5 * scale, abs=0.05 * scale)
    assert baseline.variance == pytest.approx(0.75 * scale**2, rel=0.05)


def test_the_only_rater_left_sets_the_scale_in_the_end():
    stars = [(100 * value, "ann") for value, _ in thumbs(16 * WINDOW)]
    assert after(thumbs(100, "many users"), stars).mean == pytest.approx(50)
    assert after(thumbs(2, "many users"), stars[:40]).mean == pytest.approx(50, abs=7)


@pytest.mark.parametrize("bad_every", [2, 4, 16, 32])
def test_honest_ratings_get_their_plain_mean_and_variance(bad_every):
    values = [value for value, _ in thumbs(WINDOW, bad_every=bad_every)]
    baseline = after(thumbs(WINDOW, bad_every=bad_every))
    assert (baseline.mean, baseline.variance) == pytest.approx((np.mean(values), np.var(values)))


def test_equal_ratings_score_nothing():
    assert score(0.1, after([(0.1, f"user-{n % 7}") for n in range(50)])) == 0


RATINGS = st.tuples(
    st.floats(-1e30, 1e30) | st.sampled_from([0.0, 1.0]), st.sampled_from([None, *"abc"])
)


@given(st.lists(RATINGS, min_size=1, max_size=20), st.integers(0, 20), st.integers(2, 12))
def test_it_is_bounded_and_the_same_however_it_is_fed(ratings, cut, window):
    whole = updated_baseline(None, ratings, window)
    first = updated_baseline(None, ratings[:cut], window)
    assert updated_baseline(first, ratings[cut:], window) == whole
    assert len(whole.recent) <= window
    assert abs(score(ratings[-1][0], whole)) <= 5


def test_a_stored_exponential_baseline_scores_as_it_did_and_is_carried_on():
    stored = Baseline(weight=60.0, mean=0.5, variance=4.0)
    assert score(10_000, stored) == (10_000 - 0.5) / (2 + 1e-5)
    carried = after([(10_000.0, None)], baseline=stored)
    assert (carried.mean, carried.variance) == (0.5, 4)
    assert score(10_000, carried) == pytest.approx(5, abs=1e-4)


@pytest.mark.parametrize(
    ("own", "other"),
    [([60, 80, 100], [0]), ([4, 5], [0]), ([-1, 1], [1e4, 2e4]), ([7, 9], [0, 0.1])],
)
@pytest.mark.parametrize("flood", [20, 200])
def test_each_of_two_raters_keeps_a_better_and_a_worse(own, other, flood):
    ratings = {"ann": (own * 64)[:64], "bob": (other * flood)[:flood]}
    baseline = after([(value, name) for name, values in ratings.items() for value in values])
    for name, values in ratings.items():
        if len(set(values)) > 1:
            pair, ones = [min(values), max(values)], [1, 1]
            scores = turn_scores(pair, ones, ones, ones, AdvantageSettings(), baseline, [name] * 2)
            assert scores[0] < -0.5 < 0.5 < scores[1]


@pytest.mark.parametrize(("good", "outlier"), [(0.001, 4.0), (1.0, 5.0)])
def test_one_rating_near_a_range_of_one_value_turns_none_round(good, outlier):
    honest = [(good * (n % 16 != 8), f"user-{n}") for n in range(63)]
    baseline = after(honest, [(outlier, "mallory")])
    assert score(good, baseline) > 0.1
    assert score(0, baseline) < -3
