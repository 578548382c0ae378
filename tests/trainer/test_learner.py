"""The learner's state: AdamW over several steps, steps that must change nothing, checkpoints."""

import math
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch

from rollstream.schemas.errors import RollstreamError
from rollstream.store.tensors import read_tensors
from tests.support import reference_trainer as reference
from tests.support.gradients import ADAMW, after_steps, weights_of
from tests.support.rank_pool import SHARDED, RankPool
from tests.support.reference_trainer import flat, make_batch, relative_error
from tests.support.tiny import write_tiny_model

IN_THE_SLOW_TIER = [(2, 0, "float32"), (2, 1, "float32"), (2, 2, "float32"), (2, 3, "bfloat16")]


def layouts(*cpu, gpu=()):
    on_cpu = [
        pytest.param((*layout, "cpu"), marks=[pytest.mark.slow] * (layout in IN_THE_SLOW_TIER))
        for layout in cpu
    ]
    on_gpu = [pytest.param((1, *layout, "gpu"), marks=pytest.mark.gpu) for layout in gpu]
    return pytest.mark.parametrize(
        "layout", on_cpu + on_gpu, ids=lambda layout: "ranks{}-zero{}-{}-{}".format(*layout)
    )


FLOAT32 = [(1, 0, "float32"), *((2, stage, "float32") for stage in range(4))]
BFLOAT16 = [(1, 0, "bfloat16"), (2, 2, "bfloat16"), (2, 3, "bfloat16")]
GPU_FLOAT32 = [(stage, "float32") for stage in range(4)]
GPU_BFLOAT16 = [(stage, "bfloat16") for stage in range(4)]
every_layout = layouts(*FLOAT32, *BFLOAT16, gpu=[(0, "float32"), *GPU_BFLOAT16])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), **SHARDED)


@pytest.fixture(scope="module")
def samples(folder):
    return make_batch(reference.load(folder))


@pytest.fixture
def start(pool_on, folder, layout):
    """Builds a new learner in place of the last."""
    size, stage, dtype, device = layout

    def start(**train):
        ranks = pool_on(size, device)
        settings = ADAMW | {"zero_stage": stage, "micro_batch_tokens": 60} | train
        ranks.start(folder, dtype=dtype, **settings)
        return ranks

    return start


def assert_same(got, expected, layout):
    # A GPU adds up in no fixed order.
    torch.testing.assert_close(got, expected, rtol=0, atol=0 if layout[-1] == "cpu" else 1e-3)
    assert (got - expected).abs().mean() < 1e-6


@layouts(*FLOAT32, gpu=GPU_FLOAT32)
def test_three_steps_equal_plain_adamw_with_clipping(start, folder, samples):
    model = reference.load(folder)
    initial = flat(reference.weights(model))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for sample in samples:
        reference.backward(model, [sample])
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
    moved = after_steps(start(), *([sample] for sample in samples)) - initial
    assert relative_error(moved, flat(reference.weights(model)) - initial) < 1e-3


@layouts(*BFLOAT16, gpu=GPU_BFLOAT16)
def test_updates_too_small_for_bfloat16_add_up_in_the_master_weights(start, samples):
    # The norms' weights start at 1, where bfloat16 rounds away a change below 0.0019.
    ranks = start(lr=1e-3, weight_decay=0)
    ranks.step(samples)
    assert (ranks.weights()[0]["model.norm.weight"] == 1).all()
    after_steps(ranks, *[samples] * 3)
    assert (ranks.weights()[0]["model.norm.weight"] != 1).any()


@every_layout
def test_steps_that_cannot_learn_leave_no_trace(start, samples, layout):
    expected = after_steps(start(), samples, samples)
    rejected = [s.model_copy(update={"keep": np.zeros_like(s.keep)}) for s in samples]
    ranks = start()
    ranks.step(rejected)
    before = after_steps(ranks, samples)

    metrics = ranks.step(rejected)[0]
    assert all(map(math.isfinite, metrics.values()))
    assert (metrics["masked_share"], metrics["loss"], metrics["grad_norm"]) == (1, 0, 0)
    huge = [*samples[:-1], samples[-1].model_copy(update={"advantages": [1e300] * 3})]
    failures = {
        "loss": ranks.attempt("step", huge),
        "gradient": ranks.attempt("step_with_an_infinite_slope_on_the_last_rank", samples),
    }
    for what, errors in failures.items():
        assert all(isinstance(error, RollstreamError) for error in errors)
        assert all(f"the {what} is not finite" in str(error) for error in errors)
    assert ranks.step(samples[:1], trial=True)[0]["grad_norm"] > 0
    assert torch.equal(weights_of(ranks), before)
    assert_same(after_steps(ranks, samples), expected, layout)


@layouts((1, 0, "float32"), (2, 3, "float32"))
def test_broken_weights_are_an_error_and_not_a_masked_step(start, samples):
    ranks = start()
    weights = ranks.weights()[0]
    weights["model.norm.weight"][0] = math.nan
    ranks.load_weights(weights)
    with pytest.raises(RollstreamError, match="not finite"):
        ranks.step(samples)


