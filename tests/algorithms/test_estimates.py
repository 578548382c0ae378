from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.algorithms import estimates


@pytest.mark.parametrize(
    ("passed", "of", "interval"), [(8, 10, (0.4902, 0.9433)), (0, 20, (0, 0.1611))]
)
def test_wilsons_interval(passed, of, interval):
    found = estimates.share([1] * passed + [0] * (of - passed))
    assert (found.low, found.high) == pytest.approx(interval, abs=1e-4)


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=5, max_size=5), min_size=1))
def test_pass_at_k_and_pass_to_the_k_count_every_choice_of_k(rewards):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates, "_RESAMPLES", 2)
        found = estimates.reward_estimates(rewards, passes_at=1)
    assert found["reward"].mean == pytest.approx(np.mean(rewards))
    for k in (2, 4, 5):
        choices = [each for row in rewards for each in combinations(row, k)]
        assert found[f"pass@{k}"].mean == pytest.approx(np.mean([max(c) == 1 for c in choices]))
        assert found[f"pass^{k}"].mean == pytest.approx(np.mean([min(c) == 1 for c in choices]))


def test_the_bootstrap_is_as_wide_as_the_normal_interval():
    values = np.random.default_rng(1).normal(3, 2, 400)
    found = estimates.mean(values)
    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.08)
    assert found.low < values.mean() == found.mean < found.high


def test_a_mean_over_tokens_weighs_rows_by_their_length():
    assert estimates.mean([4, 0], [1, 3]).mean == 1
