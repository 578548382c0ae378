import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np
import torch

from rollstream.engines.interface import Sampling
from rollstream.model.loading import named_weights
from rollstream.schemas.records import TrainerState, Weights
from rollstream.store.tensors import write_tensors
from tests.support.models import given, ids, plain_logprobs, trajectory

PROMPT = list(range(5, 17))


def ask(engine, prompt=PROMPT, length=6, **sampling):
    return asyncio.create_task(engine.generate(ids(prompt), Sampling(length, **sampling)))


def reply(generation):
    return [token for segment in generation.segments for token in segment.tokens.tolist()]


def assert_sampled_by(model, prompt, segment, tolerance=1e-4):
    with torch.no_grad():
        plain = plain_logprobs(model, [trajectory(given(prompt), segment)])
    np.testing.assert_allclose(segment.logprobs, plain.cpu(), atol=tolerance)


async def converse(engine, seed):
    """Turns of uneven length over a small alphabet, so that prefixes collide in every way."""
    random = np.random.default_rng(seed)
    history, turns = [], []
    for _ in range(3):
        prompt = history + random.integers(5, 7, random.integers(1, 6)).tolist()
        length = int(random.integers(1, 9))
        generation = await ask(engine, prompt, length, seed=seed, temperature=0.7, top_k=2)
        turns.append((prompt, *generation.segments))
        history = prompt + reply(generation)
    return turns


async def assert_conversations_are_right(engine, model, count, tolerance=1e-4):
    for turns in await asyncio.gather(*(converse(engine, seed) for seed in range(count))):
        for prompt, segment in turns:
            assert_sampled_by(model, prompt, segment, tolerance)


def record_on_a_cpu(recorded):
    """Like a CUDA graph, its result takes no arguments and writes to one tensor."""

    def record(step):
        recorded.append(output := step())
        return lambda: output.copy_(step())

    return record


@asynccontextmanager
async def held_in_pass(model, number):
    """Enters once the model's thread is inside its n-th pass from now, and holds it there."""
    reached, released = threading.Event(), threading.Event()
    passes = 0

    def hold(*_):
        nonlocal passes
        passes += 1
        if passes == number:
            reached.set()
            released.wait()

    hook = model.get_input_embeddings().register_forward_pre_hook(hold)
    try:
        assert await asyncio.to_thread(reached.wait, 60)
        yield
    finally:
        released.set()
        hook.remove()


def publish(folder, tensors, version=1):
    return Weights(
        version=version,
        uri=str(folder),
        checksum=write_tensors(folder, tensors),
        groups=[],
        spans=[],
        checkpoint=None,
        trainer=TrainerState(offsets=[], read_to=[], floor=0, trained=[]),
        metrics={},
        recipe_offset=0,
        rollbacks=0,
        lr_share=1.0,
    )


def trained(model):
    for weight in named_weights(model).values():
        weight += 0.1 * torch.randn_like(weight)
    return model
