"""Batches of trajectories, and comparing a scorer with the plain computation."""

import torch
from hypothesis import strategies as st

from tests.support.models import (
    given,
    plain_logprobs,
    sampled,
    trajectory,
)

PROMPT = [5, 6, 7, 8]
BATCH = [
    trajectory(given(PROMPT), sampled([9, 10, 11])),
    trajectory(given(PROMPT), sampled([9, 10, 11])),
    trajectory(given(PROMPT), sampled([9, 12, 13, 14], temperature=0.7)),
    trajectory(
        given([5, 6, 20]),
        sampled([21, 22]),
        given(range(23, 33)),
        sampled([33, 34, 35], temperature=1.3),
        sampled([36, 37], parent=0),
        given([38, 39], parent=-1),
        sampled([40]),
        given([41]),
    ),
    trajectory(given(PROMPT), sampled([9, 10, 11], allowed=[[3, 9], range(5, 30), range(5, 30)])),
    trajectory(given(PROMPT), sampled([9, 12], temperature=0.7, allowed=[[9, 12, 40]] * 2)),
]


def gradient(model, values):
    weights = torch.linspace(-1, 2, len(values), device=values.device)
    parts = torch.autograd.grad(values @ weights, list(model.parameters()))
    return torch.cat([part.flatten().float() for part in parts])


def assert_matches_plain(scorer, batch, tolerance=1e-4):
    ours, plain = scorer(batch), plain_logprobs(scorer.model, batch)
    torch.testing.assert_close(ours, plain, atol=tolerance, rtol=0)
    ours, plain = gradient(scorer.model, ours), gradient(scorer.model, plain)
    assert (ours - plain).norm() < tolerance * plain.norm()


@st.composite
def trajectories(draw):
    """Segment trees over two tokens, so that prefixes collide all the time."""
    segments = []
    for index in range(draw(st.integers(1, 6))):
        tokens = draw(st.lists(st.integers(0, 1), min_size=1, max_size=5))
        parent = draw(st.integers(-1, index - 1) | st.just(index - 1))
        temperature = draw(st.sampled_from([1.0, 0.5, 0.0, None])) if parent >= 0 else None
        segments.append(
            given(tokens, parent) if temperature is None else sampled(tokens, parent, temperature)
        )
    return trajectory(*segments)


batches = st.lists(trajectories(), max_size=8)
