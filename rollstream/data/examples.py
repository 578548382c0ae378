"""What a row holds for the objectives that train on the data's own replies."""

from dataclasses import dataclass

from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError


@dataclass(frozen=True)
class Dialogue:
    """Messages as chat templates take them. Each has text in `content`, and the last is a reply."""

    messages: list[Message]
    tools: list[Tool]
    context: int = 0
    """So many leading messages carry no loss. After them, the assistant's do."""
    masked: frozenset[int] = frozenset()
    """The positions of later replies that carry no loss either."""


@dataclass(frozen=True)
class PlainText:
    """No template applies, and the loss covers the completion."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Tokenized:
    ids: list[int]
    trained: list[bool]
    tokenizer: str | None = None
    """The digest of the tokenizer that the ids belong to, if the row names it."""


Example = Dialogue | PlainText | Tokenized


class UnfitRow(InputError):
    """A well-formed row that teaches nothing. It is counted under its reason, and passed over."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
