"""Cutting a batch into pieces that fit a token budget."""

from collections.abc import Sequence

from rollstream.model.tree import grow
from rollstream.model.trie import Trie
from rollstream.schemas.rollouts import Trajectory


def cut(trajectories: Sequence[Trajectory], budget: int, unit: int = 1) -> list[list[int]]:
    """Consecutive indices that pack within `budget` tokens.

    Every `unit` trajectories stay together, and go alone if they are longer.
    """
    pieces: list[list[int]] = []
    trie = Trie()
    for first in range(0, len(trajectories), unit):
        together = trajectories[first : first + unit]
        for trajectory in together:
            grow(trie, trajectory)
        if not pieces:
            pieces.append([])
        elif len(trie) > budget:
            pieces.append([])
            trie = Trie()
            for trajectory in together:
                grow(trie, trajectory)
        pieces[-1] += range(first, first + len(together))
    return pieces
