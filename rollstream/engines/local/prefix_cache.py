"""Keys and values of earlier prompts and replies, kept for requests that begin alike."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms.prefixes import shared_token_count


@dataclass(frozen=True, eq=False)
class _Piece:
    tokens: NDArray[np.int32]
    states: Tensor


# The piece before, how many of its tokens come before, and the first token after them.
_Branch = tuple[_Piece | None, int, int]


class PrefixCache:
    """A tree of pieces, so a shared prefix is stored once. Token positions lie along axis -2."""

    def __init__(self) -> None:
        # Least recently used first. A piece always precedes its parent, so leaves go first.
        self._pieces: OrderedDict[_Branch, _Piece] = OrderedDict()
        self._size = 0

    def restore(self, tokens: NDArray[np.int32], into: Tensor) -> int:
        """Copies the states of the longest known prefix, and returns its length."""
        start = 0
        path = self._walk(tokens)
        for branch, length in path:
            into.narrow(-2, start, length).copy_(self._pieces[branch].states.narrow(-2, 0, length))
            start += length
        self._touch(path)
        return start

    def keep(self, tokens: NDArray[np.int32], states: Tensor, limit: int) -> None:
        """Stores what is new, then forgets until at most `limit` tokens are held."""
        path = self._walk(tokens)
        known = sum(length for _, length in path)
        if new := len(tokens) - known:
            parent, offset = (self._pieces[path[-1][0]], path[-1][1]) if path else (None, 0)
            piece = _Piece(tokens[known:].copy(), states.narrow(-2, known, new).clone())
            self._pieces[parent, offset, int(tokens[known])] = piece
            self._size += new
        self._touch(path)
        while self._size > limit:
            self._size -= len(self._pieces.popitem(last=False)[1].tokens)

    def _walk(self, tokens: NDArray[np.int32]) -> list[tuple[_Branch, int]]:
        """The pieces along the longest known prefix, each with how many of its tokens match."""
        path: list[tuple[_Branch, int]] = []
        piece, length = None, 0
        while len(tokens) and (branch := (piece, length, int(tokens[0]))) in self._pieces:
            piece = self._pieces[branch]
            length = shared_token_count(piece.tokens, tokens)
            path.append((branch, length))
            tokens = tokens[length:]
        return path

    def _touch(self, path: list[tuple[_Branch, int]]) -> None:
        for branch, _ in reversed(path):
            self._pieces.move_to_end(branch)
