import statistics
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rollstream.algorithms.advantages import (
    has_signal,
    normalize,
    rollout_scores,
    scores_need_batch,
    turn_scores,
)
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.algorithm import AdvantageSettings, Normalization
from rollstream.schemas.records import Baseline

pytestmark = pytest.mark.filterwarnings("error")

LEVELS = st.sampled_from(["batch", "group", None])
NORMS = st.builds(
    Normalization,
    mean_level=LEVELS,
    std_level=LEVELS,
    mean_leave1out=st.booleans(),
    std_unbiased=st.booleans(),
)
ROLLOUT = st.lists(st.integers(-20, 20).map(lambda n: n / 4), max_size=3)
BATCHES = st.lists(st.lists(ROLLOUT, min_size=1, max_size=3), min_size=1, max_size=3)


def normalize_slowly(batch, norm):
    items = [(g, z) for g, group in enumerate(batch) for rollout in group for z in rollout]

    def pool(i, level):
        members = [j for j, (g, _) in enumerate(items) if level == "batch" or g == items[i][0]]
        return members, level == "group" and len(batch[items[i][0]]) == 1

    def centred(i):
        if norm.mean_level is None:
            return items[i][1]
        members, lone = pool(i, norm.mean_level)
        if norm.mean_leave1out and not lone:
            members.remove(i)
        elif norm.mean_leave1out:
            members = [i]
        return items[i][1] - statistics.fmean([items[j][1] for j in members] or [0])

    def scale(i):
        if norm.std_level is None:
            return 1
        members, lone = pool(i, norm.std_level)
        if norm.std_unbiased and (lone or len(members) == 1):
            return 1 + norm.eps
        squares = sum(centred(j) ** 2 for j in members)
        return (squares / (len(members) - norm.std_unbiased)) ** 0.5 + norm.eps

    return [centred(i) / scale(i) for i in range(len(items))]


@given(BATCHES, NORMS)
def test_normalize_equals_the_definition_value_by_value(batch, norm):
    rollouts = [rollout for group in batch for rollout in group]
    values = [z for rollout in rollouts for z in rollout]
    got = normalize(values, list(map(len, batch)), norm, list(map(len, rollouts)))
    np.testing.assert_allclose(got, normalize_slowly(batch, norm), atol=1e-9)


def test_the_default_is_grpo():
    scores = rollout_scores([1, 0, 0, 1, 5, 5], [4, 2], AdvantageSettings())
    z = 0.5 / (statistics.stdev([1, 0, 0, 1]) + 1e-5)
    assert scores == pytest.approx([z, -z, -z, z, 0, 0])


def test_rewards_are_shifted_then_scaled_then_clipped():
    settings = AdvantageSettings(
        reward_bias=-0.5, reward_scaling=10, reward_clip=6, reward_norm=None
    )
    assert rollout_scores([0, 1, 2, -1e308], [4], settings).tolist() == [-5, 5, 6, -6]


@given(NORMS)
def test_groups_can_be_scored_alone_unless_the_batch_is_needed(norm):
    settings = AdvantageSettings(reward_norm=norm.model_dump())
    groups = [[1, 0, 0], [3, 7]]
    alone = np.concatenate([rollout_scores(group, [len(group)], settings) for group in groups])
    together = rollout_scores([1, 0, 0, 3, 7], [3, 2], settings)
    assert np.allclose(alone, together) != scores_need_batch(settings)


def test_token_normalisation_weighs_rollouts_by_their_length():
    centring = Normalization(std_level=None)
    assert normalize([4, 0, 0, 0], [2], centring, [1, 3]).tolist() == [3, -1, -1, -1]


@pytest.mark.parametrize(
    ("rewards", "signal"),
    [([0, 1], True), ([0.1, 0.1, 0.1], False), ([0.0, -0.0], False), ([1], False), ([], False)],
)
def test_has_signal(rewards, signal):
    assert has_signal(rewards) is signal


def test_a_group_of_one_is_refused_with_settings_that_do_learn():
    lone = {"run": {"name": "a"}, "model": {"path": "m"}, "rollout": {"group_size": 1}}
    with pytest.raises(ValidationError, match=r"advantage\.reward_norm\.mean_level=batch"):
        Recipe(**lone)
    advice = {"reward_norm": {"mean_level": "batch", "std_level": "batch"}, "drop_no_signal": False}
    worse, better = rollout_scores([0, 1], [1, 1], Recipe(**lone, advantage=advice).advantage)
    assert worse < 0 < better


@pytest.mark.integration
def test_only_the_loss_needs_torch():
    imports = "from rollstream.algorithms import advantages, masks, staleness"
    code = f"import sys; {imports}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@given(st.lists(st.lists(st.floats(-9, 9), min_size=2, max_size=4), min_size=1, max_size=3), NORMS)
def test_turns_that_all_earn_the_reward_score_as_their_rollout_does(groups, norm):
    settings = AdvantageSettings(reward_norm=norm.model_dump(), reward_scaling=2, reward_clip=15)
    rewards, sizes = np.concatenate(groups), list(map(len, groups))
    turns = np.arange(len(rewards)) % 3 + 1
    scores = turn_scores(
        np.repeat(rewards, turns), np.arange(turns.sum()) + 1, turns, sizes, settings, None
    )
    assert scores == pytest.approx(np.repeat(rollout_scores(rewards, sizes, settings), turns))


@pytest.mark.parametrize("baseline", [None, Baseline(weight=1, mean=0.5, variance=0)])
def test_turns_that_differ_among_rollouts_that_do_not_get_scores_of_a_usual_size(baseline):
    sizes = [1] * 4 if baseline else [4]
    scores = turn_scores([1, 0] * 4, [3] * 8, [2] * 4, sizes, AdvantageSettings(), baseline)
    assert scores == pytest.approx([1, -1] * 4, abs=1e-3)
