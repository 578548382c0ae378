"""Tensor, context, expert and pipeline parallelism, against a plain single-process gradient.

`pytest -rP` shows the measured errors.
"""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rollstream.schemas.errors import InputError, RunFailed
from rollstream.store.checksums import content_checksum
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.gradients import (
    ADAMW,
    PLAIN_DESCENT,
    TOLERANCE,
    after_steps,
    applied_gradient,
    check,
    weights_of,
)
from tests.support.records import recipe
from tests.support.reference_trainer import flat, make_batch, make_sample, relative_error
from tests.support.trainer_cases import MODELS, layout


def by_size(*cases):
    """Four ranks crawl on a small machine."""
    marked = [pytest.param(*each, marks=[pytest.mark.slow] * (each[1] > 2)) for each in cases]
    return pytest.mark.parametrize(("name", "size", "parallel"), marked)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a model's folder, the model and a ragged batch."""

    @cache
    def case(name):
        architecture, changes = MODELS.get(name, (name, {}))
        folder = write_model(tmp_path_factory.mktemp(name), architecture, **changes)
        return folder, (model := reference.load(folder)), make_batch(model)

    return case


@pytest.fixture
def start(pool, case):
    def start(name, size, parallel, optimizer=PLAIN_DESCENT, **train):
        train = optimizer | {"zero_stage": 3, "micro_batch_tokens": 30} | train
        pool(size).start(case(name)[0], ranks=size, parallel=layout(parallel), **train)
        return pool(size)

    return start


ALONE_AND_WITH_DATA = [
    (name, size, parallel)
    for name in ("dense", "moe")
    for size in (2, 4)
    for parallel in ("t2", "c2", "e2", "p2")
    if (name, parallel) != ("dense", "e2")
]
TOGETHER = [
    *(("moe", 4, each) for each in ("t2 e2", "t2 e4", "c2 e4", "p2 e2", "t2 p2 e2", "")),
    *(("dense", 4, each) for each in ("t2 c2", "t2 p2", "c2 p2", "c4", "p4")),
    ("moe", 2, "t2 e2"),
    ("mixed", 4, "p2 e2"),
]


@by_size(*ALONE_AND_WITH_DATA, *TOGETHER)
def test_the_gradient_and_a_planted_factor_of_two(start, case, name, size, parallel):
    _, model, batch = case(name)
    ranks = start(name, size, parallel)
    check(ranks, model, batch)
    # With two tokens to compute, some ranks have no rollout, no stretch of it or no expert in use.
    ranks.load_weights(reference.weights(model))
    check(ranks, model, [make_sample(model, 0, [1], prompt=2)])
    ranks.load_weights(reference.weights(model))
    with pytest.raises(AssertionError, match="the gradient is wrong"):
        check(ranks, model, batch[:1], step=ranks.step_with_half_the_denominator)


