"""Models that cannot use pages, in rows of their own cache, against their own forward pass."""

import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.interface import Sampling
from rollstream.engines.local import padded_batch, row_cache
from rollstream.engines.local.memory import Footprint
from rollstream.engines.local.request import Request
from rollstream.model.loading import load_model, named_weights
from rollstream.planning.memory.sizes import Sizes
from tests.support import vision
from tests.support.architectures import OWN_SETTINGS, write_model
from tests.support.engines import (
    PROMPT,
    ask,
    assert_conversations_are_right,
    assert_sampled_by,
    reply,
    trained,
)
from tests.support.models import CPU, build, count_tokens_fed, ids
from tests.support.tensor_bytes import TensorBytes

pytestmark = pytest.mark.integration

PADDED = "in padded rows"
PAGED = ("gemma3_text", "gemma3n_text")
OTHERS = ("qwen3_5_moe_text", "qwen3_next", "gemma2", "falcon_h1", *PAGED)
MOE_SIZES = {"num_experts": 4, "moe_intermediate_size": 8}


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def load(architecture, folder, device=CPU, dtype=torch.float32, **changes):
    return load_model(write_model(folder, architecture, **changes), device, dtype)


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture
def hybrid(hybrid_folder):
    return load_model(hybrid_folder, CPU, torch.float32)


def run(scheduler, requests):
    ended = scheduler.step(requests)
    while scheduler.is_running or scheduler._waiting:
        ended |= scheduler.step([])
    return ended


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "gpt_oss", "gemma4_text", *slow(*OTHERS)])
async def test_replies_of_all_lengths_join_and_leave(architecture, start, tmp_path):
    model = load(architecture, tmp_path)
    engine = start(model, max_batch=4)
    assert engine.notice is None if architecture in PAGED else PADDED in engine.notice
    await assert_conversations_are_right(engine, model, 6)


@pytest.mark.parametrize("architecture", slow("lfm2", "bloom", "deepseek_v3"))
async def test_other_kinds_of_layers_are_padded_too(architecture, start, tmp_path):
    model = build(architecture, tmp_path)
    engine = start(model)
    assert PADDED in engine.notice
    await assert_conversations_are_right(engine, model, 6)


_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes", "path"),
    [
        ("mamba", {}, "each reply apart"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}, PADDED),
        ("bamba", _MAMBA | {"attn_layer_indices": [1]}, PADDED),
        ("granitemoehybrid", _MAMBA | {"layer_types": ["mamba", "attention"]}, PADDED),
        ("olmo_hybrid", {}, PADDED),
        ("gptj", {"rotary_dim": 8}, PADDED),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 32}, "cannot pad"),
        ("qwen4_exp_text", OWN_SETTINGS["qwen3_next"] | _INDEXER, "cannot pad"),
    ],
)
async def test_other_families_take_the_path_that_is_right(
    architecture, changes, path, start, tmp_path
):
    model = load(architecture, tmp_path, **changes)
    engine = start(model)
    assert path in engine.notice
    await assert_conversations_are_right(engine, model, 3)


async def test_replies_that_outgrow_the_budget_wait_and_go_on(start, tmp_path):
    model = load("gemma2", tmp_path, layer_types=["full_attention"] * 2)
    engine, fed = start(model, budget=100), count_tokens_fed(model)
    prompts = [[20 + n] * (2 + n) for n in range(4)]
    replies = await asyncio.gather(*(ask(engine, each, 30) for each in prompts))
    assert max(fed) > 15  # a reply was computed again
    for prompt, generation in zip(prompts, replies, strict=True):
        assert_sampled_by(model, prompt, *generation.segments)


async def assert_images_are_seen(engine, model, tolerance=1e-4):
    """Red and blue have the same tokens, and each shape moves Qwen's positions in its own way."""
    red, blue, tall = vision.png("red"), vision.png("blue"), vision.png("green", (8, 32))
    questions = [(red,), (blue,), (tall, red), ()]
    inputs = [vision.processed(model, "what", images) for images in questions]
    tower = next(each for name, each in model.model.named_children() if name.startswith("vis"))
    seen, fed = [], count_tokens_fed(model)
    tower.register_forward_hook(lambda *_: seen.append(1))
    cases = [(n, 2 + (n + seed) % 4, seed) for n in range(4) for seed in range(3)]
    calls = [
        ask(engine, inputs[n]["input_ids"][0].tolist(), length, seed=seed, images=questions[n])
        for n, length, seed in cases
    ]
    generations = await asyncio.gather(*calls)
    assert len(seen) == 3 and fed[4] == len(cases) and len(fed) == 4 + 4
    for (n, *_), generation in zip(cases, generations, strict=True):
        own = vision.own_logprobs(model, inputs[n], reply(generation))
        np.testing.assert_allclose(generation.segments[0].logprobs, own, atol=tolerance)
        assert not {*reply(generation)} & {*model.image_reader.reserved}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", *slow("qwen2_vl", "smolvlm")])
async def test_a_groups_images_are_computed_once_and_as_the_processor_says(family, start, tmp_path):
    model = vision.load_vision_model(vision.WRITERS[family](tmp_path))
    engine = start(model)
    assert PADDED in engine.notice
    await assert_images_are_seen(engine, model)


