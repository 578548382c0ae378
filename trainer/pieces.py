"""Tensors in pieces, and moving them from the ranks that have them to the ranks that want them.

Under every layout a rank holds rectangular blocks of each tensor. Two ranks' blocks are either the
same or apart.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rollstream.trainer.ranks import Ranks

K = TypeVar("K", bound=Hashable)


class Box(NamedTuple):
    """Where a piece lies in its tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        start, shape = [], []
        for first, size, other_first, other_size in zip(*self, *other, strict=True):
            start.append(max(first, other_first))
            shape.append(min(first + size, other_first + other_size) - start[-1])
            if shape[-1] <= 0:
                return None
        return Box(tuple(start), tuple(shape))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a piece that lies at `outer`."""
        sides = zip(*self, outer.start, strict=True)
        return tuple(slice(first - origin, first - origin + size) for first, size, origin in sides)


Pieces = dict[Box, Tensor]
"""What one rank has of a tensor."""
Holders = dict[Box, list[int]]
"""The ranks that have each piece of a tensor."""


def flat_pieces(shape: Sequence[int], first: int, flat: Tensor) -> Pieces:
    """Views of `flat`, which is the flattened tensor from `first` on, and perhaps padding."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    pieces, at, end = {}, first, min(first + len(flat), math.prod(shape))
    while at < end:
        start = tuple(at // stride % size for stride, size in zip(strides, shape, strict=True))
        box = Box(start, ())
        for axis, stride in enumerate(strides):
            if at % stride == 0 and (count := min((end - at) // stride, shape[axis] - start[axis])):
                box = Box(start, (*[1] * axis, count, *shape[axis + 1 :]))
                break
        pieces[box] = flat[at - first : at - first + box.numel].view(box.shape)
        at += box.numel
    return pieces


def holders_of(by_rank: Sequence[Mapping[K, Collection[Box]]]) -> dict[K, Holders]:
    holders: dict[K, Holders] = {}
    for rank, own in enumerate(by_rank):
        for key, boxes in own.items():
            of_key = holders.setdefault(key, {})
            for box in boxes:
                of_key.setdefault(box, []).append(rank)
    return holders


def balanced(sizes: Mapping[K, int], ranks: int) -> dict[K, int]:
    """Gives each item a rank: the largest first, each to the rank that has the least."""
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        load, owners[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], owners[key]))
    return owners


def redistribute(
    ranks: Ranks,
    sources: Mapping[K, Holders],
    targets: Mapping[K, Holders],
    *,
    own: Mapping[K, Pieces],
    into: Mapping[K, Pieces],
    dtypes: Mapping[K, torch.dtype],
    put: Callable[[K, Tensor, Tensor], object] | None = None,
) -> None:
    """Fills the pieces in `into` from those that ranks `own`, for each key of `sources`.

    All ranks give the same `sources`, `targets` and `dtypes`. Only what a rank lacks is sent, and
    only to it. `put` takes a key, a target and its new values, in place of a plain copy.
    """
    sends: dict[int, list[tuple[Any, Tensor]]] = defaultdict(list)
    receives: dict[int, list[tuple[Any, Tensor]]] = defaultdict(list)
    copies: list[tuple[K, Tensor, Tensor]] = []
    for number, (key, holders) in enumerate(sources.items()):
        for box, piece in own.get(key, {}).items():
            for wanted, takers in targets[key].items():
                theirs = [r for r in takers if _sender(holders[box], r) == ranks.rank != r]
                if theirs and (part := box.overlap(wanted)):
                    values = piece[part.within(box)].cpu().contiguous()
                    for taker in theirs:
                        sends[taker].append(((number, part), values))
        for wanted, piece in into.get(key, {}).items():
            for box, givers in holders.items():
                if part := box.overlap(wanted):
                    values = target = piece[part.within(wanted)]
                    if (giver := _sender(givers, ranks.rank)) == ranks.rank:
                        values = own[key][box][part.within(box)]
                    else:
                        fits = target.is_cpu and target.is_contiguous()
                        if put or not fits or target.dtype != dtypes[key]:
                            values = torch.empty(part.shape, dtype=dtypes[key])
                        receives[giver].append(((number, part), values))
                    if values is not target:
                        copies.append((key, target, values))
    ranks.exchange(_in_order(sends), _in_order(receives))
    for key, target, values in copies:
        if put:
            put(key, target, values)
        else:
            target.copy_(values)


def _sender(holders: list[int], taker: int) -> int:
    return taker if taker in holders else holders[taker % len(holders)]


def _in_order(messages: Mapping[int, list[tuple[Any, Tensor]]]) -> dict[int, list[Tensor]]:
    return {
        rank: [tensor for _, tensor in sorted(each, key=lambda message: message[0])]
        for rank, each in messages.items()
    }
