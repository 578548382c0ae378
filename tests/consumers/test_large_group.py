"""Kafka's limit of 1 MB is no limit on a group."""

import json
import shutil

import numpy as np

from rollstream.consumers.grouper.grouper import run_grouper
from rollstream.consumers.masker.masker import run_masker
from rollstream.log.topic_settings import read_settings
from rollstream.log.topics import FLOW, Topic
from rollstream.schemas.rollouts import Segment
from tests.support.kafka import running, wait_for_records
from tests.support.records import trajectory

ROLLOUTS, TOKENS, VOCABULARY = 16, 32_000, 150_000


async def test_16_rollouts_of_32000_tokens_reach_samples(log, make_recipe, tiny_model, tmp_path):
    async with log.cluster.admin() as admin:
        found = await read_settings(admin, [log.full_name(topic) for topic in FLOW])
    assert {each.values["max.message.bytes"] for each in found.values()} == {"1048588"}

    # A masker that does not score reads only the model's config.
    config = shutil.copytree(tiny_model, tmp_path / "long") / "config.json"
    larger = {"vocab_size": VOCABULARY, "max_position_embeddings": 32_768}
    config.write_text(json.dumps(json.loads(config.read_text()) | larger))
    recipe = make_recipe(model={"path": str(config.parent)}, masker={"score": False})

    random = np.random.default_rng(0)
    tokens = random.integers(VOCABULARY, size=(ROLLOUTS, TOKENS))
    logprobs = -random.exponential(size=(ROLLOUTS, TOKENS)).astype(np.float32)
    async with running(run_grouper(recipe, log)), running(run_masker(recipe, log)):
        for n in range(ROLLOUTS):
            reply = Segment(tokens=tokens[n], logprobs=logprobs[n], version=0)
            segments = [Segment(tokens=[2, 3]), reply]
            await log.write(Topic.TRAJECTORIES, trajectory("g", n, n, ROLLOUTS, segments=segments))
        await wait_for_records(log, Topic.SAMPLES, 1)

    (entry,) = [entry async for entry in log.scan(Topic.SAMPLES)]
    assert entry.span.last - entry.span.first >= 3, "over 2.7 MB"
    replies = [t.segments[1] for t in sorted(entry.record.trajectories, key=lambda t: t.reward)]
    assert np.array_equal([reply.tokens for reply in replies], tokens)
    assert np.array_equal([reply.logprobs for reply in replies], logprobs)
    assert entry.record.keep.sum() == ROLLOUTS * TOKENS