@every_layout
@pytest.mark.parametrize("steps", [0, 2], ids="after{}".format)
def test_a_checkpoint_continues_exactly(start, samples, layout, steps, tmp_path):
    ranks = start()
    saved = after_steps(ranks, *[samples] * steps)
    ranks.save_checkpoint(tmp_path / "wanted")
    expected = after_steps(ranks, samples[:1], samples[1:])
    ranks.save_checkpoint(tmp_path / "newer")

    for fresh in (False, True):
        ranks = start() if fresh else ranks
        ranks.load_checkpoint(tmp_path / "wanted")
        assert torch.equal(weights_of(ranks), saved)
        assert_same(after_steps(ranks, samples[:1], samples[1:]), expected, layout)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["newer", "wanted"]


@layouts((1, 0, "float32"), (2, 1, "float32"), (2, 3, "float32"))
def test_a_checkpoint_goes_on_under_any_other_layout(start, pool, folder, samples, tmp_path):
    ranks = start()
    saved = after_steps(ranks, samples, samples[:1])
    ranks.save_checkpoint(tmp_path)
    expected = after_steps(ranks, samples[1:]) - saved
    for size, stage in ((1, 0), (1, 2), (2, 2), (2, 3)):
        other = pool(size)
        other.start(folder, zero_stage=stage, **ADAMW)
        other.load_checkpoint(tmp_path)
        assert torch.equal(weights_of(other), saved)
        # The size of the step shows the moments and the step count.
        assert relative_error(after_steps(other, samples[1:]) - saved, expected) < 1e-3


@layouts(*FLOAT32, *BFLOAT16)
def test_the_recipes_learning_rate_wins_over_the_checkpoints(start, samples, tmp_path):
    ranks = start()
    saved = after_steps(ranks, samples)
    ranks.save_checkpoint(tmp_path)
    ranks = start(lr=0)
    ranks.load_checkpoint(tmp_path)
    assert torch.equal(after_steps(ranks, samples), saved)


@layouts((1, 0, "float32"))
def test_an_unusable_checkpoint_is_named(start, tmp_path):
    with pytest.raises(RollstreamError, match=r"cannot read the checkpoint in .*absent"):
        start().load_checkpoint(tmp_path / "absent")
    start().save_checkpoint(tmp_path)
    (state,) = tmp_path.rglob("*.safetensors")
    state.write_bytes(state.read_bytes()[:1000])
    with pytest.raises(RollstreamError, match="cannot read the checkpoint"):
        start().load_checkpoint(tmp_path)
    with pytest.raises(RollstreamError, match="cannot write"):
        start().save_checkpoint(state)


@layouts((2, 3, "bfloat16"))
def test_sharded_ranks_load_a_checkpoint_and_a_version_of_one_file(start, samples, tmp_path):
    ranks = start()
    first = after_steps(ranks, samples)
    ranks.save_checkpoint(tmp_path / "checkpoint")
    second = after_steps(ranks, samples)
    checksum, _ = ranks.publish(tmp_path / "version")
    ranks.load_checkpoint(tmp_path / "checkpoint")
    assert torch.equal(weights_of(ranks), first)
    ranks.load_version(tmp_path / "version", checksum)
    assert torch.equal(weights_of(ranks), second)


@every_layout
def test_loaded_weights_are_published_and_survive_a_step(start, folder, samples, layout, tmp_path):
    dtype = getattr(torch, layout[2])
    stock = reference.weights(reference.load(folder))
    other = {name: (weight * 0.9).to(dtype) for name, weight in stock.items()}
    ranks = start(lr=0)
    ranks.step(samples)
    ranks.load_weights(other)
    ranks.step(samples)  # copies the master weights over the parameters

    checksum, *rest = ranks.publish(tmp_path / "version")
    assert not any(rest)
    published = read_tensors(str(tmp_path / "version"), checksum)
    torch.testing.assert_close(published, other, rtol=0, atol=0)
    with pytest.raises(RollstreamError, match="do not fit"):
        ranks.load_weights(other | {"model.norm.weight": torch.ones(3)})
    assert torch.equal(weights_of(ranks), flat(other))


@pytest.mark.integration
def test_rank_zero_is_heard_by_all_and_its_death_ends_the_wait(tmp_path):
    with closing(RankPool(tmp_path, 2)) as ranks:
        assert ranks.broadcast_own_rank() == [{"from": 0}] * 2
        ranks.lose_rank_zero()
        with pytest.raises(RollstreamError, match="another trainer rank has stopped"):
            ranks.broadcast_own_rank()


@layouts((1, 0, "bfloat16"), (2, 3, "float32"))
def test_ranks_are_quiet_compile_nothing_and_listen_on_loopback(start, samples):
    ranks = start()
    ranks.step(samples)
    lines = ranks.output.read_text().splitlines()
    assert not [line for line in lines if "[Gloo]" not in line]
    assert not ranks.builds.exists()
    sockets = [c for p in ranks.processes for c in psutil.Process(p.pid).net_connections()]
    listening = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    assert listening
    assert listening <= {"127.0.0.1", "::1"}


@layouts((1, 0, "float32"), (2, 2, "float32"))
def test_a_version_is_written_beside_the_next_step_and_untouched_by_it(
    pool, layout, folder, samples, tmp_path
):
    ranks = pool(layout[0])
    ranks.start(folder, zero_stage=layout[1], **ADAMW)
    before = ranks.publish(tmp_path / "before")[0]
    assert ranks.publish_slowly_beside_a_step(tmp_path / "beside", samples)[0] == before
    assert ranks.publish(tmp_path / "after")[0] != before
