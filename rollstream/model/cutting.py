"""Cutting a batch into pieces that fit a token budget."""

from collections.abc import Sequence

from rollstream.model.tree import grow
from rollstream.model.trie import Trie
from rollstream.schemas.rollouts import Trajectory


def cut(trajectories: Sequence[Trajectory], budget: int) -> list[list[int]]:
    """Consecutive indices that pack within `budget` tokens. A longer trajectory goes alone."""
    pieces: list[list[int]] = []
    trie = Trie()
    for index, trajectory in enumerate(trajectories):
        grow(trie, trajectory)
        if not pieces:
            pieces.append([])
        elif len(trie) > budget:
            pieces.append([])
            trie = Trie()
            grow(trie, trajectory)
        pieces[-1].append(index)
    return pieces
