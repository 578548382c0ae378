"""The update step: samples in, new weights out. It knows nothing of Kafka."""

import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch

from rollstream.model.device import pick_dtype
from rollstream.model.loading import assign_weights, load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.errors import RunFailed
from rollstream.schemas.events import Baseline
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import write_checkpoint
from rollstream.trainer.batch import Batch
from rollstream.trainer.objective import Tally, policy_loss, summarize
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.relay import RelayedVersion, relayed_checkpoint
from rollstream.trainer.zero import ZeroEngine


class Learner(Protocol):
    """All ranks call every method, in one order and from the thread that built the learner."""

    notice: str | None
    """A sentence for the user, if this model cannot take the fast path."""

    def step(self, samples: list[Sample], baseline: Baseline | None = None) -> dict[str, float]:
        """Makes one update from the whole batch, and returns the same finite metrics on all ranks.

        If no token is kept, nothing changes. If the loss or the gradient is not finite, nothing
        changes and all ranks raise `RunFailed`.
        """

    def weights(self) -> dict[str, torch.Tensor] | None:
        """On rank 0, CPU tensors in the compute type, valid until the weights next change."""

    def load_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Overwrites the weights and their master copies. The optimizer's moments stay."""

    def load_version(self, folder: Path, checksum: str) -> None:
        """The same, from files. Every folder here is rank 0's, and no other rank opens it."""

    def clear_moments(self) -> None:
        """The optimizer starts anew."""

    def save_checkpoint(self, folder: Path) -> None:
        """Writes weights and optimizer state, in a form that any layout can load."""

    def load_checkpoint(self, folder: Path) -> None:
        """Keeps the recipe's learning rate and the like. A failure leaves a new optimizer."""

    def configure(self, recipe: Recipe) -> None:
        """The next steps follow this recipe's loss, masks and optimizer, in the same layout."""


class DeepSpeedLearner(Learner):
    """Data-parallel training, at any ZeRO stage."""

    def __init__(self, recipe: Recipe, model_folder: Path, ranks: Ranks) -> None:
        self._recipe = recipe
        self._ranks = ranks
        dtype = pick_dtype(recipe.model.dtype, ranks.device)
        self._model = load_model(model_folder, ranks.device, dtype)
        scorer = Scorer(self._model)
        self._engine = ZeroEngine(scorer, dtype, recipe.train, ranks)
        self.notice = scorer.self_check()

    def step(self, samples: list[Sample], baseline: Baseline | None = None) -> dict[str, float]:
        tallies = self._ranks.gather(self._accumulate_gradient(samples, baseline))
        metrics = summarize([tally for of_rank in tallies for tally in of_rank])
        if not math.isfinite(metrics["loss"]):
            self._engine.discard()
            raise _diverged("loss")
        # Momentum and weight decay would move the weights even with a gradient of zero.
        norm = self._engine.update() if metrics["kept_tokens"] else self._engine.discard()
        if not math.isfinite(norm):
            raise _diverged("gradient")
        return metrics | {"grad_norm": norm}

    def weights(self) -> dict[str, torch.Tensor] | None:
        return self._engine.collect(dict(self._model.named_parameters()))

    def load_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with self._engine.overwriting():
            assign_weights(self._model, tensors)

    def load_version(self, folder: Path, checksum: str) -> None:
        self.load_weights(RelayedVersion(self._ranks, folder, checksum))

    def clear_moments(self) -> None:
        self._engine.clear_moments()

    def save_checkpoint(self, folder: Path) -> None:
        parameters = self._model.named_parameters()
        states = ((name, self._engine.state_of(parameter)) for name, parameter in parameters)
        if self._ranks.rank == 0:
            write_checkpoint(folder, states)
        else:
            deque(states, maxlen=0)  # takes part in each gathering
        self._ranks.gather(None)

    def load_checkpoint(self, folder: Path) -> None:
        parameters = dict(self._model.named_parameters())
        try:
            for name, state in relayed_checkpoint(self._ranks, folder, parameters.keys()):
                self._engine.restore(parameters[name], state)
        except RunFailed:
            self._engine.clear_moments()
            raise

    def configure(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._engine.configure(recipe.train)

    def _accumulate_gradient(self, samples: list[Sample], baseline: Baseline | None) -> list[Tally]:
        recipe, ranks = self._recipe, self._ranks
        budget = recipe.train.micro_batch_tokens
        batch = Batch.of(
            samples, recipe.advantage, budget=budget, ranks=ranks.size, baseline=baseline
        )
        passes = batch.passes[ranks.rank]
        tallies = []
        for number, part in enumerate(passes, 1):
            logprobs = self._engine.forward(part.trajectories)
            loss, tally = policy_loss(logprobs, part, batch.sampled_tokens, recipe)
            self._engine.backward(loss, last=number == len(passes))
            tallies.append(tally)
        return tallies


def _diverged(what: str) -> RunFailed:
    return RunFailed(
        f"the {what} is not finite, so the step was not applied: check the rewards and the "
        "model's weights, or lower train.lr"
    )
