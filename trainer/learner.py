"""The update step: samples in, new weights out. It knows nothing of Kafka."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from rollstream.algorithms.masks import m2po_survivors
from rollstream.model.adapters import load_policy
from rollstream.model.device import pick_dtype
from rollstream.model.loading import assign_weights
from rollstream.model.scorer import Scorer
from rollstream.model.values import ValueScorer
from rollstream.schemas.errors import RunFailed
from rollstream.schemas.events import Baseline
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import write_checkpoint
from rollstream.text.model_files import fetch_model
from rollstream.trainer.batch import Batch
from rollstream.trainer.division import Minibatch, divide
from rollstream.trainer.objective import Objective, Update, objective_of, value
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.relay import RelayedVersion, relayed_checkpoint
from rollstream.trainer.tally import add_up
from rollstream.trainer.targets import with_targets
from rollstream.trainer.trainee import Trainee


class Learner(Protocol):
    """All ranks call every method, in one order and from the thread that built the learner."""

    notice: str | None
    """A sentence for the user, if this model cannot take the fast path."""

    def step(
        self,
        samples: list[Sample],
        baseline: Baseline | None = None,
        version: int = 0,
        lr_share: float = 1.0,
    ) -> dict[str, float]:
        """Trains `version` on the whole batch, and returns the same finite metrics on all ranks.

        An update that keeps no token changes nothing. Nor does one whose loss or gradient is not
        finite, and all ranks then raise `RunFailed`.
        """

    def weights(self) -> dict[str, torch.Tensor] | None:
        """On rank 0, CPU tensors in the compute type, valid until the weights next change."""

    def hold_weights(self) -> Callable[[], None]:
        """The weights do not change until another thread calls the result: a step waits for it."""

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
        model = load_policy(recipe, model_folder, ranks.device, dtype)
        scorer = (ValueScorer if recipe.algorithm == "reward_model" else Scorer)(model)
        self._policy = Trainee(scorer, recipe.train, ranks)
        self._critic = None
        self._by_prefix = {"": self._policy}
        if recipe.critic:
            folder = fetch_model(recipe.critic.path) if recipe.critic.path else model_folder
            model = load_policy(recipe, folder, ranks.device, dtype, critic=True)
            self._critic = Trainee(ValueScorer(model), recipe.train, ranks)
            self._by_prefix["critic."] = self._critic
        self.notice = " ".join(t.notice for t in self._by_prefix.values() if t.notice) or None

    def step(
        self,
        samples: list[Sample],
        baseline: Baseline | None = None,
        version: int = 0,
        lr_share: float = 1.0,
    ) -> dict[str, float]:
        recipe, train = self._recipe, self._recipe.train
        plan = divide(
            samples,
            minibatches=train.minibatches,
            budget=train.micro_batch_tokens,
            ranks=self._ranks.size,
            unit=1 + recipe.on_pairs,
        )
        batch = Batch.of(samples)
        if not recipe.offline:
            batch = self._with_targets(batch, plan, samples, baseline)
        minibatches = [(batch[each.rollouts], each) for each in plan]

        def train_on(
            trainee: Trainee, objective: Objective, work: list[tuple[Batch, Minibatch]], lr: float
        ) -> dict[str, float]:
            trainee.engine.configure(train.model_copy(update={"lr": lr * lr_share}))
            updates = []
            for own, division in work:
                update = Update(recipe, version, own.counted_tokens, len(own.trajectories))
                updates.append(trainee.update(objective, self._parts(own, division), update))
            return add_up(updates).metrics()

        ready = [(self._with_prox(*each), each[1]) for each in minibatches]
        metrics = train_on(self._policy, objective_of(recipe), ready, train.lr)
        if self._critic and recipe.critic:
            lr = train.lr if recipe.critic.lr is None else recipe.critic.lr
            own = train_on(self._critic, value, minibatches, lr)
            metrics |= {f"critic_{name}": own[name] for name in ("loss", "grad_norm", "value_mean")}
        return metrics

    def weights(self) -> dict[str, torch.Tensor] | None:
        return self._policy.engine.collect(self._policy.parameters)

    def hold_weights(self) -> Callable[[], None]:
        self._policy.engine.may_change.clear()
        return self._policy.engine.may_change.set

    def load_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with self._policy.engine.overwriting():
            assign_weights(self._policy.model, tensors)

    def load_version(self, folder: Path, checksum: str) -> None:
        self.load_weights(RelayedVersion(self._ranks, folder, checksum))

    def clear_moments(self) -> None:
        for trainee in self._by_prefix.values():
            trainee.engine.clear_moments()

    def save_checkpoint(self, folder: Path) -> None:
        owned = self._parameters().items()
        states = ((name, owner.engine.state_of(parameter)) for name, (owner, parameter) in owned)
        if self._ranks.rank == 0:
            write_checkpoint(folder, states)
        else:
            deque(states, maxlen=0)  # takes part in each gathering
        self._ranks.gather(None)

    def load_checkpoint(self, folder: Path) -> None:
        parameters = self._parameters()
        try:
            for name, state in relayed_checkpoint(self._ranks, folder, parameters.keys()):
                owner, parameter = parameters[name]
                owner.engine.restore(parameter, state)
        except RunFailed:
            self.clear_moments()
            raise

    def configure(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def _parameters(self) -> dict[str, tuple[Trainee, torch.nn.Parameter]]:
        return {
            prefix + name: (trainee, parameter)
            for prefix, trainee in self._by_prefix.items()
            for name, parameter in trainee.parameters.items()
        }

    def _parts(self, minibatch: Batch, division: Minibatch) -> list[Batch]:
        return [minibatch[rollouts] for rollouts in division.passes[self._ranks.rank]]

    def _with_targets(
        self, batch: Batch, plan: list[Minibatch], samples: list[Sample], baseline: Baseline | None
    ) -> Batch:
        final = None
        if critic := self._critic:
            outputs = [critic.infer(self._parts(batch[each.rollouts], each)) for each in plan]
            values, final = map(np.concatenate, zip(*outputs, strict=True))
            batch = replace(batch, values=values)
        return with_targets(batch, samples, self._recipe, baseline, final)

    def _with_prox(self, minibatch: Batch, division: Minibatch) -> Batch:
        """Before any update. The first needs no pass of its own for this, unless under M2PO."""
        settings, is_first = self._recipe.loss, division.rollouts.start == 0
        threshold = settings.m2_threshold
        if self._recipe.offline or not settings.recomputes_prox or (is_first and not threshold):
            return minibatch
        (prox,) = self._policy.infer(self._parts(minibatch, division))
        counted = m2po_survivors(prox, minibatch.behaviour, threshold) if threshold else None
        return replace(minibatch, prox=prox, counted=counted)
