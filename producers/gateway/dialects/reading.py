"""What all dialects share in reading a request into an `ChatRequest`."""

import re
import secrets
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import ChatRequest, NotedImage, safe_name
from rollstream.producers.gateway.dialects.interface import Json
from rollstream.producers.gateway.dialects.parameters import judge_unread
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.base import Id
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.user_input import one_line

MAX_MESSAGES, MAX_TOOLS, MAX_CHOICES = 20_000, 1024, 128

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)
]
# Languages with one kind of number write 20.0.
Whole = Annotated[
    int, BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)
]
Tokens = Annotated[Whole, Field(ge=1)]

# Claude Code changes it on every call, so no two prompts would begin alike.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class Body(Shape):
    model: Annotated[str, Field(max_length=1024)] = ""
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Whole, Field(ge=-1)] | None = None
    store: bool | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    def begin_ask(self) -> ChatRequest:
        labels = _Labels.model_validate(self.metadata or {})
        ask = ChatRequest(
            model=self.model,
            stream=bool(self.stream),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k if (self.top_k or 0) > 0 else None,
            store=self.store is not False,
            name=labels.conversation_id or labels.session_id,
            variables=dict(self.chat_template_kwargs or {}),
        )
        judge_unread(ask, self.model_extra or {}, type(self).model_fields)
        return ask


class _Labels(Shape):
    conversation_id: Id | None = None
    session_id: Id | None = None


def as_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Tool:
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def not_text(ask: ChatRequest, param: str, kind: str) -> str:
    """Returns what stands for it in a forwarded conversation's record."""
    kind = one_line(kind, 60)
    ask.refuse(param, f"only text is supported, not {kind}")
    return f"[{kind}]"


def note_image(ask: ChatRequest, param: str, kind: str, url: object) -> str:
    ask.noted_images[key := secrets.token_hex(16)] = NotedImage(param, kind, str(url))
    return f"{EDGE}{key}{EDGE}"


def joined(parts: Iterable[str]) -> str:
    """Texts go on lines of their own. What surrounds an image is up to the template."""
    pieces: list[str] = []
    for part in parts:
        touches = not pieces or part.startswith(EDGE) or pieces[-1].endswith(EDGE)
        pieces.append(part if touches else f"\n{part}")
    return "".join(pieces)


def set_thinking(ask: ChatRequest, on: bool) -> None:
    ask.variables.setdefault("enable_thinking", on)


def set_effort(ask: ChatRequest, effort: str | None) -> None:
    if effort is not None:
        set_thinking(ask, effort not in ("none", "minimal"))
        ask.variables.setdefault("reasoning_effort", effort)


def force_tools(ask: ChatRequest, names: list[str] | None) -> None:
    known = {tool["function"]["name"] for tool in ask.tools}
    ask.tool_choice, ask.allowed_tools = "required", names
    unknown = [name for name in names or () if name not in known]
    if ask.hosted_tools and (unknown or not known or names == []):
        wanted = safe_name(unknown[0] if unknown else min(ask.hosted_tools))
        ask.refuse("tool_choice", f"{wanted} is no tool of the client's, and hosted ones never run")
    elif not known or names == []:
        ask.refuse("tool_choice", "it needs tools to choose from")
    elif unknown:
        ask.refuse("tool_choice", f"no tool is named {unknown[0]!r:.100}")


def take_prefill(ask: ChatRequest, param: str) -> None:
    """Has the reply go on from the last message."""
    begun = ask.messages[-1]
    if begun["role"] != "assistant" or len(ask.messages) == 1:
        ask.refuse(param, "a prefill is an assistant's message after at least one other")
    elif begun.get("tool_calls"):
        ask.refuse(param, "a reply cannot go on after a tool call: add the tool's result")
    elif not (begun["content"] or begun.get("reasoning_content")):
        ask.messages.pop()
    else:
        ask.prefilled = True
        if ask.schema is not None or ask.tool_choice == "required":
            ask.refuse(param, "a prefilled reply cannot have a schema or a forced tool_choice")


def finish_ask(ask: ChatRequest, messages: list[Message]) -> ChatRequest:
    """Templates know no developer."""
    for message in messages:
        if message["role"] in ("system", "developer"):
            message |= {"role": "system", "content": _BILLING_LINE.sub("", message["content"])}
    ask.messages = [each for each in messages if each["content"] or each["role"] != "system"]
    if not ask.messages:
        raise next(iter(ask.refusals), ApiError(400, "there is no message to answer"))
    return ask
