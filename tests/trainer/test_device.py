"""The trainer on a GPU or its stand-in: layouts, host syncs, and memory that really runs out."""

from functools import cache

import pytest

from rollstream.schemas.errors import RunFailed
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.gradients import ADAMW, PLAIN_DESCENT, TOLERANCES, after_steps, check, weights_of
from tests.support.rank_pool import SHARDED
from tests.support.reference_trainer import flat, make_batch, make_sample, relative_error
from tests.support.tiny import write_tiny_model
from tests.support.trainer_cases import CASES, MODELS, layout, off_policy, slow

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a model's folder, the model and a ragged batch."""

    @cache
    def case(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "wide":
            write_tiny_model(folder, **SHARDED)
        else:
            write_model(folder, MODELS[name][0], **MODELS[name][1])
        return folder, (model := reference.load(folder)), list(map(off_policy, make_batch(model)))

    return case


@pytest.fixture
def start(pool_on, case):
    def start(name, size, parallel="", optimizer=PLAIN_DESCENT, **train):
        ranks, train = pool_on(size, "gpu"), optimizer | {"micro_batch_tokens": 60} | train
        notices = ranks.start(case(name)[0], ranks=size, parallel=layout(parallel), **train)
        assert notices == [None] * size
        return ranks

    return start


@pytest.mark.parametrize(
    ("name", "size", "parallel", "stage", "dtype", "offload"),
    [
        slow("wide", 1, "", 1, "float16", "optimizer"),
        slow("wide", 1, "", 2, "bfloat16", "optimizer"),
        ("wide", 1, "", 3, "float16", "all"),
        ("moe", 1, "", 0, "float32", "none"),
        slow("wide", 2, "", 0, "float32", "none"),
        ("wide", 2, "", 1, "float16", "none"),
        slow("wide", 2, "", 1, "bfloat16", "none"),
        slow("wide", 2, "", 2, "float16", "optimizer"),
        ("wide", 2, "", 3, "bfloat16", "none"),
        ("dense", 2, "t2", 3, "float16", "none"),
        slow("dense", 2, "c2", 1, "float32", "none"),
        ("dense", 2, "p2", 0, "float32", "none"),
        slow("dense", 2, "p2", 3, "bfloat16", "all"),
        ("moe", 2, "e2", 2, "float32", "none"),
    ],
)
def test_the_gradient_in_each_layout(start, case, name, size, parallel, stage, dtype, offload):
    ranks = start(name, size, parallel, zero_stage=stage, dtype=dtype, offload=offload)
    check(ranks, *case(name)[1:], tolerance=TOLERANCES[dtype])


@pytest.mark.slow
def test_a_checkpoint_goes_from_layout_to_layout(start, case, tmp_path):
    batch = case("dense")[2][:1]
    ranks = start("dense", 2, "", ADAMW, zero_stage=3, dtype="float16")
    saved = after_steps(ranks, batch)
    for number, (size, parallel) in enumerate([(2, "t2"), (2, "p2"), (1, "")]):
        ranks.save_checkpoint(folder := tmp_path / str(number))
        expected = after_steps(ranks, batch) - saved
        ranks = start("dense", size, parallel, ADAMW, zero_stage=1, dtype="float16")
        ranks.load_checkpoint(folder)
        assert weights_of(ranks).equal(saved)
        moved = after_steps(ranks, batch) - saved
        assert relative_error(moved, expected) < 0.1
        saved = weights_of(ranks)


@pytest.mark.slow
def test_adapters_and_a_critic_learn_on_two_ranks_as_on_one(start, case):
    batch, moves = case("dense")[2][:1], []
    for size, stage in ((1, 0), (2, 3)):
        ranks = start("dense", size, "", ADAMW, zero_stage=stage, sections=CASES["lora_ppo"])
        before = flat(ranks.weights()[0])
        moves.append(after_steps(ranks, batch, batch) - before)
    assert relative_error(*moves) < 0.02


def test_a_cpu_tensor_in_a_devices_collective_fails_a_step(start, case):
    ranks = start("dense", 2)
    for error in ranks.attempt("step_reducing_on_the_cpu", case("dense")[2][:1]):
        assert "No backend type associated with device type cpu" in str(error)


@pytest.mark.parametrize(
    ("name", "size", "train", "most"),
    [
        ("dense", 1, {"sections": CASES["regularised"]}, 2),
        ("dense", 1, {"dtype": "bfloat16", "gradient_checkpointing": True}, 2),
        ("dense", 2, {"dtype": "float16", "zero_stage": 1}, 2),
        slow("dense", 2, {"zero_stage": 2}, 2),
        slow("dense", 2, {"zero_stage": 1, "parallel": "t2"}, 2),
        slow("dense", 2, {"zero_stage": 1, "parallel": "c2"}, 2),
        slow("moe", 1, {"dtype": "bfloat16", "sections": {"moe": {"aux_loss_weight": 0.1}}}, 5),
        slow("dense", 1, {"sections": CASES["lora_ppo"]}, 6),
        *(("dense", 1, {"sections": CASES[each]}, 2) for each in ("gspo", "sft", "dpo")),
    ],
    ids=str,
)
def test_more_passes_do_not_make_the_host_wait_more_often(start, case, name, size, train, most):
    model = case(name)[1]
    pairs = [off_policy(make_sample(model, seed, [3, 3], prompt=2)) for seed in range(3 * size)]
    ranks = start(name, size, lr=0, micro_batch_tokens=8, minibatches=1, **train)
    batches = pairs[:size], pairs
    after_steps(ranks, *batches)  # compiles, and finds a loss scale
    one, three = (ranks.host_syncs_in_a_step(batch)[0] for batch in batches)
    print(*three, sep="\n")
    assert sorted(three) == sorted(one)
    # Each trained model's metrics and norm, and each look ahead by a critic or for expert counts.
    assert 0 < len([place for place in three if "/deepspeed/" not in place]) <= most


@pytest.mark.parametrize(("size", "stage"), [(1, 0), slow(1, 2), slow(1, 3), slow(2, 1)])
def test_a_pass_that_does_not_fit_is_cut_until_it_does(start, case, size, stage):
    model = case("wide")[1]
    batch = [make_sample(model, seed, [64] * 8) for seed in range(2 * size)]
    ranks = start("wide", size, zero_stage=stage, micro_batch_tokens=2048)
    short = [make_sample(model, seed, [64] * 2) for seed in range(size)]
    # What a step has reserved is surely enough for it, and what it has allocated is the least.
    (_, small), (large, _) = (ranks.peak_memory_of_a_step(each)[-1] for each in (short, batch))
    assert small < large
    ranks.load_weights(reference.weights(model))

    def step(samples):
        return ranks.step_within((small + large) / 2, samples)

    assert check(ranks, model, batch, step=step)["pass_limit"] < 600


def test_a_model_that_does_not_fit_is_named(pool_on, case):
    with pytest.raises(RunFailed, match="no memory is left for the policy model"):
        pool_on(1, "gpu").start_within(1000, case("wide")[0])
