"""A recorded turn, linked to the one that holds the rest of its tokens and messages."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.conversations import Message, Tool, Turn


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
