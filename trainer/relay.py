"""Rank 0 alone reads files, and hands their tensors on. So the ranks need no disk in common."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch

from rollstream.schemas.errors import RunFailed
from rollstream.store.checkpoints import ParameterState, read_checkpoint
from rollstream.store.tensors import read_tensors
from rollstream.trainer.ranks import Ranks


class RelayedVersion(Mapping[str, torch.Tensor]):
    """Every rank must ask for the same tensors in the same order."""

    def __init__(self, ranks: Ranks, folder: Path, checksum: str) -> None:
        self._ranks = ranks
        self._file = read_tensors(str(folder), checksum) if ranks.rank == 0 else None
        self.shapes = ranks.broadcast({} if self._file is None else self._file.shapes)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._ranks.broadcast(torch.empty(0) if self._file is None else self._file[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def relayed_checkpoint(
    ranks: Ranks, folder: Path, names: Collection[str]
) -> Iterator[tuple[str, ParameterState]]:
    """A fault in the files is raised on every rank, at the same parameter."""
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
