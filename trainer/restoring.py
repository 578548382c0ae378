"""Loading a version or a checkpoint under any layout.

Each stored byte is read by one rank, and sent only to the ranks that hold it. That goes in rounds,
so that a rank has one parameter or one part in memory at a time.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from rollstream.model.loading import fitted
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store.checkpoints import read_manifest, read_part, unreadable
from rollstream.store.peers import on_each
from rollstream.store.run_files import RunFiles
from rollstream.store.tensors import LazyTensors, TensorFile
from rollstream.store.versions import open_share
from rollstream.trainer.backends.base import WEIGHT, reconciled
from rollstream.trainer.pieces import Box, Holders, Pieces, holders_of, redistribute
from rollstream.trainer.state import KINDS, TrainedState

_Key = tuple[str, str]
"""A parameter's name in a checkpoint, and one of `KINDS`."""


def load_weights(state: TrainedState, tensors: Mapping[str, Tensor], keep_low_bits: bool) -> None:
    """Overwrites the policy's weights with tensors that every rank has whole."""
    policy = state.policy
    wholes = fitted(tensors, policy.published, policy.meta_model)
    policy.backend.may_change.wait()
    put = partial(_put, frozenset(policy.optimized if keep_low_bits else ()))
    for name in policy.published:
        whole = wholes[name]
        for box, piece in policy.backend.pieces(name, WEIGHT).items():
            put(name, piece, whole[box.within(Box.whole(whole.shape))])
    policy.backend.follow_masters()


def load_version(
    state: TrainedState, files: RunFiles, stored: StoredVersion, keep_low_bits: bool
) -> None:
    """Like `load_weights`, from files. If any is damaged, no weight changes."""
    ranks, policy = state.ranks, state.policy
    file = open_share(files, stored, state.shard_plan(files.shard_bytes), ranks)
    version = _SpreadVersion(state, file)
    policy.backend.may_change.wait()
    put = partial(_put, frozenset(policy.optimized if keep_low_bits else ()))
    for names in zip_longest(*version.to_read):
        readers = {name: rank for rank, name in enumerate(names) if name}
        redistribute(
            ranks,
            {name: {Box.whole(policy.published[name].shape): [r]} for name, r in readers.items()},
            state.masters,
            own={name: _whole(tensor) for name, tensor in version.read(readers).items()},
            into={name: policy.backend.pieces(name, WEIGHT) for name in readers},
            dtypes=version.dtypes,
            put=put,
        )
    ranks.wait_for_all()
    policy.backend.follow_masters()


def load_checkpoint(state: TrainedState, files: RunFiles, checkpoint: Checkpoint) -> None:
    """Restores weights and optimizer state. All ranks raise a fault in any file alike."""
    ranks, parameters = state.ranks, state.parameters
    manifest = read_manifest(files, checkpoint, parameters.keys(), ranks)
    wholes = {name: Box.whole(m.published[own].shape) for name, (m, own) in parameters.items()}
    missing = Counter({(name, kind): box.numel for name, box in wholes.items() for kind in KINDS})
    targets = {key: state.masters[key[0]] for key in missing}
    own: dict[_Key, Pieces] = {}

    def read(number: int | None) -> dict[_Key, list[Box]]:
        own.clear()
        blocks = {} if number is None else read_part(files, checkpoint, manifest, number)
        for (name, kind, start), tensor in blocks.items():
            box = Box(start or (0,) * tensor.ndim, tuple(tensor.shape))
            fits = (name, kind) in missing and {*map(len, box)} == {len(wholes[name].shape)}
            if not fits or box.overlap(wholes[name]) != box:
                raise unreadable(checkpoint, "it is another model's")
            own.setdefault((name, kind), {})[box] = tensor.float()
        return {key: list(pieces) for key, pieces in own.items()}

    def pieces(name: str, kind: str) -> Pieces:
        return parameters[name][0].backend.pieces(parameters[name][1], kind)

    for model in state.models:
        model.backend.may_change.wait()
    for numbers in zip_longest(*manifest.to_read(ranks.size)):
        sources = holders_of(on_each(ranks, partial(read, numbers[ranks.rank])))
        into = {key: pieces(*key) for key in sources}
        dtypes = dict.fromkeys(sources, torch.float32)
        redistribute(ranks, sources, targets, own=own, into=into, dtypes=dtypes)
        missing.subtract({key: sum(box.numel for box in boxes) for key, boxes in sources.items()})
    if any(missing.values()):
        raise unreadable(checkpoint, "it is another model's")
    steps = manifest.steps
    for name, (model, own_name) in parameters.items():
        model.backend.set_steps(own_name, steps[name])
    for model in state.models:
        model.restore_loss_scale(manifest.loss_scales.get(model.purpose))


