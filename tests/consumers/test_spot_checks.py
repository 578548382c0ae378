"""Which groups the masker scores, and how far their log-probs may be from their records."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollstream.consumers.closed import ClosedGroups
from rollstream.consumers.masker.local_policy import _rounding
from rollstream.consumers.masker.masker import Masker
from rollstream.consumers.masker.spot_checks import SpotChecks, rounding_bound
from rollstream.schemas.base import ticket_group
from rollstream.schemas.rollouts import sampled_logprobs
from tests.support.records import FACTS, entry, group, recipe


@pytest.mark.parametrize(
    ("dtype", "on_cpu", "rounding", "fault"),
    [
        ("float32", True, 1e-5, 4e-3),
        ("float32", False, 4e-3, 3e-2),
        ("float16", False, 4e-3, 3e-2),
        ("bfloat16", False, 3e-2, 0.3),
    ],
)
def test_the_bound_passes_a_types_rounding_and_no_more(dtype, on_cpu, rounding, fault):
    checks = SpotChecks(rounding_bound(dtype, on_cpu=on_cpu), trainer_rescores=True)
    fresh = group(ticket_group(0))
    record = sampled_logprobs(fresh.trajectories)
    assert checks.compare(fresh, record + 2 * rounding, 0) is None
    assert "spares no group" in checks.compare(fresh, record + fault, 0)


def test_a_masker_on_the_cpu_allows_for_a_samplers_gpu(tiny_model):
    def bound(**sections):
        return _rounding(recipe(model={"path": str(tiny_model)}, **sections), torch.device("cpu"))

    assert (bound(), bound(gpus={"masker": 0})) == (1e-3, 2e-2)


async def scored_among(count, settings, gap_of):
    """Of groups that are one version old."""
    scored = []

    async def score_group(each, follower):
        scored.append(number := names.index(each.group))
        return sampled_logprobs(each.trajectories) + np.float32(gap_of(number)), 1

    async def catch_up(): ...

    names = list(map(ticket_group, range(count)))
    policy = SimpleNamespace(rounding=1e-3, score_group=score_group)
    follower = SimpleNamespace(newest=1, catch_up=catch_up)
    masker = Masker(settings, FACTS, follower, policy, ClosedGroups())
    for offset, name in enumerate(names):
        await masker.handle(entry(group(name), offset))
    return scored


async def test_drift_ends_no_sparing_but_a_wholly_masked_group_suspends_it():
    assert await scored_among(25, recipe(), lambda _: 0.5) == [0, 8, 16, 24]
    found = await scored_among(25, recipe(), lambda number: 3 * (number == 8))
    assert found == [0, *range(8, 17), 24]


@pytest.mark.parametrize(
    "sections",
    [
        {"algorithm": "sapo", "rejection_sampling": {}},
        {"loss": {"prox_logp_method": "loglinear"}},
        {"masker": {"spot_check": False}},
    ],
)
async def test_every_older_group_is_scored_where_only_the_masker_would(sections):
    assert await scored_among(10, recipe(**sections), lambda _: 0.5) == list(range(10))
