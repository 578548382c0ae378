"""What one forward pass feeds to the model: each distinct prefix once, in one flat line."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import shared_token_count
from rollstream.model.trie import Trie


class Prefill(NamedTuple):
    """Tokens of one row, from position `start` on, that lie at `place` in the line."""

    row: int
    start: int
    place: slice


class Plan:
    """Rows are added in order: first all that decode, then those that join."""

    def __init__(self) -> None:
        self.size = 0
        self.tokens: list[NDArray[np.int32]] = []
        self.positions: list[NDArray[np.int64]] = []
        self.decode_lengths: list[int] = []
        self.prefills: list[Prefill] = []
        self.sources: list[NDArray[np.int64]] = []
        """For each row, where the line holds its last tokens: those that have no keys yet."""
        self.starts: list[int] = []
        """For each row, the position of the first of those tokens."""

        self._trunk: NDArray[np.int32] | None = None
        self._decoded: dict[bytes, NDArray[np.int64]] = {}
        self._trie = Trie()
        self._node_places = np.empty(0, np.int64)

    @property
    def trunk(self) -> int:
        """How many tokens all decoding rows begin with."""
        return 0 if self._trunk is None else len(self._trunk)

    def decode(self, tokens: NDArray[np.int32]) -> None:
        """Adds a row that lacks only its last token. Replies that are still alike share it."""
        key = tokens.tobytes()
        if key not in self._decoded:
            self._decoded[key] = self._feed(tokens, len(tokens) - 1)
            trunk = tokens[:-1] if self._trunk is None else self._trunk
            self._trunk = trunk[: shared_token_count(trunk, tokens[:-1])]
        self.decode_lengths.append(len(tokens))
        self.sources.append(self._decoded[key])
        self.starts.append(len(tokens) - 1)

    def join(self, tokens: NDArray[np.int32], cached: int) -> None:
        """Adds a row that lacks all after `cached`, and shares what other joining rows feed."""
        nodes = self._trie.add(tokens)[cached:]
        unseen = len(self._trie) - len(self._node_places)
        self._node_places = np.append(self._node_places, np.full(unseen, -1))
        places = self._node_places[nodes]
        if len(unfed := np.flatnonzero(places < 0)):
            shared = int(unfed[0])
            place = slice(self.size, self.size + len(nodes) - shared)
            self.prefills.append(Prefill(len(self.sources), cached + shared, place))
            places[shared:] = self._feed(tokens, cached + shared)
            self._node_places[nodes] = places
        self.sources.append(places)
        self.starts.append(cached)

    def _feed(self, tokens: NDArray[np.int32], start: int) -> NDArray[np.int64]:
        self.tokens.append(tokens[start:])
        self.positions.append(np.arange(start, len(tokens)))
        first, self.size = self.size, self.size + len(tokens) - start
        return np.arange(first, self.size)
