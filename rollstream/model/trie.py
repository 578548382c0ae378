"""A token trie that does Python work for each run of tokens, never for each token."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import shared_token_count

ROOT = -1


class TokenSpan(NamedTuple):
    """Tokens that were added together. Their nodes are `first`, `first + 1` and so on."""

    first: int
    tokens: NDArray[np.int32]
    parent: int
    """The node that the first token follows, which may lie in the middle of another run."""


class Trie:
    """Numbers every distinct prefix, in the order of first appearance."""

    def __init__(self) -> None:
        self.runs: list[TokenSpan] = []
        self._branches: dict[tuple[int, int], TokenSpan] = {}

    def __len__(self) -> int:
        return self.runs[-1].first + len(self.runs[-1].tokens) if self.runs else 0

    def add(self, tokens: NDArray[np.int32], after: int = ROOT) -> NDArray[np.int64]:
        """Returns each token's node, making those that are new."""
        nodes = np.empty(len(tokens), np.int64)
        done = 0
        while done < len(tokens):
            first, known = self._continuation(after, tokens[done:])
            shared = shared_token_count(known, tokens[done:])
            nodes[done : done + shared] = np.arange(first, first + shared)
            done += shared
            after = first + shared - 1
        return nodes

    def run_index(self, node: int) -> int:
        return bisect_right(self.runs, node, key=lambda run: run.first) - 1

    def _continuation(self, after: int, tokens: NDArray[np.int32]) -> tuple[int, NDArray[np.int32]]:
        """The child of `after` that holds `tokens[0]`, and the rest of its run from there."""
        if after != ROOT:
            run = self.runs[self.run_index(after)]
            rest = run.tokens[after + 1 - run.first :]
            if len(rest) and rest[0] == tokens[0]:
                return after + 1, rest
        key = (after, int(tokens[0]))
        if key not in self._branches:
            self._branches[key] = TokenSpan(len(self), tokens, after)
            self.runs.append(self._branches[key])
        return self._branches[key].first, self._branches[key].tokens
