"""A request for a reply, and the reply, whichever dialect they travel in."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message, Tool, TurnFinish
from rollstream.schemas.errors import one_line
from rollstream.text.reply_parser import Piece
from rollstream.text.tool_calls import ToolCall

INSTRUCTIONS = "instructions"
"""The `name` of the system message that holds a Responses request's instructions."""

_MAX_HINTS = 16
# Claude Code changes it on every call, so no two prompts would begin alike.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)

Json = dict[str, Any]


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
    """What a client asks for. A dialect fills it in from a body."""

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
    schema: Json | None = None
    variables: Json = field(default_factory=dict)
    """For the chat template."""
    prefilled: bool = False
    """The last message is the beginning of the reply."""
    documents: list[str | list[int]] = field(default_factory=list)
    """Texts or token ids to continue with no template. Each becomes a request of its own."""
    prompt_tokens: list[int] | None = None
    """The ids of such a request's one message, if the client gave those."""
    noted_images: dict[str, NotedImage] = field(default_factory=dict)
    """By what stands for each in the messages, until they are decoded."""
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

    echo: Json = field(default_factory=dict)
    """What the dialect needs again for its answer."""
    refusals: list[ApiError] = field(default_factory=list)
    """What the policy cannot do. A provider that is forwarded to may."""
    notices: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    """Notices that hold a name which the client chose."""

    def refuse(self, param: str, why: str) -> None:
        error = ApiError(400, f"{param}: {why}", code="unsupported_parameter", param=param)
        self.refusals.append(error)

    def refuse_part(self, param: str, kind: str) -> str:
        """Refuses content that is no text. Returns what stands for it in a forwarded record."""
        kind = one_line(kind, 60)
        self.refuse(param, f"only text is supported, not {kind}")
        return f"[{kind}]"

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def hint(self, text: str) -> None:
        if text not in self.hints and len(self.hints) < _MAX_HINTS:
            self.hints.append(text)

    def note_image(self, param: str, kind: str, url: object) -> str:
        """Keeps an image for later decoding, and returns what stands for it in the text."""
        self.noted_images[key := secrets.token_hex(16)] = NotedImage(param, kind, str(url))
        return f"{EDGE}{key}{EDGE}"

    def set_thinking(self, on: bool) -> None:
        self.variables.setdefault("enable_thinking", on)

    def set_effort(self, effort: str | None) -> None:
        if effort is not None:
            self.set_thinking(effort not in ("none", "minimal"))
            self.variables.setdefault("reasoning_effort", effort)

    def add_tool(self, name: str, about: str | None, schema: Json | None, strict: object) -> None:
        schema = schema or {"type": "object", "properties": {}}
        function = {"name": name, "description": about or "", "parameters": schema}
        strictness = {"strict": True} if strict else {}
        self.tools.append({"type": "function", "function": function | strictness})

    def leave_out_tool(self, kind: str) -> None:
        """Passes over a hosted tool, and refuses an unknown one that the agent runs itself."""
        if kind.startswith(("computer", "browser", "memory")):
            remedy = "declare it as a function, or add it to gateway.ignore"
            self.refuse("tools", f"the model does not know the tool {safe_name(kind)}: {remedy}")
        else:
            self.hosted_tools.add(kind)
            self.hint(f"the hosted tool {safe_name(kind)} is not offered to the model")

    def force_tools(self, names: list[str] | None) -> None:
        """Has the reply call one of the named tools, or with None any tool."""
        known = {tool["function"]["name"] for tool in self.tools}
        self.tool_choice, self.allowed_tools = "required", names
        unknown = [name for name in names or () if name not in known]
        if self.hosted_tools and (unknown or not known or names == []):
            wanted = safe_name(unknown[0] if unknown else min(self.hosted_tools))
            problem = f"{wanted} is no tool of the client's, and hosted ones never run"
            self.refuse("tool_choice", problem)
        elif not known or names == []:
            self.refuse("tool_choice", "it needs tools to choose from")
        elif unknown:
            self.refuse("tool_choice", f"no tool is named {unknown[0]!r:.100}")

    def set_messages(self, messages: list[Message]) -> None:
        """Takes the history. A developer's message becomes a system one, which templates know."""
        for message in messages:
            if message["role"] in ("system", "developer"):
                message |= {"role": "system", "content": _BILLING_LINE.sub("", message["content"])}
        self.messages = [each for each in messages if each["content"] or each["role"] != "system"]
        if not self.messages:
            raise next(iter(self.refusals), ApiError(400, "there is no message to answer"))

    def take_prefill(self, param: str) -> None:
        """Has the reply go on from the last message."""
        begun = self.messages[-1]
        if begun["role"] != "assistant" or len(self.messages) == 1:
            self.refuse(param, "a prefill is an assistant's message after at least one other")
        elif begun.get("tool_calls"):
            self.refuse(param, "a reply cannot go on after a tool call: add the tool's result")
        elif not (begun["content"] or begun.get("reasoning_content")):
            self.messages.pop()
        else:
            self.prefilled = True
            if self.schema is not None or self.tool_choice == "required":
                self.refuse(param, "a prefilled reply cannot have a schema or a forced tool_choice")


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
