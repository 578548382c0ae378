"""The objectives. Each gives one pass's part of the loss, and its part of the step's metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms import losses
from rollstream.algorithms.kl import kl_estimate
from rollstream.algorithms.masks import reject
from rollstream.algorithms.preferences import compare_pairs
from rollstream.algorithms.proximal import approximate_prox
from rollstream.schemas.recipe import Recipe
from rollstream.trainer.batch import Batch, Numbers
from rollstream.trainer.plugins import Tokens, own_losses, own_mask
from rollstream.trainer.tally import Tally


@dataclass(frozen=True)
class Update:
    """What a pass must know of its minibatch, so that the result does not depend on the cut."""

    recipe: Recipe
    version: int
    tokens: int
    rollouts: int


Model = Callable[..., Any]
"""Takes trajectories, as `Scorer` and `ValueScorer` do."""
Objective = Callable[[Model, Batch, Update], tuple[Tensor, Tally]]


def objective_of(recipe: Recipe) -> Objective:
    if recipe.offline:
        return preference if recipe.on_pairs else supervised
    return policy


def supervised(model: Model, part: Batch, update: Update) -> tuple[Tensor, Tally]:
    logprobs, is_top = model(part.trajectories, "is_top")
    tally = Tally(counts={"kept_tokens": len(logprobs)})
    tally.means["accuracy"] = is_top.sum().item(), len(logprobs)
    return -logprobs.sum() / update.tokens, tally


def preference(model: Model, part: Batch, update: Update) -> tuple[Tensor, Tally]:
    output = model(part.trajectories)
    if update.recipe.algorithm == "reward_model":
        each = compare_pairs(output[1], None, part.trajectories, update.recipe)
    else:
        reference = output.new_tensor(part.reference)
        each = compare_pairs(output, reference, part.trajectories, update.recipe)
    loss = each.pop("loss").sum() / (update.rollouts // 2)
    means = {name: (values.sum().item(), len(values)) for name, values in each.items()}
    return loss.float(), Tally(counts={"kept_tokens": len(part.keep)}, means=means)


def value(model: Model, part: Batch, update: Update) -> tuple[Tensor, Tally]:
    settings = update.recipe.critic
    assert settings and part.values is not None and part.returns is not None
    values, _ = model(part.trajectories)
    loss = losses.critic_loss(
        values, part.values, part.returns, denominator=update.tokens, settings=settings
    )
    means = {"value_mean": (float(part.values.sum()), len(values))}
    return loss, Tally(counts={"kept_tokens": len(values)}, means=means)


def policy(model: Model, part: Batch, update: Update) -> tuple[Tensor, Tally]:
    recipe, settings, tally = update.recipe, update.recipe.loss, Tally()
    if settings.entropy_bonus:
        logprobs, entropy = model(part.trajectories, "entropy")
    else:
        logprobs, entropy = model(part.trajectories), None
    current = logprobs.detach().cpu().numpy().astype(np.float64)
    prox = _prox(current, part, update, tally)
    keep, weight = _judge(prox, part, recipe, tally)
    _measure(current, part, tally)

    def kept(column: Numbers | Tensor | None) -> Tensor:
        tensor = column if isinstance(column, Tensor) else logprobs.new_tensor(column)
        return tensor[torch.tensor(keep, device=tensor.device)]

    def token_mean(token_losses: Tensor) -> Tensor:
        return (kept(weight) * token_losses).sum() / update.tokens

    assert part.advantages is not None
    if settings.function:
        columns = map(kept, (logprobs, prox, part.behaviour, part.advantages))
        counts = [int(keep[span].sum()) for span in part.spans()] or [0]
        rollouts = zip(*(column.split(counts) for column in columns), strict=True)
        own = [own_losses(settings.function, Tokens(*r)) if len(r[0]) else r[0] for r in rollouts]
        loss = token_mean(torch.cat(own))
    else:
        loss = losses.surrogate_loss(
            logprobs,
            logprobs.new_tensor(prox),
            advantages=part.advantages,
            keep=keep,
            weight=weight,
            denominator=update.tokens,
            settings=settings,
            lengths=part.lengths,
        )
    if teacher := recipe.teacher:
        pull = losses.distillation_losses(kept(logprobs), kept(prox), kept(part.teacher))
        loss = teacher.rl_loss_weight * loss + teacher.distill_loss_weight * token_mean(pull)
    if settings.kl_weight:
        kl = kl_estimate(kept(logprobs), kept(part.reference), settings.kl_estimator)
        loss = loss + settings.kl_weight * token_mean(kl)
    if entropy is not None:
        loss = loss - settings.entropy_bonus * kept(entropy).sum() / update.tokens
        tally.means["entropy"] = entropy.sum().item(), len(entropy)
    return loss, tally


def _prox(current: Numbers, part: Batch, update: Update, tally: Tally) -> Numbers:
    settings = update.recipe.loss

    def guess(method: str) -> Numbers:
        return approximate_prox(method, current, part.behaviour, part.versions, update.version)

    if not settings.recomputes_prox:
        return guess(settings.prox_logp_method if settings.use_decoupled_loss else "rollout")
    prox = current if part.prox is None else part.prox
    if settings.prox_logp_method == "metrics":
        for method in ("loglinear", "linear", "rollout"):
            tally.add_mean(f"prox_error_{method}", np.abs(guess(method) - prox))
    return prox


def _judge(
    prox: Numbers, part: Batch, recipe: Recipe, tally: Tally
) -> tuple[NDArray[np.bool_], Numbers]:
    """Which tokens every mask keeps, and their importance weights."""
    behaviour = part.behaviour
    verdict = reject(prox, behaviour, part.lengths, recipe.rejection_sampling, part.counted)
    keep = verdict.keep & part.keep
    if name := recipe.loss.mask_function:
        for span in part.spans():
            keep[span] &= own_mask(name, prox[span], behaviour[span])
    tally.counts |= {"kept_tokens": int(keep.sum()), "non_finite_tokens": verdict.non_finite}
    tally.means["masked_share"] = int((~keep).sum()), len(keep)
    tally.means["clamped_share"] = verdict.clamped, len(keep)
    return keep, verdict.weight


def _measure(current: Numbers, part: Batch, tally: Tally) -> None:
    """A gap is a log-prob's distance from its record, at the start of the step if that is known."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs((current if part.prox is None else part.prox) - part.behaviour)
    tally.add_mean("logprob_gap_mean", gaps)
    tally.maxima["logprob_gap_max"] = float(gaps[np.isfinite(gaps)].max(initial=0))
    for name, frozen in (("reference_kl", part.reference), ("teacher_kl", part.teacher)):
        if frozen is not None:
            tally.add_mean(name, part.behaviour - frozen)
