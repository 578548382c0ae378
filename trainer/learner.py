"""The update step: samples in, new weights out. It knows nothing of Kafka."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from rollstream.algorithms.masks import m2po_survivors
from rollstream.log.attempts import out_of_memory
from rollstream.model.weight_names import Publication
from rollstream.schemas.errors import BadBatch, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import ParameterState, read_loss_scales, write_checkpoint
from rollstream.text.model_files import fetch_model
from rollstream.trainer.allocator import give_freed_memory_back
from rollstream.trainer.batch import Batch
from rollstream.trainer.division import Minibatch, divide
from rollstream.trainer.metrics import add_up
from rollstream.trainer.objective import Objective, Update, objective_of, value
from rollstream.trainer.passes import room_for, shortage_metrics
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.relay import RelayedVersion, relayed_checkpoint
from rollstream.trainer.sharded_model import Role, ShardedModel
from rollstream.trainer.targets import with_targets

Stream = Iterator[tuple[str, torch.Tensor]]


class Learner(Protocol):
    """All ranks call every method, in one order and from the thread that built the learner."""

    notice: str | None
    """A sentence for the user, if this model cannot take the fast path."""
    leads: bool
    has_two_namings: bool
    """Whether its files may name its weights otherwise than its parameters do."""

    def step(
        self,
        samples: list[Sample],
        baseline: Baseline | None = None,
        version: int = 0,
        lr_share: float = 1.0,
        trial: bool = False,
    ) -> dict[str, float]:
        """Trains `version` on the whole batch, and returns the same finite metrics on all ranks.

        An update that keeps no token changes nothing. Nor does one whose loss or gradient is not
        finite, and all ranks then raise `BadBatch`. A `trial` computes all and applies nothing.
        """

    def weights(self) -> dict[str, torch.Tensor] | None:
        """On rank 0, CPU tensors in the compute type, valid until the weights next change."""

    def stream(self, fused: bool = False) -> tuple[Mapping[str, torch.Tensor], Stream] | None:
        """If `weights` would not fit or has other names: a version's plan, and its tensors.

        Only rank 0 is given any, but all ranks must go through them. `fused` keeps the parameters'
        names, under which earlier releases published experts.
        """

    def hold_weights(self) -> Callable[[], None]:
        """The weights do not change until another thread calls the result: a step waits for it."""

    def load_weights(
        self, tensors: Mapping[str, torch.Tensor], keep_low_bits: bool = False
    ) -> None:
        """Overwrites the weights and their master copies. The optimizer's moments stay.

        With `keep_low_bits`, a master moves no further than it must to round to the new weight.
        """

    def load_version(self, folder: Path, checksum: str, keep_low_bits: bool = False) -> None:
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
    """Training in any layout: data-parallel under DeepSpeed's ZeRO, or on a device mesh."""

    def __init__(self, recipe: Recipe, model_folder: Path, ranks: Ranks) -> None:
        self._recipe = recipe
        self._ranks = ranks
        self._layout = recipe
        """A logged step's recipe may have another."""
        self._models: dict[tuple[Role, str], ShardedModel] = {}
        self._ranks_per_copy = recipe.train.parallel.ranks_per_copy
        self._has_updated = False
        """In the step that is under way."""
        self.leads = ranks.rank == 0
        if recipe.train.zero_stage == 3 and ranks.device.type == "cpu":
            give_freed_memory_back()
        self._policy = policy = self._model("policy", recipe.model.path, model_folder)
        self.has_two_namings = policy.twin is not None
        self._publication = None
        if policy.engine.is_sharded or policy.twin:
            self._publication = Publication(policy.plan, policy.twin)
        self._critic = None
        self._by_prefix = {"": policy}
        if recipe.critic:
            path = recipe.critic.path
            critic = self._model(
                "critic", path or recipe.model.path, None if path else model_folder
            )
            self._critic = self._by_prefix["critic."] = critic
        for path in recipe.frozen_in_trainer.values():
            self._model("frozen", path)
        notices = (each.notice for each in self._models.values())
        self.notice = " ".join(dict.fromkeys(filter(None, notices))) or None

    def step(
        self,
        samples: list[Sample],
        baseline: Baseline | None = None,
        version: int = 0,
        lr_share: float = 1.0,
        trial: bool = False,
    ) -> dict[str, float]:
        limits = {each.passes: each.passes.limit for each in self._models.values()}
        self._has_updated, stands = False, False
        try:
            metrics = self._step(samples, baseline, version, lr_share, trial)
            stands = not trial
            return metrics
        except BadBatch as error:
            error.after_update = self._has_updated
            raise
        except Exception as error:
            memory = out_of_memory(error)
            # Other ranks would not know, and wait for this one.
            if self._ranks.size > 1 or not (memory or isinstance(error, RunFailed)):
                raise
            words = str(error) if isinstance(error, RunFailed) else str(memory)
            failure = BadBatch(words, "out_of_memory" if memory else "function_error")
        finally:
            # The size of passes decides the rounding, and a replay knows only the steps that stand.
            for passes, limit in () if stands else limits.items():
                passes.limit = limit
        for trainee in self._models.values():
            trainee.abandon()
        gc.collect()  # the broken pass's tensors hang on its traceback
        failure.after_update = self._has_updated
        raise failure

    def _step(
        self,
        samples: list[Sample],
        baseline: Baseline | None,
        version: int,
        lr_share: float,
        trial: bool,
    ) -> dict[str, float]:
        recipe, train = self._recipe, self._recipe.train
        plan = divide(
            samples,
            minibatches=train.minibatches,
            budget=train.micro_batch_tokens,
            ranks=self._ranks.size // self._ranks_per_copy,
            unit=1 + recipe.on_pairs,
        )
        batch = self._with_frozen(Batch.of(samples), plan)
        if not recipe.offline:
            batch = self._with_targets(batch, plan, samples, baseline)
        minibatches = [(batch[each.rollouts], each) for each in plan]

        def train_on(
            trainee: ShardedModel,
            objective: Objective,
            work: list[tuple[Batch, Minibatch]],
            lr: float,
        ) -> dict[str, float]:
            trainee.engine.configure(train.model_copy(update={"lr": lr * lr_share}))
            updates = []
            for own, division in work:
                update = Update(recipe, version, own.counted_tokens, len(own.trajectories), trial)
                updates.append(trainee.update(objective, own, division, update))
                self._has_updated = not trial
            return add_up(updates).metrics()

        ready = [(self._with_prox(*each), each[1]) for each in minibatches]
        metrics = train_on(self._policy, objective_of(recipe), ready, train.lr)
        if self._critic and recipe.critic:
            lr = train.lr if recipe.critic.lr is None else recipe.critic.lr
            own = train_on(self._critic, value, minibatches, lr)
            metrics |= {f"critic_{name}": own[name] for name in ("loss", "grad_norm", "value_mean")}
        return metrics | shortage_metrics([each.passes for each in self._models.values()])

    def weights(self) -> dict[str, torch.Tensor] | None:
        found = {name: self._policy.engine.weight(name) for name in self._policy.plan}
        return {name: whole for name, whole in found.items() if whole is not None} or None

    def stream(self, fused: bool = False) -> tuple[Mapping[str, torch.Tensor], Stream] | None:
        if self._publication is None:
            return None
        publication = Publication(self._policy.plan, None) if fused else self._publication
        return publication.plan, publication.tensors(self._policy.engine.weight)

    def hold_weights(self) -> Callable[[], None]:
        self._policy.engine.may_change.clear()
        return self._policy.engine.may_change.set

    def load_weights(
        self, tensors: Mapping[str, torch.Tensor], keep_low_bits: bool = False
    ) -> None:
        self._policy.assign(tensors, keep_low_bits)

    def load_version(self, folder: Path, checksum: str, keep_low_bits: bool = False) -> None:
        self.load_weights(RelayedVersion(self._ranks, folder, checksum), keep_low_bits)

    def clear_moments(self) -> None:
        for trainee in self._by_prefix.values():
            trainee.engine.clear_moments()

    def save_checkpoint(self, folder: Path) -> None:
        def states() -> Iterator[tuple[str, ParameterState]]:
            for name, (owner, own) in self._parameters().items():
                self._ranks.wait_for_all()  # rank 0 may be writing a part
                yield name, owner.engine.state_of(own)

        if self.leads:
            scales = {t.role: t.loss_scale for t in self._by_prefix.values() if t.loss_scale}
            write_checkpoint(folder, states(), scales)
        else:
            deque(states(), maxlen=0)  # takes part in each gathering
        self._ranks.wait_for_all()

    def load_checkpoint(self, folder: Path) -> None:
        parameters = self._parameters()
        try:
            for name, state in relayed_checkpoint(self._ranks, folder, parameters.keys()):
                owner, own = parameters[name]
                owner.engine.restore(own, state)
        except RunFailed:
            self.clear_moments()
            raise
        scales = self._ranks.broadcast(read_loss_scales(folder) if self.leads else {})
        for trainee in self._by_prefix.values():
            trainee.restore_loss_scale(scales.get(trainee.role))

    def configure(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._policy.configure(recipe)

    def _parameters(self) -> dict[str, tuple[ShardedModel, str]]:
        return {
            prefix + name: (trainee, name)
            for prefix, trainee in self._by_prefix.items()
            for name in trainee.optimized
        }

    def _model(self, role: Role, path: str, folder: Path | None = None) -> ShardedModel:
        """Loads it when it is first asked for."""
        if (role, path) not in self._models:
            folder = folder or fetch_model(path)
            with room_for(f"the {role} model"):
                self._models[role, path] = ShardedModel(
                    self._layout, path, folder, self._ranks, role
                )
        return self._models[role, path]

    def _with_frozen(self, batch: Batch, plan: list[Minibatch]) -> Batch:
        jobs, scored = self._recipe.frozen_in_trainer, dict[str, Any]()
        for path in dict.fromkeys(jobs.values()):
            outputs = [self._model("frozen", path).infer(batch[e.rollouts], e) for e in plan]
            scored[path] = np.concatenate(outputs, axis=1)[0]
        return replace(batch, **{f.removesuffix("_logprobs"): scored[p] for f, p in jobs.items()})

    def _with_targets(
        self, batch: Batch, plan: list[Minibatch], samples: list[Sample], baseline: Baseline | None
    ) -> Batch:
        final = None
        if critic := self._critic:
            outputs = [critic.infer(batch[each.rollouts], each) for each in plan]
            values, final = map(np.concatenate, zip(*outputs, strict=True))
            batch = replace(batch, values=values)
        try:
            return with_targets(batch, samples, self._recipe, baseline, final)
        except RunFailed as error:  # of the user's function, which every rank calls on all groups
            raise BadBatch(str(error)) from error

    def _with_prox(self, minibatch: Batch, division: Minibatch) -> Batch:
        """Before any update. The first needs no pass of its own for this, unless under M2PO."""
        settings, is_first = self._recipe.loss, division.rollouts.start == 0
        threshold = settings.m2_threshold
        if self._recipe.offline or not settings.recomputes_prox or (is_first and not threshold):
            return minibatch
        (prox,) = self._policy.infer(minibatch, division)
        counted = m2po_survivors(prox, minibatch.behaviour, threshold) if threshold else None
        return replace(minibatch, prox=prox, counted=counted)
