"""A request for a reply, and the reply, whichever dialect they travel in."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message, Tool, TurnFinish
from rollstream.text.reply_parser import Piece, ToolCall

INSTRUCTIONS = "instructions"
"""The `name` of the system message that holds a Responses request's instructions."""

_MAX_PASSED_OVER = 16


class Declared(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str | None = None


class NotedImage(NamedTuple):
    param: str
    kind: str
    url: str


@dataclass
class ChatRequest:
    model: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    declared: dict[str, Declared] = field(default_factory=dict)
    """By the name that the model sees."""
    hosted_tools: set[str] = field(default_factory=set)
    """The types of those that only a provider can run."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None
    """With `required`, the ones to choose from."""
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    prefilled: bool = False
    """The last message is the beginning of the reply."""
    documents: list[str | list[int]] = field(default_factory=list)
    """Texts or token ids to continue with no template. Each becomes a request of its own."""
    prompt_tokens: list[int] | None = None
    """The ids of such a request's one message, if the client gave those."""
    noted_images: dict[str, NotedImage] = field(default_factory=dict)
    """By what stands for each in the messages, until they are settled."""
    images: dict[str, bytes] = field(default_factory=dict)
    """By digest."""

    n: int = 1
    max_tokens: int | None = None
    max_total_tokens: int | None = None
    """For prompt and reply together."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    top_logprobs: int | None = None
    """If set, the text comes with its log-probs, and this many alternatives for each token."""

    size: int = 0
    """Of the body, in bytes."""
    stream: bool = False
    store: bool = True
    name: str | None = None
    user: str | None = None
    role: str | None = None
    """Which of several agents calls."""
    previous: str | None = None
    """The response whose history comes before `messages`."""
    resumes: bool = False
    """The history of the conversation `name` comes before `messages`."""
    names_stored_items: bool = False

    echo: dict[str, Any] = field(default_factory=dict)
    """What the dialect needs again for its answer."""
    refusals: list[ApiError] = field(default_factory=list)
    """What the policy cannot do. A provider that is forwarded to may."""
    notices: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """Notices that hold a name which the client chose."""

    def refuse(self, param: str, why: str) -> None:
        self.refusals.append(
            ApiError(400, f"{param}: {why}", code="unsupported_parameter", param=param)
        )

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def pass_over(self, notice: str) -> None:
        if notice not in self.passed_over and len(self.passed_over) < _MAX_PASSED_OVER:
            self.passed_over.append(notice)

    def pass_over_tool(self, kind: str) -> None:
        self.hosted_tools.add(kind)
        self.pass_over(f"the hosted tool {safe_name(kind)} is not offered to the model")


def safe_name(name: str) -> str:
    """A client's word, fit for a header and a terminal."""
    return re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII)


@dataclass(frozen=True)
class ChatReply:
    pieces: list[Piece]
    finish: TurnFinish
    stop_string: str | None
    tokens: int
    reasoning_tokens: int

    @property
    def calls(self) -> list[ToolCall]:
        return [piece for piece in self.pieces if isinstance(piece, ToolCall)]
