"""Each rank's part in storing versions and checkpoints, on a thread beside the next step.

That step's passes run at once. Its update waits until the rank has copied its share from its
device, or on a CPU, where nothing is copied, until the files are written.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollstream.processes.limits import spare_memory
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Checkpoint, Offer, ShareSource, StoredVersion, TrainerState
from rollstream.store.checkpoints import Block, CheckpointShare, write_checkpoint
from rollstream.store.checksums import combined
from rollstream.store.offers import ShareServer
from rollstream.store.peers import on_each
from rollstream.store.run_files import RunFiles, Sizes
from rollstream.store.shares import VersionShare, checksum_of_shares
from rollstream.store.tensors import digests
from rollstream.store.versions import write_shares
from rollstream.trainer.backends.base import PUBLISHED
from rollstream.trainer.pieces import Box, Pieces, redistribute
from rollstream.trainer.state import KINDS, TrainedState


class Storing(NamedTuple):
    """Each waits for a stage to end on all ranks, and raises the failure of any."""

    written: Callable[[], str]
    """Returns the version's checksum."""
    durable: Callable[[], dict[str, float]]
    """Returns metrics."""


class Saver:
    """All ranks call every method, in one order and from the learner's thread."""

    def __init__(self, state: TrainedState, ranks_on_host: int) -> None:
        self._state, self._ranks_on_host = state, ranks_on_host
        self._peers = state.ranks.in_background()
        self._on_cpu = state.ranks.device.type == "cpu"
        self._shares: ShareServer | None = None
        self._thread = ThreadPoolExecutor(1, "saver")
        self._device = torch.get_device_module(state.ranks.device.type)
        self._stream = self._device.Stream(state.ranks.device)
        """Copies on it do not queue behind the next step's kernels."""

    def begin(
        self,
        files: RunFiles,
        version: StoredVersion | None,
        checkpoint: Checkpoint | None = None,
        place: TrainerState | None = None,
    ) -> Storing:
        """Starts to write the weights and the optimizer's state as they are now, and to send them.

        `place` is what the checkpoint was trained on. The version's checksum is not read.
        """
        peers, shares, parts = self._peers, list[VersionShare](), list[Sizes]()
        with ExitStack() as stack:
            for model in self._state.models:
                model.backend.may_change.wait()
                model.backend.may_change.clear()
                stack.callback(model.backend.may_change.set)
            views = self._weight_views() if version else {}
            share = self._checkpoint_views() if checkpoint else None
            in_place = self._on_cpu or not (share is None or self._has_room_for(share))
            self._stream.wait_stream(self._device.current_stream())
            reading = stack.pop_all()

        def write() -> str:
            nonlocal share
            with reading:
                with self._device.stream(self._stream):
                    weights = self._on_host(views)
                    if not in_place:
                        share = share and _copied_to_host(share)
                        reading.close()
                if version:
                    if peers.rank == 0:
                        files.free_cache_for(version.version)
                    shares.extend(self._write_version(files, version.uri, weights))
                if checkpoint and share:
                    parts.extend(write_checkpoint(files, checkpoint.uri, share, place, peers))
                    share = None  # frees the copy before the upload
            return checksum_of_shares(shares)

        def send() -> dict[str, float]:
            written.result()
            metrics = files.send_version(version, shares, peers) if version else {}
            if checkpoint:
                files.send_checkpoint(checkpoint, parts, peers)
            files.release()
            return metrics

        written = self._thread.submit(write)
        written.add_done_callback(_log_unexpected)
        durable = self._thread.submit(send)
        if checkpoint and not self._on_cpu:
            wait([written] if in_place else [])
            self._state.ranks.wait_for_all()
        return Storing(written.result, durable.result)

    def offer(self, server: ShareServer | None) -> Offer | None:
        """Has each rank's server keep its share of later versions, if every rank has one."""
        state, source = self._state, None
        if server:
            (own,) = state.shard_plan(math.inf).shards[state.ranks.rank].values() or [[]]
            size = sum(state.publication.plan[name].nbytes for name in own)
            host, port = server.socket.getsockname()
            source = ShareSource(host=host, port=port, size=size)
        sources = list(filter(None, state.ranks.gather(source)))
        if server is None or len(sources) < state.ranks.size:
            return None
        self._shares = server
        return Offer(key=server.key, ranks=sources)

    def begin_repair(self, files: RunFiles, stored: StoredVersion) -> Callable[[], bool]:
        """Starts to store a version whole again from the ranks' own copies, if they have them."""
        return self._thread.submit(files.repair, stored, self._peers).result

    def rewrite(self, files: RunFiles, stored: StoredVersion, draft_uri: str) -> None:
        """Puts the weights in the place of a committed version's files."""
        weights = self._on_host(self._weight_views())

        def write() -> None:
            shares = self._write_version(files, draft_uri, weights)
            files.replace(stored, files.draft(draft_uri), shares, self._peers)

        self._thread.submit(write).result()

    def checksum(self) -> str:
        """The checksum that the weights would be published with."""
        weights = self._on_host(self._weight_views())

        def hash_own() -> str:
            return combined(*self._peers.gather(digests(self._own_tensors(weights))))

        return self._thread.submit(hash_own).result()

    def _weight_views(self) -> dict[str, Pieces]:
        """This rank's pieces of the policy, but for those that their owner has."""
        state, views = self._state, {}
        for name, holders in state.published.items():
            owner = state.owners[name]
            views[name] = {
                box: piece
                for box, piece in state.policy.backend.pieces(name, PUBLISHED).items()
                if owner == self._peers.rank or owner not in holders[box]
            }
        return views

    def _on_host(self, views: dict[str, Pieces]) -> dict[str, Pieces]:
        like, copy = self._state.policy.published, not self._on_cpu
        return {
            name: {box: each.to("cpu", like[name].dtype, copy=copy) for box, each in own.items()}
            for name, own in views.items()
        }

    def _write_version(
        self, files: RunFiles, uri: str, weights: dict[str, Pieces]
    ) -> list[VersionShare]:
        plan = self._state.shard_plan(files.shard_bytes)
        tensors = self._own_tensors(weights)
        shares = write_shares(files, uri, plan, tensors, self._peers)
        if self._shares:
            on_each(self._peers, partial(self._shares.keep, uri, tensors))
        return shares

    def _own_tensors(self, weights: dict[str, Pieces]) -> dict[str, Tensor]:
        """Brings each parameter to its owner, and returns this rank's. Empties `weights`."""
        state, like = self._state, self._state.policy.published
        boxes = {name: Box.whole(tensor.shape) for name, tensor in like.items()}
        wholes, into = dict[str, Tensor](), dict[str, Pieces]()
        for name, box in boxes.items():
            if state.owners[name] != self._peers.rank:
                continue
            if box in weights[name]:
                wholes[name] = weights[name][box]
            else:
                wholes[name] = torch.empty(box.shape, dtype=like[name].dtype)
                into[name] = {box: wholes[name]}
        targets = {name: {box: [state.owners[name]]} for name, box in boxes.items()}
        dtypes = {name: tensor.dtype for name, tensor in like.items()}
        redistribute(self._peers, state.published, targets, own=weights, into=into, dtypes=dtypes)
        weights.clear()
        return dict(state.publication.tensors(lambda name: wholes.pop(name, None)))

    def _checkpoint_views(self) -> CheckpointShare:
        state, blocks = self._state, {}
        everywhere = [(name, box) for name in state.parameters for box in state.masters[name]]
        loads: Counter[int] = Counter()
        for name, box in sorted(everywhere, key=lambda each: -each[1].numel):
            writer = min(state.masters[name][box], key=loads.__getitem__)
            loads[writer] += box.numel
            if writer == self._peers.rank:
                model, own = state.parameters[name]
                start = () if box.shape == model.published[own].shape else box.start
                for kind in KINDS:
                    blocks[Block(name, kind, start)] = model.backend.pieces(own, kind)[box]
        steps = {name: model.backend.steps(own) for name, (model, own) in state.parameters.items()}
        scales = {model.purpose: model.loss_scale for model in state.models if model.loss_scale}
        return CheckpointShare(blocks, steps, scales)

    def _has_room_for(self, share: CheckpointShare) -> bool:
        size = sum(each.nbytes for each in share.blocks.values())
        return size * self._ranks_on_host <= spare_memory()


def _copied_to_host(share: CheckpointShare) -> CheckpointShare:
    blocks = {block: each.to("cpu", copy=True) for block, each in share.blocks.items()}
    return share._replace(blocks=blocks)


def _log_unexpected(job: Future[Any]) -> None:
    """Only rank 0 asks for a result, and it hears only of the failures that ranks agree on."""
    if (error := job.exception()) and not isinstance(error, RollstreamError):
        logging.getLogger("trainer").error("cannot write this rank's share", exc_info=error)
