"""Training in 16 bits: the loss scale of float16, and the low bits of the master weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

from rollstream.schemas.errors import RunFailed
from rollstream.store.checkpoints import Block, LossScale
from rollstream.store.checksums import content_checksum
from rollstream.store.tensors import read_tensors, write_tensors
from rollstream.trainer import loss_scale
from rollstream.trainer.backends.base import reconciled
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.gradients import ADAMW, PLAIN_DESCENT, after_steps, applied_gradient, weights_of
from tests.support.reference_trainer import flat, make_batch, relative_error

LAYOUTS = {
    "zero0": (1, {}),
    "zero1": (2, {"zero_stage": 1}),
    "zero2": (2, {"zero_stage": 2}),
    "zero3": (2, {"zero_stage": 3}),
    "offload1": (2, {"zero_stage": 1, "offload": "optimizer"}),
    "offload2": (2, {"zero_stage": 2, "offload": "optimizer"}),
    "offload3": (2, {"zero_stage": 3, "offload": "all"}),
    "tensor": (2, {"zero_stage": 3, "parallel": {"tensor": 2}}),
    "context": (2, {"zero_stage": 1, "parallel": {"context": 2}}),
    "pipeline": (2, {"parallel": {"pipeline": 2}}),
}


def layouts(*quick, gpu=()):
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in LAYOUTS]
    cases += [pytest.param(f"{name}-gpu", marks=pytest.mark.gpu) for name in gpu]
    return pytest.mark.parametrize("layout", cases)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "qwen3", vocab_size=51)


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


@pytest.fixture(scope="module")
def samples(model):
    return make_batch(model)


@pytest.fixture
def start(pool_on, folder, layout):
    def start(optimizer=ADAMW, dtype="float16", **train):
        name, _, device = layout.partition("-")
        size, own = LAYOUTS[name]
        ranks = pool_on(size, device or "cpu")
        train = optimizer | own | {"micro_batch_tokens": 40} | train
        ranks.start(folder, dtype=dtype, ranks=size, **train)
        return ranks

    return start


def times(samples, factor):
    return [
        each.model_copy(update={"advantages": [factor * a for a in each.advantages]})
        for each in samples
    ]


def masters_of(ranks, folder):
    ranks.save_checkpoint(folder)
    masters = {name: each.float() * torch.nan for name, each in ranks.weights()[0].items()}
    for part in folder.glob("part-*/model.safetensors"):
        for name, block in load_file(part).items():
            name, kind, start = Block.parse(name)
            if kind == "weight":
                place = (slice(at, at + size) for at, size in zip(start, block.shape, strict=False))
                masters[name][tuple(place)] = block
    return masters


def scale_of_a_right_step(start, model, samples, factor=1, **train):
    """The advantages are multiplied by `factor`."""
    ranks = start(PLAIN_DESCENT | {"lr": PLAIN_DESCENT["lr"] / factor}, **train)
    gradient, metrics = applied_gradient(ranks, ranks.step, times(samples, factor))
    expected = reference.backward(model, samples)
    assert relative_error(gradient, flat(reference.gradients(model))) < 0.01
    assert metrics["grad_norm"] == pytest.approx(factor * expected["grad_norm"], rel=0.01)
    return metrics["loss_scale"]


@layouts("zero0", gpu=["zero0", "zero3"])
def test_an_update_that_overflows_is_done_again_at_a_lower_scale(start, model, samples):
    assert 1 < scale_of_a_right_step(start, model, samples, 64) < loss_scale.FIRST.value


@pytest.mark.parametrize("layout", ["zero0"])
def test_the_scale_saves_a_gradient_that_is_too_small_for_float16(start, model, samples):
    assert scale_of_a_right_step(start, model, samples, 2**-20) == loss_scale.FIRST.value


@layouts("zero0")
def test_passes_add_up_beyond_the_range_of_float16(start, model, samples):
    one = samples[0].model_copy(update={"advantages": [4.0] * 4})
    scale = scale_of_a_right_step(start, model, [one] * 8, micro_batch_tokens=1)
    assert scale * flat(reference.gradients(model)).abs().max() > torch.finfo(torch.float16).max


@layouts("zero0")
def test_a_gradient_that_no_scale_saves_fails_and_leaves_no_trace(start, samples):
    expected = after_steps(start(), samples[:1])
    ranks = start()
    for error in ranks.attempt("step_with_an_infinite_slope_on_the_last_rank", samples[:1]):
        assert isinstance(error, RunFailed)
        assert "the gradient is not finite" in str(error)
        assert "model.dtype=bfloat16" in str(error)
    assert torch.equal(after_steps(ranks, samples[:1]), expected)


@layouts("zero0")
def test_a_checkpoint_has_the_scale_and_may_lack_it(start, samples, tmp_path):
    ranks = start()
    lowered = ranks.step(times(samples, 1e4))[0]["loss_scale"]
    ranks.save_checkpoint(tmp_path)
    expected = after_steps(ranks, samples)
    start().load_checkpoint(tmp_path)
    assert ranks.step(samples)[0]["loss_scale"] == lowered
    assert torch.equal(weights_of(ranks), expected)

    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format": 1, "parts": manifest["parts"]}))
    ranks.load_checkpoint(tmp_path)
    assert ranks.step(samples)[0]["loss_scale"] > 100 * lowered


def test_the_scale_grows_after_quiet_updates_and_keeps_within_its_bounds():
    scale, seen = LossScale(value=loss_scale.MOST / 2), []
    for _ in range(3 * loss_scale.GROWTH_INTERVAL):
        seen.append(scale.value)
        scale = loss_scale.after_update(scale)
    assert seen.count(loss_scale.MOST / 2) == loss_scale.GROWTH_INTERVAL
    assert max(seen) == loss_scale.MOST
    while lower := loss_scale.after_overflow(scale):
        assert lower.value < scale.value
        scale = lower
    assert scale == LossScale(value=loss_scale.LEAST)


@layouts("zero0")
def test_a_float16_version_is_published_even_if_its_sum_overflows(start, tmp_path):
    ranks = start()
    weights = ranks.weights()[0]
    weights["model.norm.weight"][:] = 60_000
    ranks.load_weights(weights)
    checksum = ranks.publish_in_shards(tmp_path / "version", 1e9)[0]
    assert checksum == content_checksum(tmp_path / "version")
    stored = dict(read_tensors(str(tmp_path / "version"), checksum))
    torch.testing.assert_close(stored, weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_master_moves_the_least_that_makes_it_round_to_the_published_weight(dtype):
    random = torch.Generator().manual_seed(0)
    published = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    published = published[published.isfinite()].repeat(4)
    spacing = (published.float().abs() * torch.finfo(dtype).eps).clamp(min=1e-7)
    master = published.float() + spacing * torch.randn(len(published), generator=random)

    def rounds_right(values):
        return values.to(dtype).view(torch.int16) == published.view(torch.int16)

    found = reconciled(master, published)
    assert rounds_right(found).all()
    assert torch.equal(found[rounds_right(master)], master[rounds_right(master)])
    moved = (found != master) & (found != published.float())
    assert moved.float().mean() > 0.2
    assert not rounds_right(found.nextafter(master))[moved].any()
    assert torch.equal(reconciled(torch.full((2,), 3.0), torch.ones(2, dtype=dtype)), torch.ones(2))


@layouts("zero0", gpu=["zero0", "offload2", "tensor"])
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_an_inexact_resume_keeps_the_low_bits_and_a_rollback_does_not(
    start, samples, dtype, tmp_path
):
    ranks = start(dtype=dtype, lr=1e-6)
    initial = flat(masters_of(ranks, tmp_path / "initial"))
    ranks.step(samples)
    trained, published = flat(masters_of(ranks, tmp_path / "trained")), ranks.weights()[0]
    checksum = write_tensors(tmp_path / "version", published)

    # Other sums stand in for a GPU's: the step comes out a little differently.
    start(dtype=dtype, lr=1.05e-6).step(samples)
    assert ranks.checksum()[0] != checksum
    ranks.adopt(tmp_path / "version", checksum)
    assert ranks.checksum()[0] == checksum
    resumed = flat(masters_of(ranks, tmp_path / "resumed"))
    assert relative_error(resumed - initial, trained - initial) < 0.06
    assert relative_error(flat(published) - initial, trained - initial) > 0.5

    ranks.roll_back(tmp_path / "version", checksum)
    assert torch.equal(flat(masters_of(ranks, tmp_path / "rolled back")), flat(published))


@pytest.mark.parametrize("layout", ["zero0"])
@pytest.mark.parametrize(("before", "after"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_resume_in_another_type_loses_no_learning(start, samples, before, after, tmp_path):
    ranks = start(dtype=before, lr=1e-6)
    ranks.step(samples)
    trained = flat(masters_of(ranks, tmp_path / "checkpoint"))
    checksum = ranks.publish(tmp_path / "version")[0]
    start(dtype=after).load_checkpoint(tmp_path / "checkpoint")
    ranks.adopt(tmp_path / "version", checksum)
    assert torch.equal(flat(masters_of(ranks, tmp_path / "resumed")), trained)
