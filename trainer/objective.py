"""The objectives. Each runs the model on one pass's rollouts, and returns their loss and metrics.

Where a new loss goes:
- Another surrogate beside PPO's is a case in `algorithms.losses.surrogate_loss`, and a value of
  `LossSettings.type`. `policy` then gives it the masks, importance weights and penalties.
- Another kind of training is a function like `supervised`, which `objective_of` chooses.
- A loss that needs no change here is a function that the recipe's `loss.function` names.

Divide by a count in `Update`, and never by the pass's own, or the gradient would depend on the cut.
Only the user's own mask or loss makes the host wait for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollstream.algorithms import losses
from rollstream.algorithms.arrays import Array, to_device
from rollstream.algorithms.kl import kl_estimate
from rollstream.algorithms.masks import reject
from rollstream.algorithms.preferences import compare_pairs
from rollstream.algorithms.roles import has_roles, role_sequences
from rollstream.algorithms.staleness import approximate_prox
from rollstream.schemas.recipe import Recipe
from rollstream.trainer.batch import Batch
from rollstream.trainer.metrics import Metrics
from rollstream.trainer.plugins import Tokens, own_losses, own_mask


@dataclass(frozen=True)
class Update:
    """What a pass must know of its minibatch, so that the result does not depend on the cut."""

    recipe: Recipe
    version: int
    tokens: int
    rollouts: int


Model = Callable[..., Any]
"""Takes trajectories, as `Scorer` and `ValueScorer` do."""
Objective = Callable[[Model, Batch, Update], tuple[Tensor, Metrics]]


def objective_of(recipe: Recipe) -> Objective:
    if recipe.offline:
        return preference if recipe.on_pairs else supervised
    return policy


def supervised(model: Model, part: Batch, update: Update) -> tuple[Tensor, Metrics]:
    """Cross-entropy on the trained tokens."""
    logprobs, is_top = model(part.trajectories, "is_top")
    metrics = Metrics(counts={"kept_tokens": len(logprobs)})
    metrics.means["accuracy"] = is_top.detach().sum(), len(logprobs)
    return -logprobs.sum() / update.tokens, metrics


def preference(model: Model, part: Batch, update: Update) -> tuple[Tensor, Metrics]:
    """DPO, IPO or a reward model's loss, over pairs."""
    output = model(part.trajectories)
    if update.recipe.algorithm == "reward_model":
        each = compare_pairs(output[1], None, part.trajectories, update.recipe)
    else:
        reference = to_device(part.reference, output.device, output.dtype)
        each = compare_pairs(output, reference, part.trajectories, update.recipe)
    loss = each.pop("loss").sum() / (update.rollouts // 2)
    means = {name: (values.detach().sum(), len(values)) for name, values in each.items()}
    return loss.float(), Metrics(counts={"kept_tokens": len(part.keep)}, means=means)


def value(model: Model, part: Batch, update: Update) -> tuple[Tensor, Metrics]:
    """The critic's loss."""
    settings = update.recipe.critic
    assert settings and part.values is not None and part.returns is not None
    values, _ = model(part.trajectories)
    loss = losses.critic_loss(
        values, part.values, part.returns, denominator=update.tokens, settings=settings
    )
    means = {"value_mean": (float(part.values.sum()), len(values))}
    return loss, Metrics(counts={"kept_tokens": len(values)}, means=means)


def policy(model: Model, part: Batch, update: Update) -> tuple[Tensor, Metrics]:
    """The policy gradient on the tokens that the masks keep, with any KL and entropy terms."""
    recipe, settings, metrics = update.recipe, update.recipe.loss, Metrics()
    if settings.entropy_bonus:
        logprobs, entropy = model(part.trajectories, "entropy")
    else:
        logprobs, entropy = model(part.trajectories), None
    current, behaviour = logprobs.detach().double(), to_device(part.behaviour, logprobs.device)
    known = current if part.prox is None else to_device(part.prox, logprobs.device)
    prox = _prox(current, known, behaviour, part, update, metrics)
    keep, weight = _mask(prox, behaviour, part, recipe, metrics)
    _measure(known, behaviour, part, metrics)
    kept = losses.kept_of(logprobs, keep)

    def token_mean(token_losses: Tensor) -> Tensor:
        return (kept(weight) * token_losses).sum() / update.tokens

    assert part.advantages is not None
    if settings.function:
        tokens = Tokens(*map(kept, (logprobs, prox, behaviour, part.advantages)))
        loss = token_mean(_own_losses(settings.function, tokens, keep, part))
    else:
        lengths, order = part.lengths, None
        # A mean over a whole rollout would hand one role's advantage to the others.
        if settings.importance_sampling_level == "sequence" and has_roles(part.trajectories):
            sequences = role_sequences(part.trajectories)
            lengths, order = list(map(len, sequences)), np.concatenate(sequences)
        loss = losses.surrogate_loss(
            logprobs,
            prox.to(logprobs.dtype),
            advantages=part.advantages,
            keep=keep,
            weight=weight,
            denominator=update.tokens,
            settings=settings,
            lengths=lengths,
            order=order,
        )
    if teacher := recipe.teacher:
        pull = losses.distillation_losses(kept(logprobs), kept(prox), kept(part.teacher))
        loss = teacher.rl_loss_weight * loss + teacher.distill_loss_weight * token_mean(pull)
    if settings.kl_weight:
        kl = kl_estimate(kept(logprobs), kept(part.reference), settings.kl_estimator)
        loss = loss + settings.kl_weight * token_mean(kl)
    if entropy is not None:
        loss = loss - settings.entropy_bonus * kept(entropy).sum() / update.tokens
        metrics.means["entropy"] = entropy.detach().sum(), len(entropy)
    return loss, metrics


def _prox(
    current: Tensor, known: Tensor, behaviour: Tensor, part: Batch, update: Update, metrics: Metrics
) -> Array:
    """The proximal log-probs. `known` are those of the step's start, if they were computed."""
    settings = update.recipe.loss

    def guess(method: str) -> Array:
        return approximate_prox(method, current, behaviour, part.versions, update.version)

    if not settings.recomputes_prox:
        return guess(settings.prox_logp_method if settings.use_decoupled_loss else "rollout")
    if settings.prox_logp_method == "metrics":
        for method in ("loglinear", "linear", "rollout"):
            metrics.add_mean(f"prox_error_{method}", (guess(method) - known).abs())
    return known


def _mask(
    prox: Tensor, behaviour: Tensor, part: Batch, recipe: Recipe, metrics: Metrics
) -> tuple[Tensor, Tensor]:
    """Which tokens every mask keeps, and their importance weights."""
    among = None if part.counted is None else to_device(part.counted, prox.device)
    verdict = reject(prox, behaviour, part.lengths, recipe.rejection_sampling, among)
    allowed = part.keep
    if name := recipe.loss.mask_function:
        allowed, columns = allowed.copy(), (prox.cpu().numpy(), part.behaviour)
        for span in part.spans():
            allowed[span] &= own_mask(name, columns[0][span], columns[1][span])
    keep = verdict.keep & to_device(allowed, prox.device)
    metrics.counts |= {"kept_tokens": keep.sum(), "non_finite_tokens": verdict.non_finite}
    metrics.means["masked_share"] = (~keep).sum(), len(keep)
    metrics.means["clamped_share"] = verdict.clamped, len(keep)
    return keep, verdict.weight


def _own_losses(name: str, tokens: Tokens, keep: Tensor, part: Batch) -> Tensor:
    """The user's loss for every token. Their function sees each rollout's kept ones."""
    on_host = keep.cpu().numpy()
    chosen = to_device(np.flatnonzero(on_host), keep.device)
    counts = [int(on_host[span].sum()) for span in part.spans()] or [0]
    rollouts = zip(*(column[chosen].split(counts) for column in vars(tokens).values()), strict=True)
    own = torch.cat([own_losses(name, Tokens(*r)) if len(r[0]) else r[0] for r in rollouts])
    return own.new_zeros(len(keep)).index_copy(0, chosen, own)


def _measure(known: Tensor, behaviour: Tensor, part: Batch, metrics: Metrics) -> None:
    """Adds metrics of the gap between each log-prob and the one that its sampler recorded."""
    gaps = (known - behaviour).abs()
    metrics.add_mean("logprob_gap_mean", gaps)
    metrics.maxima["logprob_gap_max"] = gaps.nan_to_num(0, 0).max() if len(gaps) else 0.0
    for name, frozen in (("reference_kl", part.reference), ("teacher_kl", part.teacher)):
        if frozen is not None:
            metrics.add_mean(name, part.behaviour - frozen)
