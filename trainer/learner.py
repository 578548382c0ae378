"""What one rank holds: its share of each model and optimizer, and their way to and from files."""

import ctypes
import gc
import logging
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from rollstream.log.addresses import own_address
from rollstream.schemas.errors import (
    BadBatch,
    InputError,
    RunFailed,
    WeightsUnreadable,
    out_of_memory,
)
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Checkpoint, Offer, StoredVersion, TrainerState
from rollstream.store.checkpoints import CheckpointUnreadable
from rollstream.store.checksums import SERIAL, TREE
from rollstream.store.offers import ShareServer
from rollstream.store.run_files import RunFiles
from rollstream.store.tensors import checksum_of_stream
from rollstream.store.versions import open_share
from rollstream.text.model_files import fetch_model
from rollstream.trainer import restoring
from rollstream.trainer.passes import room_for
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.saving import Saver, Storing
from rollstream.trainer.sharded_model import Purpose, ShardedModel
from rollstream.trainer.state import TrainedState

T = TypeVar("T")

_MOST_FOLLOWERS = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


class Learner:
    """The policy, and any critic and frozen models, in the recipe's layout. `step.train` trains it.

    All ranks call every method, in one order and from the thread that built the learner. Each
    reads and writes its own share of the files, and a fault in any is raised on all.
    """

    def __init__(self, recipe: Recipe, model_folder: Path, ranks: Ranks) -> None:
        self._recipe, self._ranks = recipe, ranks
        self._models: dict[tuple[Purpose, str], ShardedModel] = {}
        self.data_parallel_size = ranks.size // recipe.train.parallel.ranks_per_copy
        if recipe.train.zero_stage == 3 and ranks.device.type == "cpu":
            _give_freed_memory_back()
        self.policy = self._load("policy", recipe.model.path, model_folder)
        self.critic: ShardedModel | None = None
        trained = {"": self.policy}
        if recipe.critic:
            path = recipe.critic.path
            critic = self._load("critic", path or recipe.model.path, None if path else model_folder)
            self.critic = trained["critic."] = critic
        self._state = TrainedState(trained, ranks)
        self._saver = Saver(self._state, max(1, ranks.size // recipe.train.nodes))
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

    def checksum(self, like: str = TREE) -> str:
        """On rank 0, the checksum that the weights would have, by the scheme of `like`."""
        if like.startswith(SERIAL):
            tensors = self._state.publication.tensors(self.policy.backend.weight)
            return checksum_of_stream(tensors, like)
        return self._saver.checksum()

    def begin_storing(
        self,
        files: RunFiles,
        version: StoredVersion | None,
        checkpoint: Checkpoint | None = None,
        place: TrainerState | None = None,
    ) -> Storing:
        """Starts to store a version, a checkpoint or both, beside the next step."""
        return self._saver.begin(files, version, checkpoint, place)

    def offer_shares(self, bootstrap: str, key: str) -> Offer | None:
        """From now on, each rank serves its share of the versions that it stores."""
        # A follower that is sent away takes the store's deltas, which cost the ranks nothing.
        is_limited = self._recipe.store.uri and self._ranks.rank == 0
        try:
            server = ShareServer(
                own_address(bootstrap), key, _MOST_FOLLOWERS if is_limited else None
            )
        except (InputError, OSError) as error:
            logging.getLogger("trainer").warning("servers get their weights from files: %s", error)
            server = None
        return self._saver.offer(server)

    def begin_repair(self, files: RunFiles, stored: StoredVersion) -> Callable[[], bool]:
        return self._saver.begin_repair(files, stored)

    def rewrite_if_damaged(self, files: RunFiles, stored: StoredVersion, draft_uri: str) -> bool:
        """Verifies the files of the weights' own version, and writes them again if need be."""
        try:
            open_share(files, stored, self._state.shard_plan(files.shard_bytes), self._ranks)
        except WeightsUnreadable:
            self._saver.rewrite(files, stored, draft_uri)
            return True
        return False

    def load_weights(self, tensors: Mapping[str, Tensor], keep_low_bits: bool = False) -> None:
        """Overwrites the weights and their master copies. The optimizer's moments stay.

        With `keep_low_bits`, a master moves no further than it must to round to the new weight.
        """
        restoring.load_weights(self._state, tensors, keep_low_bits)

    def load_version(
        self, files: RunFiles, stored: StoredVersion, keep_low_bits: bool = False
    ) -> None:
        """Like `load_weights`, from files. If it raises WeightsUnreadable, nothing has changed."""
        restoring.load_version(self._state, files, stored, keep_low_bits)

    def roll_back(self, files: RunFiles, stored: StoredVersion) -> None:
        """Loads an old version, and clears the moments, which would lead straight back."""
        self.load_version(files, stored)
        self.clear_moments()

    def clear_moments(self) -> None:
        for model in self._state.models:
            model.backend.clear_moments()

    def load_checkpoint(self, files: RunFiles, checkpoint: Checkpoint) -> None:
        """Restores weights and optimizer state. CheckpointUnreadable leaves a new optimizer."""
        try:
            restoring.load_checkpoint(self._state, files, checkpoint)
        except CheckpointUnreadable:
            self.clear_moments()
            self._follow_masters()
            raise
        self._follow_masters()

    def _follow_masters(self) -> None:
        self._ranks.wait_for_all()
        for model in self._state.models:
            model.backend.follow_masters()

    def _load(self, purpose: Purpose, path: str, folder: Path | None = None) -> ShardedModel:
        folder = folder or fetch_model(path)
        with room_for(f"the {purpose} model"):
            model = ShardedModel(self._recipe, path, folder, self._ranks, purpose)
        self._models[purpose, path] = model
        return model

    def _updates(self) -> int:
        return sum(model.updates for model in self.models)


def _give_freed_memory_back() -> None:
    """Makes glibc return freed memory, which other roles keep to spare themselves page faults.

    Gathered weights come and go between lasting tensors, and their holes would add up.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX):
            ctypes.CDLL(None).mallopt(setting, 2**20)
