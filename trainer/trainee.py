"""One model under ZeRO, the policy or the critic. Every method is collective."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.model.loading import trained_parameters
from rollstream.model.scorer import Scorer
from rollstream.model.tree import packed_size
from rollstream.model.values import ValueScorer
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.recipe import TrainSettings
from rollstream.trainer.batch import Batch, Numbers
from rollstream.trainer.objective import Objective, Update
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.tally import Tally, add_up
from rollstream.trainer.zero import ZeroEngine


class Trainee:
    def __init__(self, scorer: Scorer | ValueScorer, settings: TrainSettings, ranks: Ranks) -> None:
        self.model = scorer.model
        self.parameters = trained_parameters(self.model)
        if settings.gradient_checkpointing:
            _recompute_layers(self.model)
        self.engine = ZeroEngine(scorer, self.model.dtype, settings, ranks)
        self.notice = scorer.self_check(trains=True)
        self._ranks = ranks

    @torch.no_grad()
    def infer(self, parts: Sequence[Batch]) -> list[Numbers]:
        """Each of the model's outputs, over this rank's parts and all the other ranks'."""
        outputs = (self.engine.forward(part.trajectories) for part in parts)
        own = [
            [tensor.cpu().numpy() for tensor in (each if isinstance(each, tuple) else [each])]
            for each in outputs
        ]
        passes = [each for of_rank in self._ranks.gather(own) for each in of_rank]
        return [np.concatenate(column, dtype=np.float64) for column in zip(*passes, strict=True)]

    def update(self, objective: Objective, parts: Sequence[Batch], update: Update) -> Tally:
        """One optimizer step on the gradient of all ranks' parts."""
        tallies = []
        for number, part in enumerate(parts, 1):
            loss, tally = objective(self.engine.forward, part, update)
            self.engine.backward(loss, last=number == len(parts))
            tally.counts |= {
                "loss": loss.item(),
                "sampled_tokens": len(part.keep),
                "packed_tokens": packed_size(part.trajectories),
            }
            tallies.append(tally)
        whole = add_up(each for of_rank in self._ranks.gather(tallies) for each in of_rank)
        if not math.isfinite(total := whole.counts.pop("loss")):
            self.engine.discard()
            raise _diverged("loss")
        # Momentum and weight decay would move the weights even with a gradient of zero.
        norm = self.engine.update() if whole.counts["kept_tokens"] else self.engine.discard()
        if not math.isfinite(norm):
            raise _diverged("gradient")
        whole.means |= {"loss": (total, 1), "grad_norm": (norm, 1)}
        return whole


def _recompute_layers(model: torch.nn.Module) -> None:
    """transformers' own switch acts only in training mode, which would bring dropout with it."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{type(model).__name__} cannot take train.gradient_checkpointing")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)


def _diverged(what: str) -> RunFailed:
    return RunFailed(
        f"the {what} is not finite, so the step was not applied: check the rewards and the "
        "model's weights, or lower train.lr"
    )
