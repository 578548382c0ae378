"""The gradient that a step applies, read off the weights, against a plain reference.

`pytest -rP` shows the measured errors.
"""

import math

import numpy as np
import pytest
import torch

from rollstream.model.tree import cut, pack
from rollstream.trainer.batch import Batch, share_out
from rollstream.trainer.outline import SampleOutline
from tests.support import reference_trainer as reference
from tests.support.gradients import PLAIN_DESCENT, TOLERANCE, applied_gradient, check
from tests.support.rank_pool import SHARDED
from tests.support.records import recipe
from tests.support.reference_trainer import flat, make_batch, make_sample, relative_error
from tests.support.tiny import write_tiny_model

ICEPOP = {"metric": "ratio", "lower": 0.5, "upper": 5}
KPOP = {"metric": "binary_kl", "upper": 2}

stages = pytest.mark.parametrize("stage", range(4), ids="zero{}".format)
sizes = pytest.mark.parametrize("size", [1, 2], ids="ranks{}".format)


@pytest.fixture(scope="module")
def stale(tiny_model):
    """Samples from version 0."""
    return make_batch(reference.load(tiny_model))


@pytest.fixture(scope="module")
def folder(tiny_model, stale, tmp_path_factory):
    """Version 3."""
    model = reference.load(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in range(3):
        reference.backward(model, stale)
        optimizer.step()
    folder = tmp_path_factory.mktemp("version-3")
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


def with_logprobs(sample, planted):
    """A copy in which `planted` maps (rollout, position) to a new log-prob for the first reply."""
    sample = sample.model_copy(deep=True)
    for (rollout, position), logprob in planted.items():
        sample.trajectories[rollout].segments[1].logprobs[position] = logprob
    return sample


@sizes
@stages
@pytest.mark.parametrize("budget", [1, 40, 2048], ids="budget{}".format)
def test_the_gradient_at_a_lag_of_three(pool, folder, model, stale, size, stage, budget):
    ranks = pool(size)
    notices = ranks.start(folder, zero_stage=stage, micro_batch_tokens=budget, **PLAIN_DESCENT)
    assert notices == [None] * size
    metrics = check(ranks, model, stale)
    assert metrics["logprob_gap_mean"] > 0.1
    if (size, budget) == (1, 2048):
        assert metrics["packed_tokens"] == len(pack([t for s in stale for t in s.trajectories]))

    # Nothing of one step leaks into the next, which has another number of passes.
    ranks.load_weights(reference.weights(model))
    check(ranks, model, stale[:1])


@sizes
@stages
def test_a_planted_factor_of_two_fails_the_check(pool, folder, model, stale, size, stage):
    ranks = pool(size)
    ranks.start(folder, zero_stage=stage, **PLAIN_DESCENT)
    with pytest.raises(AssertionError, match="the gradient is wrong"):
        check(ranks, model, stale, step=ranks.step_with_half_the_denominator)


@stages
@pytest.mark.parametrize(
    ("groups", "work"), [([[30], [8, 8, 8]], [1, 3]), ([[8, 8, 8], [30]], [3, 1]), ([[5]], [0, 1])]
)
def test_a_rank_with_less_work_or_none(pool, folder, model, stage, groups, work):
    samples = [make_sample(model, seed, replies) for seed, replies in enumerate(groups)]
    outlines = [SampleOutline.of(each, recipe(), divided=True) for each in samples]
    (places,) = share_out(outlines, minibatches=1, shares=2)
    assert [len(cut(Batch.of(samples).trajectories[own], 14)) for own in places] == work
    ranks = pool(2)
    ranks.start(folder, zero_stage=stage, micro_batch_tokens=14, **PLAIN_DESCENT)
    check(ranks, model, samples)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("size", "device"), [(2, "cpu"), pytest.param(1, "gpu", marks=pytest.mark.gpu)]
)
def test_parameters_that_zero3_gathers_for_each_use(pool_on, tmp_path, tied, size, device):
    model = reference.load(write_tiny_model(tmp_path, tie_word_embeddings=tied, **SHARDED))
    batch = make_batch(model)
    ranks = pool_on(size, device)
    notices = ranks.start(tmp_path, zero_stage=3, micro_batch_tokens=30, **PLAIN_DESCENT)
    assert notices == [None] * size
    for samples in (batch, [make_sample(model, 0, [5])], batch[1:]):
        ranks.load_weights(reference.weights(model))
        check(ranks, model, samples)