@pytest.mark.parametrize(
    ("parallel", "train"),
    [
        ("t2 e2", {"zero_stage": 0}),
        ("p2", {"zero_stage": 1}),
        ("c2 e2", {"zero_stage": 2, "gradient_checkpointing": True}),
        ("p2 e2", {"offload": "all", "gradient_checkpointing": True}),
        ("", {"offload": "all"}),
        ("", {"offload": "optimizer"}),
        ("", {"offload": "optimizer", "zero_stage": 1}),
        ("", {"offload": "optimizer", "zero_stage": 2}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_gradient_at_other_stages_and_offloaded(start, case, parallel, train):
    check(start("moe", 4, parallel, **train), *case("moe")[1:])


@pytest.mark.parametrize(
    ("name", "parallel"),
    [("llama", "t2"), ("phi3", "t2"), ("mistral", "p2"), ("qwen3_next", "p2"), ("mixtral", "e2")],
)
@pytest.mark.slow
def test_the_gradient_of_other_architectures(start, case, name, parallel):
    check(start(name, 2, parallel), *case(name)[1:])


@pytest.mark.parametrize("parallel", ["t2 e2", "c2 p2"])
@pytest.mark.slow
def test_bfloat16_is_close(start, case, parallel):
    name = "moe" if "e" in parallel else "dense"
    ranks, (_, model, batch) = start(name, 4, parallel, dtype="bfloat16"), case(name)
    gradient, _ = applied_gradient(ranks, ranks.step, batch)
    reference.backward(model, batch)
    assert relative_error(gradient, flat(reference.gradients(model))) < 0.1


LORA = {"lora": {"rank": 3}}
PPO = {"algorithm": "ppo"}


@pytest.mark.parametrize(
    ("sections", "parallel"),
    [(LORA, ""), (LORA, "t2 p2"), (PPO, "c2 p2"), (PPO, "t2")],
    ids=["lora-zero3", "lora-t2p2", "ppo-c2p2", "ppo-t2"],
)
@pytest.mark.slow
def test_adapters_and_a_critic_learn_as_on_one_rank(start, case, sections, parallel):
    batch, moves = case("dense")[2], []
    for size, each, stage in ((1, "", 0), (4, parallel, 3)):
        ranks = start("dense", size, each, ADAMW, zero_stage=stage, sections=sections)
        before = weights_of(ranks)
        moves.append(after_steps(ranks, batch, batch) - before)
    assert relative_error(*moves) < 1e-3


@pytest.mark.parametrize("parallel", ["", "t2 p2"])
@pytest.mark.slow
def test_embeddings_beside_adapters_learn_as_on_one_rank(start, case, parallel):
    sections = {"lora": {"rank": 3, "embeddings": True}}
    test_adapters_and_a_critic_learn_as_on_one_rank(start, case, sections, parallel)


@pytest.mark.parametrize("parallel", ["", "t2 p2"])
@pytest.mark.slow
def test_a_reference_in_the_trainer_gives_what_the_maskers_does(start, case, parallel, tmp_path):
    other = reference.load(write_model(tmp_path, "llama", vocab_size=51))
    batch, scored = case("dense")[2], []
    for sample in batch:
        segments = (each for t in sample.trajectories for each in reference.sampled_segments(t))
        own = [reference.logprobs(other, c, s.tokens.tolist(), s.temperature) for c, s in segments]
        column = torch.cat(own).detach().numpy()
        scored.append(sample.model_copy(update={"reference_logprobs": column}))
    found = []
    for size, each, samples in ((1, "", scored), (4, parallel, batch)):
        block = {"path": str(tmp_path), "sharded": size > 1}
        ranks = start("dense", size, each, sections={"loss": {"kl_weight": 1}, "reference": block})
        found.append(applied_gradient(ranks, ranks.step, samples))
    assert relative_error(found[1][0], found[0][0]) < TOLERANCE
    assert found[1][1]["reference_kl"] == pytest.approx(found[0][1]["reference_kl"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("moe", [(4, "t2 e2"), (4, "p2"), (2, ""), (4, "c2 e4")]),
        ("dense", [(4, "t2 p2"), (2, ""), (4, "t2")]),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_goes_from_layout_to_layout(start, case, name, layouts, tmp_path):
    batch = case(name)[2]
    alone = start(name, 1, "", ADAMW, zero_stage=0)
    after_steps(alone, batch)
    alone.save_checkpoint(tmp_path / "0")
    for number, (size, parallel) in enumerate(layouts):
        ranks = start(name, size, parallel, ADAMW)
        ranks.load_checkpoint(tmp_path / str(number))
        before, plain = weights_of(ranks), weights_of(alone)
        # The size of the step shows the moments, the step count and the clipping.
        moved = after_steps(ranks, batch[number % 3 :]) - before
        assert relative_error(moved, after_steps(alone, batch[number % 3 :]) - plain) < 1e-3
        ranks.save_checkpoint(tmp_path / str(number + 1))


@pytest.mark.parametrize(("parallel", "offload"), [("p2 e2", "none"), ("", "all")])
@pytest.mark.slow
def test_a_checkpoint_continues_exactly(start, case, parallel, offload, tmp_path):
    batch = case("moe")[2]
    after_steps(ranks := start("moe", 4, parallel, ADAMW, offload=offload), batch)
    ranks.save_checkpoint(tmp_path)
    expected = after_steps(ranks, batch[1:])
    start("moe", 4, parallel, ADAMW, offload=offload).load_checkpoint(tmp_path)
    assert torch.equal(after_steps(ranks, batch[1:]), expected)


@by_size(("dense", 4, "t2 p2"), ("dense", 2, ""), ("moe", 2, "t2 e2"), ("moe", 4, "p2 e2"))
def test_published_weights_load_in_plain_transformers(start, case, name, size, parallel, tmp_path):
    folder, _, batch = case(name)
    ranks = start(name, size, parallel, ADAMW)
    trained = after_steps(ranks, batch)
    checksum, *_ = ranks.publish_in_shards(version := tmp_path / "version", 100_000)
    assert checksum == content_checksum(version) == ranks.checksum()[0]
    files = list(version.glob("*.safetensors"))
    names = {name for file in files for name in load_file(file)}
    assert len(files) > 1
    assert names == set(load_file(folder / "model.safetensors"))
    shutil.copy(folder / "config.json", version)
    loaded = AutoModelForCausalLM.from_pretrained(version)
    assert torch.equal(flat(reference.weights(loaded)), trained)

    assert not torch.equal(after_steps(ranks, batch), trained)
    ranks.load_version(version, checksum)
    assert torch.equal(weights_of(ranks), trained)


def test_weights_that_are_not_finite_leave_no_files_and_no_rank_waiting(start, case, tmp_path):
    ranks, weights = start("dense", 2, "p2"), reference.weights(case("dense")[1])
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    ranks.load_weights(weights)
    first, second = ranks.attempt("publish_in_shards", tmp_path / "version", 100_000)
    assert isinstance(first, RunFailed)
    assert "up_proj.weight not finite" in str(first)
    assert (type(second), str(second)) == (RunFailed, str(first))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("parallel", ["", "t2 e2", "p2"])
@pytest.mark.slow
def test_no_rank_holds_the_whole_model(pool, case, parallel, tmp_path):
    ranks, (folder, model, _) = pool(4), case("deep")
    whole = sum(each.numel() for each in model.parameters())
    train = {"ranks": 4, "zero_stage": 3, "parallel": layout(parallel)}
    loading = ranks.most_bytes_of_whole_tensors("start", folder, **train)
    assert all(whole / 5 < held < 0.3 * whole for held in ranks.numbers_held())
    publishing = ranks.most_bytes_of_whole_tensors("publish_in_shards", tmp_path / "v", 1e9)
    saving = ranks.most_bytes_of_whole_tensors("save_checkpoint", tmp_path / "c")
    for peaks, bytes_each in ((loading, 4), (publishing, 4), (saving, 12)):
        assert 0 < max(peaks) < 0.35 * whole * bytes_each


@pytest.mark.parametrize(
    ("stage", "offload"),
    [*(pytest.param(n, "optimizer", marks=pytest.mark.slow) for n in (1, 2)), (3, "all")],
)
def test_an_offloaded_optimizer_goes_on_after_a_skipped_update(start, case, stage, offload):
    batch = case("dense")[2]
    masked = [each.model_copy(update={"keep": each.keep & False}) for each in batch]
    expected, found = (
        after_steps(start("dense", 2, "", ADAMW, zero_stage=stage, offload=offload), *batches)
        for batches in ([batch, batch], [batch, masked, batch])
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("stage", "parallel"), [(0, ""), (3, ""), (3, "e2"), (3, "p2")])
@pytest.mark.slow
def test_parameters_of_another_type_or_without_a_gradient(start, case, stage, parallel, tmp_path):
    ranks = start("ernie", 2, parallel, ADAMW, zero_stage=stage, dtype="bfloat16")
    trained = after_steps(ranks, case("ernie")[2])
    checksum, _ = ranks.publish_in_shards(version := tmp_path / "version", 1e9)
    assert checksum == content_checksum(version)
    ranks.save_checkpoint(tmp_path / "checkpoint")
    for method, *arguments in (
        ("load_version", version, checksum),
        ("load_checkpoint", tmp_path / "checkpoint"),
    ):
        assert not torch.equal(after_steps(ranks, case("ernie")[2]), trained)
        getattr(ranks, method)(*arguments)
        assert torch.equal(weights_of(ranks), trained)


def test_a_logged_steps_reference_takes_todays_layout(start, case):
    folder, _, batch = case("dense")
    logged = recipe(
        model={"path": str(folder), "dtype": "float32"},
        train={"ranks": 4, "parallel": layout("t2 p2")},
        loss={"kl_weight": 1},
        reference={"sharded": True},
        rejection_sampling=None,
    )
    (ranks := start("dense", 2, "")).configure(logged)
    assert ranks.step(batch)[0]["reference_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "size", "parallel", "cause"),
    [
        ("lone key", 2, "t2", "must divide the 4 attention heads and the 1 key-value heads"),
        ("head norms", 2, "t2", "a row for each head"),
        ("dense", 2, "e2", "it has no experts"),
        ("one layer", 2, "p2", "it has only 1 layers"),
        ("mistral", 2, "c2", "sliding window of 12"),
        ("qwen3_next", 2, "c2", "need a whole sequence"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(start, name, size, parallel, cause):
    with pytest.raises(InputError, match=cause):
        start(name, size, parallel)
