"""The engine takes memory in proportion to a conversation's length."""

import numpy as np
import pytest

from rollstream.engines.interface import Sampling
from rollstream.engines.local import paged_batch, self_check
from rollstream.engines.local.request import Request
from rollstream.model import recomputed_attention
from rollstream.model.loading import named_weights
from tests.support.engines import ask, assert_sampled_by
from tests.support.models import build, count_tokens_fed
from tests.support.tensor_bytes import growth
from tests.support.tiny import VOCAB_SIZE

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("architecture", "chunk"),
    [("llama", 10**6), ("mistral", 10**6), ("gemma2", 10**6), ("lfm2", 64), ("bloom", 64)],
)
async def test_memory_is_linear_after_a_cached_prefix_and_after_a_swap(
    architecture, chunk, start, tmp_path, monkeypatch
):
    """Where a chunk holds the whole prompt, attention alone must see to that."""
    monkeypatch.setattr(paged_batch, "LEAST_GROWTH", 1)
    monkeypatch.setattr(paged_batch, "PREFILL_TOKENS", chunk)
    monkeypatch.setattr(self_check, "CHUNK_TOKENS", chunk)
    monkeypatch.setattr(recomputed_attention, "MOST_QUERIES", 64)
    model = build(architecture, tmp_path)
    scheduler = start(model, context_length=2000)._scheduler

    def work(length):
        prompt = np.random.default_rng(length).integers(VOCAB_SIZE, size=length)
        assert scheduler.step([Request(prompt[:10], Sampling(1))])
        assert not scheduler.step([request := Request(prompt, Sampling(3))])
        scheduler.swap(named_weights(model), 1)
        while not scheduler.step([]):
            pass
        assert request.reply_length == 3

    assert growth(work, 128) < 1.1


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3", "qwen3_next", "bloom"])
async def test_a_plain_prompt_in_chunks_gives_the_models_own_logprobs(
    architecture, start, tmp_path, monkeypatch
):
    monkeypatch.setattr(self_check, "CHUNK_TOKENS", 11)
    model, prompt = build(architecture, tmp_path), list(range(10, 40))
    engine, fed = start(model), count_tokens_fed(model)
    generation = await ask(engine, prompt, 2)
    assert fed == [11, 11, 8, 1]
    assert_sampled_by(model, prompt, *generation.segments)


async def test_a_model_that_cannot_go_on_from_its_cache_takes_its_prompt_whole(
    start, tmp_path, monkeypatch
):
    def forget(_, args, kwargs):
        several = "input_ids" in kwargs and kwargs["input_ids"].shape[1] > 1
        return args, kwargs | ({"past_key_values": None} if several else {})

    monkeypatch.setattr(self_check, "CHUNK_TOKENS", 11)
    model, prompt = build("lfm2", tmp_path), list(range(10, 40))
    model.register_forward_pre_hook(forget, with_kwargs=True)
    assert_sampled_by(model, prompt, *(await ask(start(model), prompt, 2)).segments)