async def test_a_prompt_is_computed_once_for_late_replies_and_later_turns(start, hybrid):
    engine, fed = start(hybrid, max_batch=2), count_tokens_fed(hybrid)
    group = await asyncio.gather(*(ask(engine, length=n, seed=n) for n in (2, 4, 2)))
    assert fed == [len(PROMPT), 2, 1, 2]
    later = await ask(engine, turn := [*PROMPT, *reply(group[0]), 20], 1)
    assert fed[4:] == [3]
    assert_sampled_by(hybrid, turn, *later.segments)
    for generation in group:
        assert_sampled_by(hybrid, PROMPT, *generation.segments)


async def test_a_swap_computes_the_prompt_once_and_each_reply_anew(start, hybrid, hybrid_folder):
    old, new = (load_model(hybrid_folder, CPU, torch.float32) for _ in range(2))
    scheduler = start(hybrid)._scheduler
    requests = [Request(ids(PROMPT), Sampling(5, seed=seed)) for seed in range(3)]
    scheduler.step(requests)
    scheduler.step([])
    scheduler.swap(named_weights(trained(new)), 1)
    fed = count_tokens_fed(hybrid)
    for generation in run(scheduler, []).values():
        before, after = generation.segments
        assert_sampled_by(old, PROMPT, before)
        assert_sampled_by(new, PROMPT + before.tokens.tolist(), after)
    assert fed == [len(PROMPT), 2, 2, 2, 3, 3]


async def test_short_replies_are_not_padded_to_a_long_one(start, hybrid, monkeypatch):
    monkeypatch.setattr(padded_batch, "CHEAP_PADDING", 50)
    engine, fed = start(hybrid), count_tokens_fed(hybrid)
    await asyncio.gather(*(ask(engine, [20] * n + [n % 9], 2) for n in (100, 3, 4, 5, 6, 7)))
    assert fed[6:] == [2, 4]


async def test_memory_stays_within_the_budget(start, tmp_path):
    """The states are most of it, which a count of tokens would miss."""
    model = load("qwen3_5_text", tmp_path, linear_key_head_dim=64, linear_value_head_dim=64)
    footprint, budget = Footprint.of(model, 4, 16, on_cpu=True), 1000
    scheduler = start(model, budget=budget)._scheduler
    requests = [Request(ids([20 + n] * 3), Sampling(3 + n % 4, seed=n)) for n in range(16)]
    with TensorBytes() as alone:
        run(scheduler, [Request(ids([5] * 3), Sampling(1))])
    with TensorBytes() as count:
        ended = run(scheduler, requests)
    assert 16 * footprint.state > budget * footprint.token
    assert count.peak - alone.peak <= budget * footprint.token
    for request in requests:
        assert_sampled_by(model, request.prompt.tolist(), *ended[request].segments)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", *slow("falcon_h1")])
def test_the_plan_knows_the_size_of_the_states(architecture, tmp_path):
    model = load(architecture, tmp_path)
    layer = model(torch.tensor([PROMPT]), use_cache=True).past_key_values.layers[0]
    real = layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes
    real *= 2 if architecture == "falcon_h1" else 1
    assert real <= Footprint.of(model, 4, 1, on_cpu=True).state <= 1.5 * real


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gemma3n_text", {}),
        ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 2} | MOE_SIZES),
    ],
)
def test_the_plan_measures_layers_that_differ(architecture, changes, tmp_path):
    sizes = Sizes.of(load(architecture, tmp_path, **changes))
    expected = (32, 128, 2) if changes else (16, 128, 0)
    assert (sizes.head_width, sizes.inner, sizes.experts_per_token) == expected


async def test_the_self_check_notices_a_model_that_sees_its_padding(start, hybrid):
    hybrid.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    engine, fed = start(hybrid), count_tokens_fed(hybrid)
    assert "cannot pad" in engine.notice and "from the plain model" in engine.notice
    await asyncio.gather(ask(engine, length=2), ask(engine, length=2), ask(engine, [20], 2))
    assert fed == [len(PROMPT), 1, 2, 1]
    await assert_conversations_are_right(engine, hybrid, 2)


async def test_the_self_check_notices_rows_that_mix(start, hybrid):
    hybrid.base_model.norm.register_forward_hook(lambda _, inputs, output: output.flip(0))
    engine = start(hybrid)
    assert "each reply apart" in engine.notice
    await assert_conversations_are_right(engine, hybrid, 2)


@pytest.mark.slow
async def test_a_cache_of_a_models_own_is_never_joined(start, tmp_path):
    model = load("minimax", tmp_path)
    engine = start(model)
    assert PADDED not in engine.notice
    await assert_conversations_are_right(engine, model, 3)
    with pytest.raises(NotImplementedError):
        row_cache.joined([model(torch.tensor([PROMPT]), use_cache=True).past_key_values] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [("qwen3_5_text", torch.float32, 1e-3), ("gpt_oss", torch.bfloat16, 0.3)],
)
async def test_replies_are_right_on_a_gpu(architecture, dtype, tolerance, start, tmp_path, gpu):
    model = load(architecture, tmp_path, gpu, dtype)
    engine = start(model)
    assert PADDED in engine.notice
    await assert_conversations_are_right(engine, model, 3, tolerance)


@pytest.mark.gpu
async def test_images_are_seen_on_a_gpu(start, tmp_path, gpu):
    model = vision.load_vision_model(vision.write_vision_model(tmp_path), gpu)
    engine = start(model)
    assert PADDED in engine.notice
    await assert_images_are_seen(engine, model, 1e-3)
