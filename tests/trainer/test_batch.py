import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.model.tree import pack
from rollstream.schemas.events import Baseline
from rollstream.schemas.recipe_algorithm import AdvantageSettings
from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from rollstream.trainer.batch import Batch

DEFAULTS = AdvantageSettings()


def sample(number, lengths, rewards=None, prompt=5):
    """Replies that share nothing but their prompt. Rollout i has the logged score 10·number + i."""
    trajectories = [
        Trajectory(
            group=str(number),
            group_size=len(lengths),
            rollout=f"{number}-{index}",
            reward=float(rewards[index] if rewards else index),
            segments=[
                Segment(tokens=[number] * prompt),
                Segment(tokens=[100 + index] * length, logprobs=[-1.0] * length, version=0),
            ],
        )
        for index, length in enumerate(lengths)
    ]
    return Sample(
        group=str(number),
        trajectories=trajectories,
        advantages=[10.0 * number + index for index in range(len(lengths))],
        keep=np.arange(sum(lengths)) % 3 > 0,
    )


def parts(batch):
    return [part for own in batch.passes for part in own]


def advantages(samples, **settings):
    batch = Batch.of(samples, AdvantageSettings(**settings), budget=1, ranks=2)
    return np.concatenate([part.advantages for part in parts(batch)]).tolist()


@given(
    st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=5), min_size=1, max_size=5),
    st.integers(1, 80),
    st.integers(1, 6),
)
def test_every_token_is_in_one_pass_with_its_own_advantage_and_mask(groups, budget, ranks):
    samples = [sample(number, lengths) for number, lengths in enumerate(groups)]
    batch = Batch.of(samples, DEFAULTS, budget=budget, ranks=ranks)
    assert batch.sampled_tokens == sum(map(sum, groups))
    assert len(batch.passes) == ranks
    assert len({len(own) for own in batch.passes}) == 1

    rollouts = [t.rollout for part in parts(batch) for t in part.trajectories]
    assert rollouts == [t.rollout for s in samples for t in s.trajectories]
    keep = np.concatenate([part.keep for part in parts(batch)])
    assert keep.tolist() == np.concatenate([s.keep for s in samples]).tolist()
    for part in parts(batch):
        scores = [int(t.rollout.replace("-", "")) for t in part.trajectories]
        lengths = np.array([t.sampled_count for t in part.trajectories], int)
        assert part.advantages.tolist() == np.repeat(scores, lengths).tolist()
        assert len(part.keep) == lengths.sum()
        assert len(pack(part.trajectories)) <= budget or len(part.trajectories) == 1


@pytest.mark.parametrize(
    ("samples", "rollouts"),
    [
        ([sample(n, [9] * 4) for n in range(4)], [8, 8]),
        ([sample(0, [9] * 8)], [4, 4]),
        ([sample(0, [41, 41]), sample(1, [11] * 8)], [2, 8]),
        # A shared prompt is paid for once.
        ([sample(0, [1] * 8, prompt=100), sample(1, [51, 51], prompt=1)], [8, 2]),
    ],
)
def test_ranks_get_about_equal_packed_tokens(samples, rollouts):
    batch = Batch.of(samples, DEFAULTS, budget=2048, ranks=2)
    assert [len(part.trajectories) for part in parts(batch)] == rollouts


def test_group_level_scores_come_from_the_log():
    assert advantages([sample(1, [1, 2]), sample(2, [1])]) == [10, 11, 11, 20]


def test_batch_level_scores_come_from_the_raw_rewards():
    samples = [sample(1, [1, 2], rewards=[0, 1]), sample(2, [1], rewards=[5])]
    norm = {"mean_level": "batch", "std_level": None}
    assert advantages(samples, reward_scaling=2, reward_norm=norm) == [-4, -2, -2, 6]


def test_token_normalisation_sees_the_whole_batch():
    samples = [sample(1, [1, 2]), sample(2, [1])]
    assert advantages(samples, adv_norm={"std_level": None}) == [-3, -2, -2, 7]


def test_a_lone_rollout_is_compared_with_the_baseline_and_a_group_keeps_its_scores():
    samples = [sample(0, [1], [3]), sample(1, [1, 1], [0, 1])]
    baseline = Baseline(weight=9, mean=1, variance=16)
    batch = Batch.of(samples, DEFAULTS, budget=99, ranks=1, baseline=baseline)
    assert parts(batch)[0].advantages == pytest.approx([0.5, 10, 11], abs=1e-3)


def with_branches(logged, returns):
    first = logged.trajectories[0]
    prompt, reply = first.segments
    branches = [reply.model_copy(update={"parent": 0, "turn_return": each}) for each in returns]
    trajectories = [
        first.model_copy(update={"segments": [prompt, *branches]}),
        *logged.trajectories[1:],
    ]
    keep = np.ones(sum(each.sampled_count for each in trajectories), bool)
    return logged.model_copy(update={"trajectories": trajectories, "keep": keep})


def test_a_rollout_counts_once_in_its_baseline_however_many_branches_it_has():
    branched = with_branches(sample(0, [1, 1], [1, 0]), [1.0] * 5)
    assert advantages([branched], reward_norm={"std_level": None}) == [0.5] * 5 + [-0.5]


def test_each_turn_is_scored_by_its_own_return():
    by_turn = with_branches(sample(0, [1, 1], [1, 0]), [0.5, 1.5])
    assert advantages([by_turn], reward_norm={"std_level": None}) == [0, 1, -0.5]
