from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.model.tree import pack
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch, divide, share_out
from rollstream.trainer.outline import SampleOutline
from tests.support.records import recipe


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


def whole(samples, baseline=None, **sections):
    return with_advantages(Batch.of(samples), samples, recipe(**sections), baseline)


def parts(samples, minibatches=1, *, ranks, budget, unit=1):
    """Every pass, by minibatch and then by rank."""
    outlines = [SampleOutline.of(each, recipe(), divided=True) for each in samples]
    places = share_out(outlines, minibatches=minibatches, shares=ranks, unit=unit)
    assert {len(of_shares) for of_shares in places} == {ranks}
    batch, columns = whole(samples), ["advantages"]
    shares = [Batch.joined([batch[each[n]] for each in places], columns) for n in range(ranks)]
    plans = [divide(own, places, n, budget=budget, unit=unit) for n, own in enumerate(shares)]
    return [
        own[plan.rollouts][part]
        for of_ranks in zip(*plans, strict=True)
        for own, plan in zip(shares, of_ranks, strict=True)
        for part in plan.passes
    ]


def advantages(samples, **settings):
    return whole(samples, advantage=settings).advantages.tolist()


@given(
    st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=5), min_size=1, max_size=5),
    st.integers(1, 80),
    st.integers(1, 6),
    st.integers(1, 3),
)
def test_every_token_is_in_one_pass_with_its_own_advantage_and_mask(groups, budget, ranks, count):
    samples = [sample(number, lengths) for number, lengths in enumerate(groups)]
    passes = parts(samples, count, budget=budget, ranks=ranks)
    assert Batch.of(samples).counted_tokens == sum(map(sum, groups))

    rollouts = [t.rollout for part in passes for t in part.trajectories]
    assert rollouts == [t.rollout for s in samples for t in s.trajectories]
    keep = np.concatenate([part.keep for part in passes])
    assert keep.tolist() == np.concatenate([s.keep for s in samples]).tolist()
    for part in passes:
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
    assert [len(part.trajectories) for part in parts(samples, budget=2048, ranks=2)] == rollouts


@given(st.lists(st.tuples(*[st.integers(1, 20)] * 2), min_size=1, max_size=6), st.integers(1, 4))
def test_a_pair_stays_in_one_pass_on_one_rank(pairs, ranks):
    samples = [sample(number, lengths) for number, lengths in enumerate(pairs)]
    passes = [part.trajectories for part in parts(samples, 2, budget=9, ranks=ranks, unit=2)]
    assert [t.rollout for own in passes for t in own[::2]] == [f"{n}-0" for n in range(len(pairs))]
    assert all(len(own) % 2 == 0 for own in passes)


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
    assert whole(samples, baseline).advantages == pytest.approx([0.5, 10, 11], abs=1e-3)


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


def cut_short(logged):
    first, *others = logged.trajectories
    ended = first.model_copy(update={"finish": "length"})
    return logged.model_copy(update={"trajectories": [ended, *others]})


def test_a_reply_that_was_cut_short_can_score_nothing():
    assert advantages([cut_short(sample(1, [2, 1]))], mask_no_eos_with_zero=True) == [0, 0, 11]


def test_only_a_reply_that_was_cut_short_counts_on_the_value_after_it():
    samples = [cut_short(sample(1, [2, 1]))]
    batch = replace(Batch.of(samples), values=np.array([1.0, 2, 3]))
    settings = recipe(advantage={"discount": 0.5})
    batch = with_advantages(batch, samples, settings, None, np.array([8.0, 100]))
    assert batch.returns.tolist() == [7, 14, 11]
    assert batch.advantages.tolist() == [6, 12, 8]


def test_returns_by_turn_outlast_a_kl_reward_and_a_token_without_a_logprob():
    (by_turn,) = samples = [with_branches(sample(0, [1, 1], [1, 0]), [0.5, 1.5])]
    by_turn.trajectories[1].segments[1].logprobs[0] = np.nan
    settings = recipe(advantage={"reward_norm": None, "kl_ctl": 0.25})
    batch = replace(Batch.of(samples), reference=np.array([-2.0, -3, -1]))
    assert with_advantages(batch, samples, settings).advantages.tolist() == [-0.25, 1, 0]


def test_a_reply_that_spans_two_versions_is_one_turn():
    prompt, reply = sample(0, [2]).trajectories[0].segments
    segments = [prompt, reply, reply, prompt, reply, reply.model_copy(update={"parent": 0})]
    rollout = Trajectory(group="g", group_size=1, rollout="r", segments=segments)
    assert rollout.turn_lengths() == [4, 2, 2]
