from math import exp, inf, log, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.algorithms.masks import WEIGHT_CEILING, reject
from rollstream.schemas.recipe.algorithm import RejectionSampling

pytestmark = pytest.mark.filterwarnings("error")

ICEPOP = RejectionSampling(metric="ratio", lower=0.5, upper=5)
KPOP = RejectionSampling(metric="binary_kl", upper=2)
EVERY_BLOCK = [None] + [
    RejectionSampling(level=level, agg=agg, metric=metric, action=action)
    for level, agg in [("token", "mean"), *(("sequence", agg) for agg in ("sum", "mean", "max"))]
    for metric in ("ratio", "kl_k1", "kl_k2", "kl_k3", "binary_kl")
    for action in (("mask", "clamp") if metric == "ratio" else ("mask",))
]
ANY_FLOAT32 = st.floats(width=32)
ROLLOUTS = st.lists(st.lists(st.tuples(ANY_FLOAT32, ANY_FLOAT32), max_size=4), max_size=4)


def judge(rollouts, settings):
    prox, behaviour = np.array([t for r in rollouts for t in r], np.float32).reshape(-1, 2).T
    return reject(prox, behaviour, list(map(len, rollouts)), settings)


def test_icepop_keeps_ratios_inside_its_band():
    verdict = judge([[(-9 + log(ratio), -9) for ratio in (0.49, 0.51, 1, 4.9, 5.1)]], ICEPOP)
    assert verdict.keep.tolist() == [False, True, True, True, False]
    assert verdict.weight == pytest.approx([0, 0.51, 1, 4.9, 0], rel=1e-5)
    assert (verdict.filtered, verdict.clamped, verdict.non_finite) == (2, 0, 0)


def test_kpop_judges_probabilities_in_both_directions_and_not_their_ratio():
    pairs = [(1e-3, 1e-6), (0.5, 0.4), (0.5, 1e-3), (1e-3, 0.5)]
    verdict = judge([[(log(p), log(q)) for p, q in pairs]], KPOP)
    assert verdict.keep.tolist() == [True, True, False, False]


def test_kpop_keeps_a_token_that_both_sides_are_certain_of():
    verdict = judge([[(0, 0), (-1000, -1000), (0, -1000), (-1000, 0)]], KPOP)
    assert verdict.weight.tolist() == [1, 1, 0, 0]


def test_kl_metrics_cap_the_weight():
    verdict = judge([[(-3, -18), (-1, -2)]], KPOP.model_copy(update={"max_weight": 3}))
    assert verdict.weight == pytest.approx([3, exp(1)])
    assert verdict.clamped == verdict.filtered == 1


def test_clamp_keeps_tokens_and_bounds_their_weights():
    verdict = judge(
        [[(-5, -1), (-1, -1), (0, -1000)]], ICEPOP.model_copy(update={"action": "clamp"})
    )
    assert verdict.weight.tolist() == [0.5, 1, 5]
    assert verdict.clamped == verdict.filtered == 2


def test_without_the_block_the_weight_is_still_applied():
    verdict = judge([[(-1, -4), (-4, -1), (0, -1000)]], None)
    assert verdict.weight == pytest.approx([exp(3), exp(-3), WEIGHT_CEILING])


@pytest.mark.parametrize(("agg", "kept"), [("sum", False), ("max", True), ("mean", True)])
def test_a_rollout_shares_one_score_and_the_mean_weight(agg, kept):
    settings = RejectionSampling(level="sequence", agg=agg, upper=3)
    verdict = judge([[(-1, -2), (-1, -1.5)], [], [(-1, -1)]], settings)
    assert verdict.weight == pytest.approx([kept * exp(0.75), kept * exp(0.75), 1])


@pytest.mark.parametrize("bad", [(-1, nan), (nan, -1), (-inf, -1), (-1, inf), (-inf, -inf)])
def test_a_non_finite_token_is_dropped_and_does_not_touch_its_rollout(bad):
    good = [(-1, -1.25), (-2, -2.5)]
    for settings in EVERY_BLOCK:
        verdict = judge([[good[0], bad, good[1]]], settings)
        assert verdict.keep.tolist() == [True, False, True]
        assert verdict.weight[[0, 2]].tolist() == judge([good], settings).weight.tolist()
        assert verdict.non_finite == verdict.filtered == 1


@given(ROLLOUTS)
def test_any_numbers_give_bounded_weights_that_do_not_depend_on_other_rollouts(rollouts):
    for settings in EVERY_BLOCK:
        verdict = judge(rollouts, settings)
        assert np.all(verdict.weight >= 0)
        assert np.all(verdict.weight <= (5 if settings else WEIGHT_CEILING))
        assert not verdict.weight[~verdict.keep].any()
        alone = [w for rollout in rollouts for w in judge([rollout], settings).weight]
        assert verdict.weight == pytest.approx(alone)
