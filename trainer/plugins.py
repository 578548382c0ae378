"""The user's own advantage, mask and loss. Each sees one group or rollout, never a cut of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.advantages import penalised_return
from rollstream.algorithms.arrays import Numbers
from rollstream.schemas.errors import RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Group, Sample, sampled_logprobs
from rollstream.schemas.user_functions import Contract, describe, load_function

if TYPE_CHECKING:
    from torch import Tensor

ADVANTAGE = Contract("advantage", "advantage.function", ("rewards", "rollouts"))
MASK = Contract("mask", "loss.mask_function", ("prox_logprobs", "behaviour_logprobs"))
LOSS = Contract("loss", "loss.function", ("tokens",))

_load = cache(load_function)


@dataclass(frozen=True)
class Rollout:
    """What an advantage function sees. The arrays cover the sampled tokens."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    finish: str | None
    reward_parts: dict[str, float]
    role: str | None = None
    """Among several agents, the function is called once for each role of a group."""


@dataclass(frozen=True)
class Tokens:
    """What a loss function sees: one rollout's kept tokens. Only `logprobs` has a gradient."""

    logprobs: "Tensor"
    prox_logprobs: "Tensor"
    behaviour_logprobs: "Tensor"
    advantages: "Tensor"


def named_in(recipe: Recipe) -> list[tuple[str, Contract]]:
    names = (recipe.advantage.function, recipe.loss.mask_function, recipe.loss.function)
    return [(n, contract) for n, contract in zip(names, (ADVANTAGE, MASK, LOSS), strict=True) if n]


def own_scores(sample: Group | Sample, recipe: Recipe) -> Numbers:
    """Calls the user's advantage function, and returns a score for each sampled token."""
    name, group = str(recipe.advantage.function), sample.trajectories
    rewards = np.array([penalised_return(t, recipe) for t in group])
    rollouts = [
        Rollout(
            np.concatenate([segment.tokens for segment in t.segments if segment.sampled]),
            sampled_logprobs([t]),
            t.finish,
            dict(t.reward_parts),
            next(segment.role for segment in t.segments if segment.sampled),
        )
        for t in group
    ]
    with _blaming(name, ADVANTAGE):
        result = _load(name, ADVANTAGE)(rewards, rollouts)
    wanted = f"for each of the {len(group)} rollouts, a finite number or one for each token"
    try:
        each = zip(result, rollouts, strict=True)
        scores = [np.broadcast_to(np.asarray(s, np.float64), r.tokens.shape) for s, r in each]
    except (TypeError, ValueError):
        raise _unfit(name, ADVANTAGE, wanted) from None
    if not np.isfinite(flat := np.concatenate(scores)).all():
        raise _unfit(name, ADVANTAGE, wanted)
    return flat


def own_mask(name: str, prox: Numbers, behaviour: Numbers) -> NDArray[np.bool_]:
    with _blaming(name, MASK):
        keep = np.asarray(_load(name, MASK)(prox.copy(), behaviour.copy()))
    if keep.dtype != np.bool_ or keep.shape != prox.shape:
        raise _unfit(name, MASK, f"True or False for each of the {len(prox)} tokens")
    return keep


def own_losses(name: str, tokens: Tokens) -> "Tensor":
    with _blaming(name, LOSS):
        losses: Tensor = _load(name, LOSS)(tokens)
    if not getattr(losses, "requires_grad", False) or losses.shape != tokens.logprobs.shape:
        raise _unfit(name, LOSS, "a tensor of one loss for each token, made from tokens.logprobs")
    return losses


@contextmanager
def _blaming(name: str, contract: Contract) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunFailed(f"the {contract.noun} {name} raised {describe(error)}") from error


def _unfit(name: str, contract: Contract, wanted: str) -> RunFailed:
    return RunFailed(f"the {contract.noun} {name} must return {wanted}")
