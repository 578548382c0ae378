"""Which rank works on which share of a batch, and what passes between the shares."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import zstandard
from numpy.typing import NDArray

from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample
from rollstream.trainer.ranks import Ranks, _peers_alive

T = TypeVar("T")


@dataclass(frozen=True)
class BatchShares:
    """Ranks that split one copy of the model work on the same share. Every method is collective."""

    ranks: Ranks
    of_ranks: list[int]
    """Each rank's share."""
    held: dict[Span, Sample] = field(default_factory=dict)
    """The samples that this rank has read or been handed, and that a step may ask it for."""

    @classmethod
    def join(cls, ranks: Ranks, own: int) -> Self:
        return cls(ranks, ranks.gather(own))

    @property
    def own(self) -> int:
        return self.of_ranks[self.ranks.rank]

    @property
    def count(self) -> int:
        return max(self.of_ranks) + 1

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum over all shares of a small array, which has one shape and type in all of them."""
        if self.count == 1:
            return values
        is_counted = self.of_ranks.index(self.own) == self.ranks.rank
        result = values.copy() if is_counted else np.zeros_like(values)
        with _peers_alive():
            dist.all_reduce(torch.from_numpy(result), group=self.ranks._messages)
        return result

    def deliver(self, by_share: Mapping[int, T]) -> list[T]:
        """Sends each value straight to that share's ranks. Returns those for this rank's share."""
        ranks, own = self.ranks, self.own
        found = [by_share[own]] if own in by_share else []
        if ranks.size == 1:
            return found
        targets = {
            rank: share
            for rank, share in enumerate(self.of_ranks)
            if share in by_share and rank != ranks.rank
        }
        outgoing = {share: pack_value(by_share[share]) for share in set(targets.values())}
        sizes = ranks.gather({share: len(each) for share, each in outgoing.items()})
        incoming = {
            rank: torch.empty(of_rank[own], dtype=torch.uint8)
            for rank, of_rank in enumerate(sizes)
            if own in of_rank and rank != ranks.rank
        }
        group = ranks._messages
        with _peers_alive():
            transfers = [dist.irecv(each, rank, group) for rank, each in incoming.items()]
            transfers += [dist.isend(outgoing[to], rank, group) for rank, to in targets.items()]
            for transfer in filter(None, transfers):
                transfer.wait()
        return found + [unpack_value(each) for each in incoming.values()]


def pack_value(value: object) -> torch.Tensor:
    data = zstandard.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def unpack_value(data: torch.Tensor) -> Any:
    return pickle.loads(zstandard.decompress(data.numpy().data))  # a rank's own, as in `gather`
