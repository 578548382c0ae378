"""What the gateway needs from a dialect, and a base for those whose replies are blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest, Json
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message
from rollstream.text.reply_parser import Piece, Reasoning, Text
from rollstream.text.tool_calls import ToolCall

Event = tuple[str | None, Json | str]
"""A server-sent event's name and data."""


class ResponseWriter(Protocol):
    """One response, as a stream of events or whole."""

    def opening(self) -> Iterable[Event]: ...

    def piece(self, choice: int, piece: Piece) -> Iterable[Event]: ...

    def closing(self, replies: list[ChatReply]) -> Iterable[Event]:
        """The last events, which are sent only once the turn is on the log."""

    def failure(self, error: ApiError) -> Event: ...

    def whole(self, replies: list[ChatReply]) -> Json: ...


@dataclass(frozen=True)
class Dialect:
    path: str
    id_prefix: str
    read: Callable[[Json], ChatRequest]
    writer: Callable[[ChatRequest, str, int], ResponseWriter]
    """From the request, the response's id and the prompt's length."""
    error: Callable[[ApiError], Json]
    read_answer: Callable[[Json], Iterable[tuple[Message, bool]]]
    """Each choice of a provider's response, and whether it was cut off."""
    assemble: Callable[[list[Json]], Json]
    """A provider's whole response, from its events."""
    is_closing: Callable[[Json], bool]
    """Whether an event tells the client that a reply is complete."""


@dataclass
class ContentBlock:
    index: int
    first: Piece
    parts: list[Text | Reasoning]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)


class BlockWriter(ABC):
    """Joins pieces into blocks, for the dialects whose replies are a list of them."""

    # A block ends when the next begins, so the last one ends only once the turn is recorded.

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []

    def piece(self, choice: int, piece: Piece) -> Iterator[Event]:
        last = self.blocks[-1] if self.blocks else None
        if last is None or isinstance(piece, ToolCall) or type(piece) is not type(last.first):
            if last:
                yield from self.block_end(last)
            self.blocks.append(last := ContentBlock(len(self.blocks), piece, []))
            yield from self.block_start(last)
        if not isinstance(piece, ToolCall):
            last.parts.append(piece)
        yield from self.block_delta(last, piece)

    def end_blocks(self) -> Iterator[Event]:
        # Without a block of its own, an empty answer would vanish from the client's history.
        if all(isinstance(block.first, Reasoning) for block in self.blocks):
            yield from self.piece(0, Text(""))
        yield from self.block_end(self.blocks[-1])

    def take_whole(self, reply: ChatReply) -> None:
        for piece in reply.pieces:
            list(self.piece(0, piece))
        list(self.end_blocks())

    @abstractmethod
    def block_start(self, block: ContentBlock) -> Iterator[Event]: ...

    @abstractmethod
    def block_delta(self, block: ContentBlock, piece: Piece) -> Iterator[Event]: ...

    @abstractmethod
    def block_end(self, block: ContentBlock) -> Iterator[Event]: ...