@pytest.mark.parametrize(("size", "budget"), [(1, 2048), (1, 1), (2, 2048)])
def test_the_loss_is_a_mean_over_the_batchs_tokens(pool, folder, model, size, budget):
    sample = make_sample(model, 0, [1, 3], advantages=[-4.0, 0.0])
    ranks = pool(size)
    ranks.start(folder, micro_batch_tokens=budget, **PLAIN_DESCENT)
    assert check(ranks, model, [sample])["loss"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("size", "stage"), [(1, 0), (2, 3)])
@pytest.mark.parametrize(
    ("block", "weigh", "masked"),
    [
        (ICEPOP, reference.icepop, [(0, 0), (0, 3), (1, 1), (1, 2), (2, 0)]),
        (KPOP, reference.kpop, [(0, 0), (2, 0)]),
    ],
    ids=["icepop", "kpop"],
)
def test_wrong_logprobs_are_masked_and_get_no_gradient(
    pool, folder, model, size, stage, block, weigh, masked
):
    honest = make_sample(model, 4, [4, 4, 4])
    true = [t.segments[1].logprobs for t in honest.trajectories]
    # Certain, impossible, a ratio just outside the band on each side, one inside, nearly certain.
    planted = {(0, 0): 0, (0, 3): -1000, (1, 1): true[1][1] + 0.8, (1, 2): true[1][2] - 1.7}
    planted |= {(1, 3): true[1][3] - 1.5, (2, 0): -0.01}
    assert [at for at, b in planted.items() if weigh(true[at[0]][at[1]], b) is None] == masked
    ranks = pool(size)
    ranks.start(folder, zero_stage=stage, rejection_sampling=block, **PLAIN_DESCENT)
    metrics = check(ranks, model, [with_logprobs(honest, planted)], weigh)
    assert metrics["kept_tokens"] == 12 - len(masked)
    assert metrics["clamped_share"] == (2 / 12 if block is KPOP else 0)


@sizes
def test_a_token_without_a_logprob_is_set_aside_and_counted(pool, folder, model, stale, size):
    samples = [with_logprobs(stale[0], {(0, 1): math.nan, (2, 0): -math.inf}), *stale[1:]]
    ranks = pool(size)
    ranks.start(folder, **PLAIN_DESCENT)
    assert check(ranks, model, samples)["non_finite_tokens"] == 2


@stages
def test_the_maskers_verdict_counts_even_if_it_empties_a_pass(pool, folder, model, stale, stage):
    keeps = [np.zeros_like(stale[0].keep), np.arange(len(stale[1].keep)) % 3 > 0, stale[2].keep]
    samples = [s.model_copy(update={"keep": keep}) for s, keep in zip(stale, keeps, strict=True)]
    ranks = pool(2)
    ranks.start(folder, zero_stage=stage, micro_batch_tokens=20, **PLAIN_DESCENT)
    check(ranks, model, samples)


@sizes
@stages
def test_clipping_shortens_only_a_long_gradient(pool, folder, model, stale, size, stage):
    short = [s.model_copy(update={"advantages": [a / 8 for a in s.advantages]}) for s in stale]
    norm = reference.backward(model, stale)["grad_norm"]
    clipped = flat(reference.gradients(model)) / 4
    ranks = pool(size)
    ranks.start(folder, zero_stage=stage, **PLAIN_DESCENT | {"max_grad_norm": norm / 4})
    gradient, metrics = applied_gradient(ranks, ranks.step, stale)
    assert relative_error(gradient, clipped) < TOLERANCE
    assert metrics["grad_norm"] == pytest.approx(norm, rel=TOLERANCE)

    ranks.load_weights(reference.weights(model))
    check(ranks, model, short)


@stages
def test_bfloat16_is_close_on_two_ranks(pool, folder, model, stale, stage):
    ranks = pool(2)
    ranks.start(folder, dtype="bfloat16", zero_stage=stage, micro_batch_tokens=40, **PLAIN_DESCENT)
    check(ranks, model, stale, tolerance=0.1)


@pytest.mark.gpu
@stages
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", TOLERANCE), ("bfloat16", 0.1)])
def test_the_gradient_on_a_gpu(pool_on, folder, model, stale, stage, dtype, tolerance):
    ranks = pool_on(1, "gpu")
    ranks.start(folder, dtype=dtype, zero_stage=stage, micro_batch_tokens=40, **PLAIN_DESCENT)
    check(ranks, model, stale, tolerance=tolerance)


@pytest.mark.gpu
def test_the_cpu_can_be_chosen_beside_a_gpu(pool, folder, model, stale):
    ranks = pool(1)
    ranks.start(folder, zero_stage=2, **PLAIN_DESCENT)
    check(ranks, model, stale)
