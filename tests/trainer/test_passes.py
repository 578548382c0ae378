"""Passes that run out of memory, and what a step costs the more for having many passes."""

from contextlib import closing

import numpy as np
import pytest

from rollstream.model.logprobs import CHUNK_ROWS, chunk_rows, logit_bytes
from rollstream.schemas.errors import RunFailed
from rollstream.trainer.passes import shortage_notices
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.gradients import PLAIN_DESCENT, TOLERANCE, TOLERANCES, applied_gradient, check
from tests.support.rank_pool import SHARDED, RankPool
from tests.support.reference_trainer import make_sample, relative_error
from tests.support.tiny import write_tiny_model
from tests.support.trainer_cases import off_policy, slow

BUDGET = 14
"""Cuts each group of `samples` into two passes of several rollouts."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), **SHARDED)


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


@pytest.fixture(scope="module")
def samples(model):
    return [off_policy(make_sample(model, seed, [3] * 8, prompt=2)) for seed in (1, 2)]


def step_failing_at(ranks, *failing):
    return lambda samples: [metrics for metrics, _ in ranks.step_running_out(samples, failing)]


@pytest.mark.parametrize(
    ("size", "stage", "dtype", "offload"),
    [
        slow(1, 3, "float32", "none"),
        (2, 1, "float16", "none"),
        slow(1, 0, "float32", "none"),
        slow(1, 2, "float32", "none"),
        slow(2, 0, "float32", "none"),
        slow(2, 1, "float32", "none"),
        slow(2, 1, "bfloat16", "none"),
        slow(2, 1, "float32", "optimizer"),
        slow(1, 2, "bfloat16", "none"),
        slow(1, 2, "float16", "optimizer"),
        slow(1, 3, "float16", "none"),
        slow(1, 3, "bfloat16", "all"),
    ],
)
def test_the_gradient_is_the_same_wherever_a_pass_breaks_off(
    pool, folder, model, samples, size, stage, dtype, offload
):
    ranks, tolerance = pool(size), TOLERANCES[dtype]
    train = {"zero_stage": stage, "offload": offload, "micro_batch_tokens": BUDGET}
    ranks.start(folder, dtype=dtype, **train, **PLAIN_DESCENT)
    batch = samples[:size]
    ranks.step(batch)  # finds its loss scale
    ranks.load_weights(reference.weights(model))
    metrics, allocations = ranks.step_running_out(batch, ())[-1]
    assert not list(shortage_notices(metrics))
    for failing in np.linspace(1, allocations, 6, dtype=int).tolist():
        ranks.load_weights(reference.weights(model))
        step = step_failing_at(ranks, failing)
        metrics = check(ranks, model, batch, step=step, tolerance=tolerance)
        assert metrics["pass_limit"] <= BUDGET / 2
    ranks.load_weights(reference.weights(model))
    assert check(ranks, model, batch, tolerance=tolerance)["pass_limit"] == metrics["pass_limit"]


def test_stage_two_tries_again_after_one_ranks_forward_pass(pool, folder, model, samples):
    ranks = pool(2)
    ranks.start(folder, zero_stage=2, micro_batch_tokens=BUDGET, **PLAIN_DESCENT)
    _, allocations = ranks.step_running_out(samples, ())[-1]
    for failing in (20, allocations // 2 + 20):  # the second comes after a reduction
        ranks.load_weights(reference.weights(model))
        assert check(ranks, model, samples, step=step_failing_at(ranks, failing))["pass_limit"]


@pytest.mark.slow
def test_a_rank_that_cannot_try_again_says_why_and_leaves_none_waiting(folder, samples, tmp_path):
    with closing(RankPool(tmp_path, 2)) as ranks:
        ranks.start(folder, zero_stage=3, micro_batch_tokens=BUDGET)
        error, others = ranks.attempt_until_the_last_rank_exits("step_running_out", samples, [50])
    assert isinstance(error, RunFailed)
    assert "rank 1 ran out of memory in a pass of" in str(error)
    assert "lower train.micro_batch_tokens" in str(error)
    assert all(isinstance(each, Exception) for each in others)


def test_a_lone_rollout_gets_recomputation_and_then_a_clear_error(pool, folder, model, samples):
    ranks = pool(2)
    ranks.start(folder, micro_batch_tokens=1, **PLAIN_DESCENT)
    metrics = check(ranks, model, samples[:1], step=step_failing_at(ranks, 50))
    ((_, notice),) = shortage_notices(metrics)
    assert "train.gradient_checkpointing=true" in notice

    ranks.load_weights(reference.weights(model))
    for error in ranks.attempt("step_running_out", samples[:1], [50]):
        assert isinstance(error, RunFailed)
        assert "one rollout of 4 tokens does not fit" in str(error)
    check(ranks, model, samples[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections", [{"moe": {"aux_loss_weight": 0.1}}, {"algorithm": "ppo"}], ids=["experts", "critic"]
)
def test_scoring_passes_and_expert_counts_start_over_too(pool, tmp_path, sections):
    model = reference.load(write_model(tmp_path, "qwen3_moe"))
    batch, ranks = [make_sample(model, 1, [3] * 8, prompt=2)], pool(1)
    settings = PLAIN_DESCENT | {
        "micro_batch_tokens": BUDGET,
        "minibatches": 1,
        "sections": sections,
    }
    ranks.start(tmp_path, **settings)
    ((_, allocations),) = ranks.step_running_out(batch, ())

    def gradient(*failing):
        ranks.start(tmp_path, **settings)
        moved, metrics = applied_gradient(ranks, step_failing_at(ranks, *failing), batch)
        assert bool(metrics.pop("pass_limit", None)) == bool(failing)
        return moved, metrics | {"packed_tokens": 0}

    expected, expected_metrics = gradient()
    for failing in (allocations // 8, allocations - 20):
        moved, metrics = gradient(failing)
        assert relative_error(moved, expected) < TOLERANCE
        assert metrics == pytest.approx(expected_metrics, rel=TOLERANCE, abs=1e-6)


@pytest.mark.parametrize(
    ("train", "once"),
    [
        ({"zero_stage": 0}, True),
        ({"zero_stage": 1}, True),
        ({"zero_stage": 1, "dtype": "bfloat16"}, True),
        slow({"zero_stage": 1, "parallel": {"context": 2}}, True),
        ({"zero_stage": 2}, False),
    ],
    ids=str,
)
def test_gradients_are_reduced_once_below_stage_two(pool, folder, model, samples, train, once):
    ranks = pool(2)
    ranks.start(folder, ranks=2, micro_batch_tokens=BUDGET, **train)
    one, several = (ranks.floats_reduced_in_a_step(b)[0] for b in (few(model), samples * 2))
    assert one >= model.num_parameters()
    assert several < 1.01 * one if once else several > 2 * one


def few(model):
    """One pass on each rank."""
    return [make_sample(model, 0, [3, 3], prompt=2)]


def test_chunks_of_logits_grow_with_the_device_and_stay_a_small_part_of_it():
    sizes = [chunk_rows(151_936, memory) for memory in (None, 8e9, 40e9, 80e9)]
    assert sizes == [CHUNK_ROWS, CHUNK_ROWS, 2 * CHUNK_ROWS, 5 * CHUNK_ROWS]
    for memory in (16e9, 24e9, 80e9, 141e9):
        for vocabulary in (49_152, 151_936):
            assert logit_bytes(vocabulary, 1e6, trains=True, memory=memory) < memory / 10
