"""The experts that the local engine records, as the scorer replays them."""

import asyncio

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollstream.engines.interface import Sampling
from rollstream.model import marks
from rollstream.model.adapters import write_version
from rollstream.model.architecture import ROUTED_TYPES, routers_in
from rollstream.model.loading import load_model, named_weights
from rollstream.model.scorer import Scorer
from rollstream.model.tree import packed_size
from rollstream.producers.recorder.prompts import Prompt
from rollstream.producers.recorder.turn_tree import stitch
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas import wire
from rollstream.schemas.records import Promotion
from rollstream.schemas.rollouts import sampled_logprobs
from tests.support.architectures import write_model
from tests.support.engines import PROMPT, ask, held_in_pass
from tests.support.models import CPU, ids, plain_logprobs, trajectory

pytestmark = pytest.mark.integration


async def converse(engine, seed):
    """Two turns, the second from the cache, recorded and sent as the gateway would."""
    tokens, turns = ids(PROMPT), []
    for _ in range(2):
        reply = await engine.generate(tokens, Sampling(4, seed=seed, routes=True))
        sampled = Prompt("", tokens).routed(reply.prompt_experts), reply.segments
        names = {"conversation": "c", "id": str(len(turns)), "reply": {}, "finish": "stop"}
        turns.append(record_turn([], [], sampled, turns, **names))
        tokens = np.append(turns[-1].tokens(), ids([7, 8]))
    return wire.decode(wire.encode(trajectory(*stitch(dict.fromkeys(turns)))))


@pytest.mark.parametrize("architecture", ROUTED_TYPES)
async def test_replay_undoes_a_router_that_chooses_differently(architecture, start, tmp_path):
    folder = write_model(tmp_path, architecture)
    sampler, learner = (load_model(folder, CPU, torch.float32) for _ in range(2))

    def least_likely(router, inputs, output):
        probabilities = output[0].softmax(-1)
        scores, chosen = probabilities.topk(2, largest=False)
        shares = getattr(router, "norm_topk_prob", True)
        return output[0], scores / scores.sum(-1, keepdim=True) if shares else scores, chosen

    for router in routers_in(sampler).values():
        router.register_forward_hook(least_likely)
    engine = start(sampler, routes=True)
    assert (engine.notice is not None) == (architecture == "qwen3_next")
    batch = await asyncio.gather(*(converse(engine, seed) for seed in range(3)))
    scorer = Scorer(learner)
    scorer.self_check()
    assert abs(scorer.score(batch, 64) - sampled_logprobs(batch)).max() > 0.01
    scorer.replay_routes(True)
    for budget in (1, 1000):
        np.testing.assert_allclose(scorer.score(batch, budget), sampled_logprobs(batch), atol=1e-4)
    assert packed_size(batch) <= sum(each.token_count for each in batch) - 2 * len(PROMPT)


async def test_a_reply_across_a_weight_swap_has_each_versions_routes(start, tmp_path):
    folder = write_model(tmp_path / "model", "qwen3_moe")
    old, new, live = (load_model(folder, CPU, torch.float32) for _ in range(3))
    for weight in named_weights(new).values():
        weight.copy_(weight.flip(0))
    uri = tmp_path / "version"
    checksum = write_version(new, uri)
    own, base = (load_file(each / "model.safetensors").keys() for each in (uri, folder))
    assert own == base
    version = Promotion(version=1, uri=str(uri), checksum=checksum)
    engine = start(live, routes=True)
    async with asyncio.TaskGroup() as tasks:
        reply = ask(engine, length=60, routes=True)
        async with held_in_pass(live, 3):
            tasks.create_task(engine.load(version))
            await asyncio.sleep(0.2)
    reply = await reply
    assert [segment.version for segment in reply.segments] == [0, 1]
    context = PROMPT
    for model, segment in zip((old, new), reply.segments, strict=True):
        tokens = torch.tensor([context + segment.tokens.tolist()])
        logits = torch.stack(model(tokens, output_router_logits=True).router_logits, 1)
        chosen = logits[len(context) - 1 : -1].topk(2).indices.sort().values
        assert segment.experts.tolist() == chosen.flatten().tolist()
        context = tokens[0].tolist()
    assert len(reply.prompt_experts) == len(PROMPT) * 2 * 2


@pytest.mark.parametrize("experts", [[0, 0, 3, 3], [1, 99, -1, 2], [1, 2]], ids=str)
def test_routes_that_the_model_cannot_take_are_left_to_its_router(experts, tmp_path):
    scorer = Scorer(load_model(write_model(tmp_path, "qwen3_moe"), CPU, torch.float32))
    scorer.replay_routes(True)
    reply = {"tokens": [9], "logprobs": [0.0], "version": 0, "experts": experts}
    batch = [trajectory({"tokens": [5, 6]}, reply)]
    torch.testing.assert_close(scorer(batch), plain_logprobs(scorer.model, batch))


def test_a_trajectorys_marks_are_worked_out_once_and_go_with_it():
    before = len(marks._known)
    rollout = trajectory({"tokens": [5, 6], "experts": [0, 1, 2, 3]})
    assert marks.marks_of(rollout) is marks.marks_of(rollout)
    assert len(marks._known) == before + 1
    del rollout
    assert len(marks._known) <= before