class _SpreadVersion:
    """The parameters of a version of which each rank has some files open.

    A parameter may be joined from stored tensors in several ranks' files, as experts are.
    """

    def __init__(self, state: TrainedState, file: TensorFile) -> None:
        self._ranks, self._file, policy = state.ranks, file, state.policy
        own = {key: (each.shape, each.dtype) for key, each in file.stored.items()}
        self._stored = {
            key: (rank, Box.whole(shape), getattr(torch, dtype.removeprefix("torch.")))
            for rank, theirs in enumerate(self._ranks.gather(own))
            for key, (shape, dtype) in theirs.items()
        }
        self._at_hand: dict[str, Tensor] = {}
        asked: list[str] = []

        def read(key: str) -> Tensor:
            asked.append(key)
            return self._at_hand.pop(key) if key in self._at_hand else self._empty(key, "meta")

        shapes = {key: torch.Size(box.shape) for key, (_, box, _) in self._stored.items()}
        self._joined = fitted(LazyTensors(shapes, read), policy.published, policy.meta_model)
        self._keys: dict[str, list[str]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.to_read: list[list[str]] = [[] for _ in range(self._ranks.size)]
        """By rank, the parameters that begin in its files."""
        for name in policy.published:  # a dry run shows what each is made of
            asked.clear()
            self.dtypes[name] = self._joined[name].dtype
            self._keys[name] = list(asked)
            self.to_read[self._stored[asked[0]][0]].append(name)

    def read(self, readers: Mapping[str, int]) -> dict[str, Tensor]:
        """Gives each of these parameters whole to its rank. It is collective."""
        rank = self._ranks.rank
        sources, targets = dict[str, Holders](), dict[str, Holders]()
        for name, reader in readers.items():
            for key in self._keys[name]:
                holder, box, _ = self._stored[key]
                sources[key] = {box: [holder]}
                targets.setdefault(key, {box: []})[box].append(reader)
        own = {key: self._file[key] for key in sources if key in self._file}
        wanted = [key for name in readers if readers[name] == rank for key in self._keys[name]]
        lacking = {key: self._empty(key, "cpu") for key in wanted if key not in own}
        redistribute(
            self._ranks,
            sources,
            targets,
            own={key: _whole(tensor) for key, tensor in own.items()},
            into={key: _whole(tensor) for key, tensor in lacking.items()},
            dtypes={key: self._stored[key][2] for key in sources},
        )
        self._at_hand = {key: (lacking if key in lacking else own)[key] for key in wanted}
        return {name: self._joined[name] for name in readers if readers[name] == rank}

    def _empty(self, key: str, device: str) -> Tensor:
        _, box, dtype = self._stored[key]
        return torch.empty(box.shape, dtype=dtype, device=device)


def _whole(tensor: Tensor) -> Pieces:
    return {Box.whole(tensor.shape): tensor}


def _put(keeping_low_bits: frozenset[str], name: str, master: Tensor, weight: Tensor) -> None:
    master.copy_(reconciled(master, weight) if name in keeping_low_bits else weight)
