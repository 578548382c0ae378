"""What one rank holds: its share of each model and optimizer, and their way to and from files."""

import ctypes
import gc
import math
import platform
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from rollstream.model.loading import fitted
from rollstream.model.weight_names import Publication
from rollstream.schemas.errors import BadBatch, RollstreamError, RunFailed, out_of_memory
from rollstream.schemas.recipe import Recipe
from rollstream.store.checkpoints import (
    ParameterState,
    read_checkpoint,
    read_loss_scales,
    write_checkpoint,
)
from rollstream.store.tensors import (
    LazyTensors,
    checksum_of_stream,
    read_tensors,
    write_stream,
    write_tensors,
)
from rollstream.text.model_files import fetch_model
from rollstream.trainer.passes import room_for
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.sharded_model import Purpose, ShardedModel

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


class Learner:
    """The policy, and any critic and frozen models, in the recipe's layout. `step.train` trains it.

    All ranks call every method, in one order and from the thread that built the learner. Only
    rank 0 opens a folder, so the ranks need no disk in common.
    """

    def __init__(self, recipe: Recipe, model_folder: Path, ranks: Ranks) -> None:
        self._recipe, self._ranks = recipe, ranks
        self._models: dict[tuple[Purpose, str], ShardedModel] = {}
        self._leads = ranks.rank == 0
        self.data_parallel_size = ranks.size // recipe.train.parallel.ranks_per_copy
        if recipe.train.zero_stage == 3 and ranks.device.type == "cpu":
            _give_freed_memory_back()
        self.policy = self._load("policy", recipe.model.path, model_folder)
        self._publication = Publication(self.policy.published, self.policy.meta_model)
        self.critic: ShardedModel | None = None
        self._trained = {"": self.policy}
        """By the prefix of their names in a checkpoint."""
        if recipe.critic:
            path = recipe.critic.path
            critic = self._load("critic", path or recipe.model.path, None if path else model_folder)
            self.critic = self._trained["critic."] = critic
        for path in recipe.frozen_in_trainer.values():
            self.frozen(path)
        self.notice = " ".join(dict.fromkeys(filter(None, (m.notice for m in self.models)))) or None
        """A sentence for the user, if a model cannot take the fast path."""

    @property
    def models(self) -> list[ShardedModel]:
        return list(self._models.values())

    def frozen(self, path: str) -> ShardedModel:
        """A reference or a teacher. One that only a logged step's recipe names is loaded now."""
        return self._models.get(("frozen", path)) or self._load("frozen", path)

    def attempt(self, train: Callable[[], T], *, trial: bool) -> T:
        """Runs a step. A failure after which the ranks can go on is raised as `BadBatch`."""
        limits = {model.passes: model.passes.limit for model in self.models}
        before, stands = self._updates(), False
        try:
            result = train()
            stands = not trial
            return result
        except BadBatch as error:
            error.after_update = self._updates() > before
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
        for model in self.models:
            model.passes.abandon()
        gc.collect()  # the broken pass's tensors hang on its traceback
        failure.after_update = self._updates() > before
        raise failure

    def weights(self) -> dict[str, Tensor] | None:
        """On rank 0, the parameters on the CPU, valid until they next change. Elsewhere None."""
        found = {name: self.policy.backend.weight(name) for name in self.policy.published}
        return {name: whole for name, whole in found.items() if whole is not None} or None

    def checksum(self) -> str:
        """On rank 0, the checksum that the weights would be published with."""
        return checksum_of_stream(self._publication.tensors(self.policy.backend.weight))

    def write_version(self, folder: Path, shard_bytes: float = math.inf) -> str:
        """Writes the weights into a new folder. On rank 0 it returns their checksum."""
        return self.begin_writing(folder, shard_bytes)()

    def begin_writing(self, folder: Path, shard_bytes: float) -> Callable[[], str]:
        """Returns a function that ends `write_version`, and may run beside the next step's passes.

        That step's update waits for it. Weights that must be gathered or renamed are written now.
        """
        backend = self.policy.backend
        if backend.is_sharded or self.policy.meta_model:
            checksum = self._write_one_by_one(folder, shard_bytes)
            return lambda: checksum
        if (weights := self.weights()) is None:
            return lambda: ""
        backend.may_change.clear()

        def write() -> str:
            try:
                return write_finite(folder, weights, shard_bytes)
            finally:
                backend.may_change.set()

        return write

    def load_weights(self, tensors: Mapping[str, Tensor], keep_low_bits: bool = False) -> None:
        """Overwrites the weights and their master copies. The optimizer's moments stay.

        With `keep_low_bits`, a master moves no further than it must to round to the new weight.
        """
        policy = self.policy
        policy.backend.assign(fitted(tensors, policy.published, policy.meta_model), keep_low_bits)

    def load_version(self, folder: Path, checksum: str, keep_low_bits: bool = False) -> None:
        """Like `load_weights`, from files whose tensors rank 0 hands to the others one by one."""
        ranks, file = self._ranks, read_tensors(str(folder), checksum) if self._leads else None
        shapes = ranks.broadcast({} if file is None else file.shapes)

        def relay(name: str) -> Tensor:
            return ranks.broadcast(torch.empty(0) if file is None else file[name])

        self.load_weights(LazyTensors(shapes, relay), keep_low_bits)

    def roll_back(self, folder: Path, checksum: str) -> None:
        """Loads an old version, and clears the moments, which would lead straight back."""
        self.load_version(folder, checksum)
        self.clear_moments()

    def clear_moments(self) -> None:
        for model in self._trained.values():
            model.backend.clear_moments()

    def save_checkpoint(self, folder: Path) -> None:
        """Writes weights and optimizer state, in a form that any layout can load."""

        def states() -> Iterator[tuple[str, ParameterState]]:
            for name, (model, own) in self._parameters().items():
                self._ranks.wait_for_all()  # rank 0 may be writing a part
                yield name, model.backend.state_of(own)

        if self._leads:
            scales = {m.purpose: m.loss_scale for m in self._trained.values() if m.loss_scale}
            write_checkpoint(folder, states(), scales)
        else:
            deque(states(), maxlen=0)  # takes part in each gathering
        self._ranks.wait_for_all()

    def load_checkpoint(self, folder: Path) -> None:
        """Restores weights and optimizer state. A failure leaves a new optimizer."""
        parameters = self._parameters()
        try:
            for name, state in _relayed_checkpoint(self._ranks, folder, parameters.keys()):
                model, own = parameters[name]
                model.backend.restore(own, state)
        except RunFailed:
            self.clear_moments()
            raise
        scales = self._ranks.broadcast(read_loss_scales(folder) if self._leads else {})
        for model in self._trained.values():
            model.restore_loss_scale(scales.get(model.purpose))

    def _load(self, purpose: Purpose, path: str, folder: Path | None = None) -> ShardedModel:
        folder = folder or fetch_model(path)
        with room_for(f"the {purpose} model"):
            model = ShardedModel(self._recipe, path, folder, self._ranks, purpose)
        self._models[purpose, path] = model
        return model

    def _updates(self) -> int:
        return sum(model.updates for model in self.models)

    def _parameters(self) -> dict[str, tuple[ShardedModel, str]]:
        """By its name in a checkpoint, each optimized parameter's model and its name there."""
        return {
            prefix + name: (model, name)
            for prefix, model in self._trained.items()
            for name in model.optimized
        }

    def _write_one_by_one(self, folder: Path, shard_bytes: float) -> str:
        tensors = self._publication.tensors(self.policy.backend.weight)
        plan, checksum = self._publication.plan, ""
        try:
            if self._leads:
                checksum = write_stream(folder, plan, map(_finite, tensors), shard_bytes)
        except RollstreamError:
            deque(tensors, maxlen=0)  # or the other ranks would wait for ever
            shutil.rmtree(folder, ignore_errors=True)
            raise
        deque(tensors, maxlen=0)  # the other ranks take part in each gathering
        return checksum


