"""What the gateway needs from a dialect."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message, TurnFinish
from rollstream.text.reply_parser import Piece

Json = dict[str, Any]
Event = tuple[str | None, Json | str]
"""A server-sent event's name and data."""


class ResponseWriter(Protocol):
    """One response, as a stream of events or whole."""

    def opening(self) -> Iterable[Event]: ...

    def piece(self, choice: int, piece: Piece) -> Iterable[Event]: ...

    def closing(self, replies: list[ChatReply]) -> Iterable[Event]:
        """Sent only once the turn is on the log."""

    def failure(self, error: ApiError) -> Event: ...

    def whole(self, replies: list[ChatReply]) -> Json: ...


@dataclass(frozen=True)
class Answered:
    """One choice of a provider's response."""

    id: str
    message: Message
    finish: TurnFinish


@dataclass(frozen=True)
class Dialect:
    path: str
    id_prefix: str
    read: Callable[[Json], ChatRequest]
    writer: Callable[[ChatRequest, str, int], ResponseWriter]
    """From the request, the response's id and the prompt's length."""
    error: Callable[[ApiError], Json]
    read_answer: Callable[[Json], list[Answered]]
    assemble: Callable[[list[Json]], Json]
    """A provider's whole response, from its events."""
    is_closing: Callable[[Json], bool]
    """Whether an event tells the client that a reply is complete."""
