"""The auxiliary loss, the load metrics and routing replay, against plain single-process passes."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from rollstream.schemas.errors import InputError
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.gradients import PLAIN_DESCENT, TOLERANCE, applied_gradient
from tests.support.reference_trainer import flat, make_batch, make_sample, relative_error
from tests.support.trainer_cases import layout

EXPERTS, CHOSEN, LAYERS = 8, 2, 2
layouts = pytest.mark.parametrize(
    ("size", "parallel", "budget"),
    [
        (1, "", 2048),
        (1, "", 1),
        *(pytest.param(2, each, 30, marks=pytest.mark.slow) for each in ("", "t2 e2", "c2", "p2")),
    ],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


@pytest.fixture
def start(pool, folder, size, parallel, budget):
    def start(**moe):
        train = {"ranks": size, "parallel": layout(parallel), "micro_batch_tokens": budget}
        # Layers that run again must neither count twice nor take another pass's routes.
        train |= PLAIN_DESCENT | {"gradient_checkpointing": size > 1, "zero_stage": 3 * (size > 1)}
        pool(size).start(folder, sections={"moe": moe}, **train)
        return pool(size)

    return start


def router_logits(model, samples):
    """For each layer, at the positions that predict a sampled token."""
    found = []
    for trajectory in (each for sample in samples for each in sample.trajectories):
        for context, segment in reference.sampled_segments(trajectory):
            tokens = torch.tensor([[*context, *segment.tokens.tolist()]])
            output = model.model(tokens, output_router_logits=True)
            found.append(torch.stack(output.router_logits)[:, len(context) - 1 : -1])
    return torch.cat(found, 1)


@layouts
def test_the_auxiliary_loss_is_transformers_own_however_the_batch_is_cut(start, model):
    batch = make_batch(model)
    reference.backward(model, batch)
    without = flat(reference.gradients(model))
    logits = router_logits(model, batch)
    aux = sum(load_balancing_loss_func((each,), EXPERTS, CHOSEN) for each in logits) / LAYERS
    (3 * aux).backward()
    expected = flat(reference.gradients(model))
    assert relative_error(without, expected) > 0.1

    ranks = start(aux_loss_weight=3)
    gradient, metrics = applied_gradient(ranks, ranks.step, batch)
    assert relative_error(gradient, expected) < TOLERANCE
    counts = np.array([each.topk(CHOSEN).indices.flatten().bincount(None, 8) for each in logits])
    assert metrics["aux_loss"] == pytest.approx(aux.item(), rel=1e-4)
    assert metrics["expert_load_max"] == pytest.approx(counts.max() / counts.mean())
    assert metrics["idle_expert_share"] == (counts == 0).mean()


@contextmanager
def forced(model, routes):
    def force(layer):
        def hook(router, inputs, output):
            chosen = torch.tensor(routes[:, layer])
            return output[0], output[0].gather(1, chosen).softmax(-1), chosen

        return model.model.layers[layer].mlp.gate.register_forward_hook(hook)

    with ExitStack() as hooks:
        for layer in range(LAYERS):
            hooks.enter_context(force(layer))
        yield


@layouts
def test_the_trainer_uses_the_recorded_experts(start, model):
    """The first two rollouts took the same routes through their prompt, and the third others."""
    sample, random = make_sample(model, 5, [4, 7, 3]), np.random.default_rng(0)
    routes = random.random((3, 13, LAYERS, EXPERTS)).argsort()[..., :CHOSEN]
    routes[1, :6] = routes[0, :6]
    model.zero_grad()
    recorded = []
    for trajectory, own, advantage in zip(
        sample.trajectories, routes, sample.advantages, strict=True
    ):
        prompt, reply = trajectory.segments
        with forced(model, own[: trajectory.token_count]):
            logprobs = reference.logprobs(model, prompt.tokens, reply.tokens.tolist(), 0.7)
        (-advantage * logprobs.sum() / len(sample.keep)).backward()
        rows = np.insert(own[: trajectory.token_count - 1], 0, -1, axis=0).astype(np.int16)
        segments = [
            prompt.model_copy(update={"experts": rows[:6].ravel()}),
            reply.model_copy(
                update={"experts": rows[6:].ravel(), "logprobs": logprobs.detach().numpy()}
            ),
        ]
        recorded.append(trajectory.model_copy(update={"segments": segments}))
    samples = [sample.model_copy(update={"trajectories": recorded})]

    ranks = start(routing_replay=True)
    gradient, metrics = applied_gradient(ranks, ranks.step, samples)
    assert relative_error(gradient, flat(reference.gradients(model))) < TOLERANCE
    assert metrics["logprob_gap_max"] < 1e-4
    assert metrics["replayed_share"] == pytest.approx(1)
    assert metrics["rerouted_share"] > 0.8
    assert start().step(samples)[0]["logprob_gap_max"] > 0.01


def test_a_dense_model_has_no_routes_to_replay(pool, tiny_model):
    with pytest.raises(InputError, match=r"moe\.routing_replay needs a mixture of experts"):
        pool(1).start(tiny_model, sections={"moe": {"routing_replay": True}})
