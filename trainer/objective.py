"""One micro-batch's part of the loss, and the numbers that a step reports."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollstream.algorithms.losses import ppo_loss
from rollstream.algorithms.masks import reject
from rollstream.model.tree import pack
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.trainer.batch import MicroBatch


@dataclass(frozen=True)
class Tally:
    """What one pass adds to the step's metrics. A gap is a log-prob's distance from its record."""

    loss: float
    sampled: int
    kept: int
    clamped: int
    non_finite: int
    packed: int
    gap_sum: float
    gap_max: float


def policy_loss(
    logprobs: torch.Tensor, part: MicroBatch, denominator: int, recipe: Recipe
) -> tuple[torch.Tensor, Tally]:
    # A batch makes one update, so the weights of this pass are the proximal policy.
    prox = logprobs.detach().cpu().numpy().astype(np.float64)
    behaviour = sampled_logprobs(part.trajectories)
    lengths = [t.sampled_count for t in part.trajectories]
    verdict = reject(prox, behaviour, lengths, recipe.rejection_sampling)
    keep = verdict.keep & part.keep
    loss = ppo_loss(
        logprobs,
        logprobs.detach(),
        advantages=part.advantages,
        keep=keep,
        weight=verdict.weight,
        denominator=denominator,
        settings=recipe.loss,
    )
    finite = np.isfinite(prox) & np.isfinite(behaviour)
    gaps = np.abs(prox[finite] - behaviour[finite])
    return loss, Tally(
        loss=loss.item(),
        sampled=len(keep),
        kept=int(keep.sum()),
        clamped=verdict.clamped,
        non_finite=verdict.non_finite,
        packed=len(pack(part.trajectories)),
        gap_sum=float(gaps.sum()),
        gap_max=float(gaps.max(initial=0)),
    )


def summarize(tallies: Sequence[Tally]) -> dict[str, float]:
    sampled = sum(t.sampled for t in tallies)
    kept = sum(t.kept for t in tallies)
    non_finite = sum(t.non_finite for t in tallies)
    return {
        "loss": sum(t.loss for t in tallies),
        "sampled_tokens": float(sampled),
        "kept_tokens": float(kept),
        "masked_share": (sampled - kept) / sampled,
        "clamped_share": sum(t.clamped for t in tallies) / sampled,
        "non_finite_tokens": float(non_finite),
        "packed_tokens": float(sum(t.packed for t in tallies)),
        "logprob_gap_mean": sum(t.gap_sum for t in tallies) / max(sampled - non_finite, 1),
        "logprob_gap_max": max(t.gap_max for t in tallies),
    }