def write_finite(folder: Path, weights: Mapping[str, Tensor], shard_bytes: float = math.inf) -> str:
    """Writes weights and returns their checksum. If one is not finite, nothing is written."""
    return write_tensors(folder, dict(map(_finite, weights.items())), shard_bytes)


def _finite(named: tuple[str, Tensor]) -> tuple[str, Tensor]:
    # A finite gradient can still overflow in the update. One bad number spoils the sum, which is
    # quick to take. In float16 good numbers can spoil it too.
    if not (named[1].sum().isfinite() or named[1].isfinite().all()):
        raise RunFailed(
            f"the update made {named[0]} not finite, so it was not published: lower train.lr"
        )
    return named


def _relayed_checkpoint(
    ranks: Ranks, folder: Path, names: Collection[str]
) -> Iterator[tuple[str, ParameterState]]:
    """Yields on every rank what rank 0 reads. All raise a fault in the files at one parameter."""
    states = read_checkpoint(folder, names) if ranks.rank == 0 else iter(())
    for _ in names:
        name, state, fault = "", ParameterState({}, 0), None
        try:
            name, state = next(states, (name, state))
        except RunFailed as error:
            fault = str(error)
        name, kinds, steps, fault = ranks.broadcast((name, list(state.tensors), state.steps, fault))
        if fault:
            raise RunFailed(fault)
        tensors = {kind: ranks.broadcast(state.tensors.get(kind, torch.empty(0))) for kind in kinds}
        yield name, ParameterState(tensors, steps)


def _give_freed_memory_back() -> None:
    """Makes glibc return freed memory, which other roles keep to spare themselves page faults.

    Gathered weights come and go between lasting tensors, and their holes would add up.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX):
            ctypes.CDLL(None).mallopt(setting, 2**20)
