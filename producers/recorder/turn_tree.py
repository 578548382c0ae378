"""Recorded turns as a tree, in which each holds only what its parent lacks, and their segments."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.conversations import Message, Tool, Turn
from rollstream.schemas.rollouts import Segment


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    turn: Turn
    parent: "Node | None" = None

    def tokens(self) -> NDArray[np.int32]:
        """The whole prompt and the reply."""
        pieces = [np.empty(0, np.int32)]
        node: Node | None = self
        end = self.length
        while node is not None and end:
            start = node.turn.shared_tokens
            pieces.append(node.own_tokens[: max(0, end - start)])
            node, end = node.parent, min(end, start)
        return np.concatenate(pieces[::-1])

    def images(self) -> set[tuple[int, str]]:
        """Each one's place in `tokens`, and its digest."""
        found: set[tuple[int, str]] = set()
        node: Node | None = self
        end = self.length
        while node is not None and end:
            start = node.turn.shared_tokens
            for segment in node.turn.segments:
                own = ((start + each.at, each.digest) for each in segment.images or ())
                found |= {(at, digest) for at, digest in own if at < end}
                start += len(segment.tokens)
            end, node = min(end, node.turn.shared_tokens), node.parent
        return found

    def messages(self) -> list[Message]:
        """The whole history and the reply."""
        pieces = []
        node: Node | None = self
        end = self.turn.shared_messages + len(self.turn.messages) + 1
        while node is not None and end:
            start = node.turn.shared_messages
            pieces.append([*node.turn.messages, node.turn.reply][: max(0, end - start)])
            node, end = node.parent, min(end, start)
        return [message for piece in reversed(pieces) for message in piece]

    def tools(self) -> list[Tool]:
        node = self
        while node.turn.tools is None and node.parent is not None:
            node = node.parent
        return node.turn.tools or []

    @cached_property
    def length(self) -> int:
        return self.turn.shared_tokens + sum(len(each.tokens) for each in self.turn.segments)

    @cached_property
    def own_tokens(self) -> NDArray[np.int32]:
        return np.concatenate([np.empty(0, np.int32), *(s.tokens for s in self.turn.segments)])

    @property
    def sampled(self) -> bool:
        return any(segment.sampled for segment in self.turn.segments)


def stitch(trained: Mapping[Node, float | None]) -> list[Segment]:
    """Joins turns, given in order with their returns, into segments. Other turns are context."""
    cuts = _cuts(trained)
    segments: list[Segment] = []
    ends: dict[tuple[Node, int], int] = {}
    for node in _parents_first(trained):
        if node not in cuts:
            continue
        start = node.turn.shared_tokens
        parent = ends[_holder(node)] if start else -1
        for segment in node.turn.segments:
            end = min(start + len(segment.tokens), max(cuts[node]))
            edges = sorted({start, end} | {cut for cut in cuts[node] if start < cut < end})
            for first, last in pairwise(edges):
                part = segment.part(first - start, last - start)
                fields: dict[str, object] = {"logprobs": None, "allowed": None}
                if node in trained and segment.logprobs is not None:
                    fields = {"turn_return": trained[node], "role": node.turn.role}
                fields["parent"] = None if parent == len(segments) - 1 else parent
                segments.append(part.model_copy(update=fields))
                parent = ends[node, last] = len(segments) - 1
            start = end
    return segments


def newest_that_fit(nodes: Sequence[Node], limit: int) -> list[Node]:
    """The turns whose branches together hold at most `limit` tokens, in their order."""
    reach: dict[Node, int] = {}
    kept = []
    for leaf in reversed(nodes):
        further, node, end = {}, leaf, leaf.length
        while end > reach.get(node, 0):
            further[node] = end
            if node in reach or not node.turn.shared_tokens:
                break
            node, end = _holder(node)
        added = sum(end - reach.get(n, n.turn.shared_tokens) for n, end in further.items())
        if added <= limit:
            reach |= further
            limit -= added
            kept.append(leaf)
    return kept[::-1]


def _cuts(trained: Mapping[Node, object]) -> dict[Node, set[int]]:
    """For each turn whose tokens are needed, the positions at which a segment must end."""
    cuts: dict[Node, set[int]] = defaultdict(set)
    for node in trained:
        end = node.length
        while True:
            known = node in cuts
            cuts[node].add(end)
            if known or not node.turn.shared_tokens:
                break
            node, end = _holder(node)
    return cuts


def _holder(node: Node) -> tuple[Node, int]:
    """The turn that holds the last token which this one shares, and the position after it."""
    end, holder = node.turn.shared_tokens, node.parent
    while holder is not None and holder.turn.shared_tokens >= end:
        holder = holder.parent
    assert holder is not None
    return holder, end


def _parents_first(trained: Mapping[Node, object]) -> list[Node]:
    ordered: dict[Node, None] = {}
    for leaf in trained:
        line: list[Node] = []
        node: Node | None = leaf
        while node is not None and node not in ordered:
            line.append(node)
            node = node.parent
        ordered |= dict.fromkeys(reversed(line))
    return list(ordered)
