"""Packing trajectories into one row, with every shared prefix held once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rollstream.model.trie import ROOT, Trie
from rollstream.schemas.rollouts import Trajectory

_Number = TypeVar("_Number", bound=np.generic)


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so node q attends to node k when `k <= q < subtree_ends[k]`.

    The replies `x y` and `x z w` to the prompt `a b` pack as `a b x z`: a last token predicts
    nothing. The targets `x y x z w` then have the predictors `1 2 1 2 3`.
    """

    tokens: NDArray[np.int32]
    positions: NDArray[np.int64]
    subtree_ends: NDArray[np.int64]

    # One entry for each sampled token, in the order of `sampled_logprobs`.
    predictors: NDArray[np.int64]
    targets: NDArray[np.int32]
    temperatures: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.tokens)


def pack(trajectories: Sequence[Trajectory]) -> PrefixTree:
    trie = Trie()
    predictors = _join((nodes for t in trajectories for nodes in grow(trie, t)), np.int64)
    places, depths, sizes = _depth_first(trie)
    order = np.argsort(places)
    sampled = [segment for t in trajectories for segment in t.segments if segment.sampled]
    return PrefixTree(
        tokens=_join((run.tokens for run in trie.runs), np.int32)[order],
        positions=depths[order],
        subtree_ends=(places + sizes)[order],
        predictors=places[predictors],
        targets=_join((segment.tokens for segment in sampled), np.int32),
        temperatures=_join(
            (np.full(len(s.tokens), s.temperature, np.float32) for s in sampled), np.float32
        ),
    )


def packed_size(trajectories: Sequence[Trajectory]) -> int:
    """`len(pack(...))`, at a quarter of the cost."""
    trie = Trie()
    for trajectory in trajectories:
        grow(trie, trajectory)
    return len(trie)


def with_filler(tree: PrefixTree) -> PrefixTree:
    """One token that predicts nothing, so that a rank with no work still runs both passes."""
    if len(tree):
        return tree
    zero = np.zeros(1, np.int64)
    return replace(tree, tokens=zero.astype(np.int32), positions=zero, subtree_ends=zero + 1)


def grow(trie: Trie, trajectory: Trajectory) -> list[NDArray[np.int64]]:
    """Adds what the sampled tokens depend on, and returns each sampled segment's predictors."""
    segments, parents = trajectory.segments, trajectory.parents()
    precedes_sample = [False] * len(segments)
    for index in reversed(range(len(segments))):
        if parents[index] != ROOT and (segments[index].sampled or precedes_sample[index]):
            precedes_sample[parents[index]] = True

    last_nodes = {ROOT: ROOT}
    predictors = []
    for index, segment in enumerate(segments):
        if not (segment.sampled or precedes_sample[index]):
            continue
        after = last_nodes[parents[index]]
        nodes = trie.add(segment.tokens if precedes_sample[index] else segment.tokens[:-1], after)
        if precedes_sample[index]:
            last_nodes[index] = int(nodes[-1])
        if segment.sampled:
            predictors.append(np.append(after, nodes[: len(segment.tokens) - 1]))
    return predictors


def _depth_first(trie: Trie) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each trie node's place in depth-first order, its depth and the size of its subtree."""
    sizes = np.ones(len(trie), np.int64)
    for first, tokens, parent in reversed(trie.runs):
        run_sizes = sizes[first : first + len(tokens)]
        run_sizes[:] = run_sizes[::-1].cumsum()[::-1]
        if parent != ROOT:
            sizes[parent] += run_sizes[0]

    # A run stays in one piece, and a node's branches fill its subtree's span from the end.
    places, depths = np.empty_like(sizes), np.empty_like(sizes)
    free_until = {ROOT: len(trie)}
    for first, tokens, parent in trie.runs:
        if parent not in free_until:
            free_until[parent] = places[parent] + sizes[parent]
        free_until[parent] -= sizes[first]
        steps = np.arange(len(tokens))
        places[first + steps] = free_until[parent] + steps
        depths[first + steps] = steps if parent == ROOT else depths[parent] + 1 + steps
    return places, depths, sizes


def _join(arrays: Iterable[NDArray[_Number]], dtype: type[_Number]) -> NDArray[_Number]:
    return np.concatenate([np.empty(0, dtype), *arrays])
