"""Samples, and their gradient computed the plainest way. Shares no logic with the trainer."""

import math

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from tests.support.tiny import VOCAB_SIZE


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logprobs(model, context, reply, temperature):
    logits = model(torch.tensor([[*context, *reply]])).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def sampled_segments(trajectory):
    """Yields each sampled segment with the tokens before it."""
    paths = {-1: []}
    for index, segment in enumerate(trajectory.segments):
        context = paths[index - 1 if segment.parent is None else segment.parent]
        paths[index] = context + segment.tokens.tolist()
        if segment.logprobs is not None:
            yield context, segment


def make_sample(model, seed, replies, *, prompt=6, advantages=None, turns=False):
    """A group with replies of these lengths, whose recorded log-probs are `model`'s."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(2, VOCAB_SIZE, count).tolist()

    def reply(context, length, temperature, parent=None):
        ids = tokens(length)
        recorded = logprobs(model, context, ids, temperature).tolist()
        return Segment(
            tokens=ids, logprobs=recorded, version=0, temperature=temperature, parent=parent
        )

    question = tokens(prompt)
    trajectories = []
    for index, length in enumerate(replies):
        segments = [Segment(tokens=question), reply(question, length, 0.7)]
        if turns:  # a tool's answer, a second turn, and a branch that starts over
            tool = tokens(3)
            history = [*question, *segments[1].tokens.tolist(), *tool]
            segments += [Segment(tokens=tool), reply(history, 4, 1.0), reply(question, 2, 1.3, 0)]
        trajectories.append(
            Trajectory(
                group=f"g{seed}",
                group_size=len(replies),
                rollout=str(index),
                reward=float(index),
                segments=segments,
            )
        )
    return Sample(
        group=f"g{seed}",
        trajectories=trajectories,
        advantages=advantages or random.normal(size=len(replies)).tolist(),
        keep=[True] * sum(t.sampled_count for t in trajectories),
    )


def make_batch(model):
    return [
        make_sample(model, 1, [5, 1, 9, 3]),
        make_sample(model, 2, [2, 7], prompt=11, turns=True),
        make_sample(model, 3, [4, 4, 12], prompt=2),
    ]


def weigh_all(prox, behaviour):
    return math.exp(prox - behaviour)


def icepop(prox, behaviour):
    ratio = math.exp(min(prox - behaviour, 100))
    return ratio if 0.5 <= ratio <= 5 else None


def kpop(prox, behaviour):
    p, q = (min(max(math.exp(logprob), 1e-8), 1 - 1e-8) for logprob in (prox, behaviour))
    forward = p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))
    backward = q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p))
    return min(math.exp(min(prox - behaviour, 100)), 5) if max(forward, backward) <= 2 else None


def backward(model, samples, weigh=weigh_all):
    """Leaves the gradient in the model, and returns the metrics that a step should report."""
    model.zero_grad()
    terms, gaps, total = [], [], 0
    for sample in samples:
        keep = iter(sample.keep)
        for trajectory, advantage in zip(sample.trajectories, sample.advantages, strict=True):
            for context, segment in sampled_segments(trajectory):
                current = logprobs(model, context, segment.tokens.tolist(), segment.temperature)
                for theta, behaviour in zip(current, segment.logprobs.tolist(), strict=True):
                    total += 1
                    prox, kept = theta.item(), next(keep)
                    if not math.isfinite(behaviour):
                        continue
                    gaps.append(abs(prox - behaviour))
                    if kept and (weight := weigh(prox, behaviour)) is not None:
                        terms.append(-weight * advantage * torch.exp(theta - prox))
    loss = sum(terms) / total
    loss.backward()
    return {
        "loss": loss.item(),
        "grad_norm": flat(gradients(model)).norm().item(),
        "sampled_tokens": total,
        "kept_tokens": len(terms),
        "masked_share": 1 - len(terms) / total,
        "non_finite_tokens": total - len(gaps),
        "logprob_gap_mean": sum(gaps) / len(gaps),
        "logprob_gap_max": max(gaps),
    }


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def flat(tensors):
    return torch.cat([tensors[name].double().flatten() for name in sorted(tensors)])


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()
