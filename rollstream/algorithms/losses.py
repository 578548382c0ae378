"""The policy loss. This is the only module of the package that needs torch."""

import torch
from numpy.typing import ArrayLike

from rollstream.schemas.recipe_algorithm import LossSettings


def ppo_loss(
    logprobs: torch.Tensor,
    prox_logprobs: torch.Tensor,
    *,
    advantages: ArrayLike,
    keep: ArrayLike,
    weight: ArrayLike,
    denominator: int,
    settings: LossSettings,
) -> torch.Tensor:
    """Decoupled PPO, summed over the kept tokens of these flat arrays.

    `denominator` counts the sampled tokens of the whole batch, so that the losses of its parts add
    up to the same number however it was cut.
    """
    # Selecting, where multiplying by a mask would turn a rejected token's infinity into NaN.
    kept = torch.tensor(keep, dtype=torch.bool, device=logprobs.device)
    ratio = (logprobs[kept] - prox_logprobs.detach()[kept]).exp()
    advantage = logprobs.new_tensor(advantages)[kept]

    higher = settings.eps_clip if settings.eps_clip_higher is None else settings.eps_clip_higher
    plain = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - settings.eps_clip, 1 + higher)
    # Not `maximum`, which shares the gradient between both sides of a tie.
    losses = torch.where(clipped > plain, clipped, plain)
    if settings.c_clip is not None:
        losses = losses.clamp(max=settings.c_clip * advantage.abs())
    return (logprobs.new_tensor(weight)[kept] * losses).sum() / max(denominator, 1)
