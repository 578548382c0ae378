"""What OpenAI's three APIs share. Each kind of tool is shown to the model as a plain function."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import (
    ChatReply,
    ChatRequest,
    Declared,
    Json,
    safe_name,
)
from rollstream.producers.gateway.dialects.builtin_tools import OPENAI_TOOLS, schema_of
from rollstream.producers.gateway.dialects.interface import Event
from rollstream.producers.gateway.dialects.reading import (
    MAX_CHOICES,
    MAX_TOOLS,
    Body,
    Shape,
    StopStrings,
    Tokens,
    Whole,
    joined,
)
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.logprobs import Logprob, logprobs_of
from rollstream.schemas.base import Id
from rollstream.text.reply_parser import Piece
from rollstream.text.rewrites import paragraphs
from rollstream.text.tool_calls import ToolCall, spell_arguments

TopLogprobs = Annotated[Whole, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Function(Shape):
    name: Id | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class OpenAITool(_Function):
    type: str = "function"
    function: _Function | None = None
    custom: _Function | None = None
    tools: "Annotated[list[OpenAITool], Field(max_length=MAX_TOOLS)] | None" = None
    namespace: Id | None = None
    execution: str | None = None
    environment: Json | str | None = None

    @property
    def spec(self) -> _Function:
        """The name and parameters, which Chat Completions nests and Responses does not."""
        return self.function or self.custom or self

    @property
    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell" and isinstance(self.environment, dict):
            return self.environment.get("type") == "local"
        return self.type in ("function", "custom", *OPENAI_TOOLS)


class _Allowed(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: list[OpenAITool] = []


class ToolChoice(OpenAITool):
    mode: Literal["auto", "required"] = "auto"
    allowed_tools: _Allowed | None = None


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. `functions` is the namespace of tools that have none."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def add_tools(
    request: ChatRequest, tools: Iterable[OpenAITool], within: OpenAITool | None = None
) -> None:
    """Adds tools to the request. A namespace's description comes before its first tool's."""
    namespace, preface = (within.name, within.description) if within else (None, None)
    for tool in tools:
        if tool.type == "namespace" and not within:
            add_tools(request, tool.tools or (), tool)
        elif tool.is_run_by_client:
            _add_tool(request, tool, namespace, preface)
            preface = None
        else:
            request.leave_out_tool(tool.type)


def _add_tool(
    request: ChatRequest, tool: OpenAITool, namespace: str | None, preface: str | None
) -> None:
    spec, builtin = tool.spec, OPENAI_TOOLS.get(tool.type)
    if (name := tool.type if builtin else spec.name) is None:
        request.refuse("tools", f"a {tool.type} tool needs a name")
        return
    flat, declared = flat_name(namespace, name), Declared(tool.type, name, namespace)
    if flat in request.declared:
        if request.declared[flat][:2] != declared[:2]:
            request.refuse("tools", f"two tools would both be named {safe_name(flat)}")
        return
    if len(request.declared) >= MAX_TOOLS:
        raise ApiError(400, f"tools: a request has at most {MAX_TOOLS:,}", param="tools")
    description, parameters = spec.description, spec.parameters
    if builtin:
        description = description or builtin.description
        parameters = parameters or builtin.parameters
    elif tool.type == "custom":
        description = paragraphs(description, _grammar_of(request, spec.format or {}))
        parameters = schema_of("input", input={"type": "string"})
    request.declared[flat] = declared
    request.add_tool(flat, paragraphs(preface, description), parameters, spec.strict)


def _grammar_of(request: ChatRequest, form: Json) -> str | None:
    grammar = form["grammar"] if isinstance(form.get("grammar"), dict) else form
    if not (definition := grammar.get("definition")):
        return None
    request.notice("a custom tool's grammar is shown to the model, and not enforced")
    return f"`input` must fit this grammar ({grammar.get('syntax', 'lark')}):\n{definition}"


def custom_input(call: ToolCall) -> str:
    """A custom tool's input. Arguments of another shape go as they are, for it to complain of."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) else spell_arguments(call.arguments)


def read_choice(request: ChatRequest, choice: str | ToolChoice | None) -> None:
    if choice == "required":
        request.force_tools(None)
    elif choice == "none":
        request.tool_choice = "none"
    elif isinstance(choice, ToolChoice) and choice.type != "allowed_tools":
        request.force_tools(_names(request, choice))
        request.parallel_calls = False
    elif isinstance(choice, ToolChoice):
        allowed = choice.allowed_tools or choice
        named = [tool for tool in allowed.tools or () if tool.type not in request.hosted_tools]
        if len(named) > MAX_TOOLS:
            raise ApiError(400, f"tool_choice: it names at most {MAX_TOOLS:,} tools")
        names = [name for tool in named for name in _names(request, tool)]
        if allowed.mode == "auto":
            kept = set(names)
            request.tools = [tool for tool in request.tools if tool["function"]["name"] in kept]
        else:
            request.force_tools(list(dict.fromkeys(names)))


def _names(request: ChatRequest, named: OpenAITool) -> list[str]:
    """The flat names of the tools that a choice means, or its own name if it means none."""
    name, declared = named.spec.name or named.type, request.declared
    if named.type == "namespace":
        return [flat for flat, tool in declared.items() if tool.namespace == name] or [name]
    if (flat := flat_name(named.namespace, name)) in declared:
        return [flat]
    return [flat for flat, tool in declared.items() if tool.name == name] or [name]


class ContentPart(Shape):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None


class _Schema(Shape):
    schema_: Json | None = Field(None, alias="schema")


class Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _OpenAIBody(Body):
    user: Annotated[str, Field(max_length=1024)] | None = None
    safety_identifier: Annotated[str, Field(max_length=1024)] | None = None
    stream_options: Json | None = None

    def begin_request(self) -> ChatRequest:
        request = super().begin_request()
        request.user = self.user or self.safety_identifier or None
        return request


class ChoicesBody(_OpenAIBody):
    """The fields that Chat Completions and Completions share."""

    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    max_total_tokens: Tokens | None = None
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Annotated[str, Field(max_length=256)] | StopStrings | None = None
    seed: Whole | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None

    def begin_request(self) -> ChatRequest:
        request = super().begin_request()
        request.n, request.seed = self.n or 1, self.seed
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        request.max_tokens = min(limits, default=None)
        request.max_total_tokens = self.max_total_tokens
        request.stop = list(filter(None, self.stop if isinstance(self.stop, list) else [self.stop]))
        request.frequency_penalty = self.frequency_penalty or 0
        request.presence_penalty = self.presence_penalty or 0
        request.echo["usage_chunk"] = bool((self.stream_options or {}).get("include_usage"))
        return request


class ToolsBody(_OpenAIBody):
    """The fields that Chat Completions and Responses share."""

    tools: Annotated[list[OpenAITool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def read_shared(self, request: ChatRequest, form: Format | None, logprobs: bool) -> None:
        request.top_logprobs = self.top_logprobs or (0 if logprobs else None)
        request.parallel_calls = self.parallel_tool_calls is not False
        add_tools(request, self.tools or ())
        if form and form.type != "text":
            schema: Any = (form.json_schema or form).schema_
            if form.type == "json_schema" and schema is None:
                request.refuse("response_format", "json_schema needs a schema")
            request.schema = {"type": "object"} if schema is None else schema


def text_of(request: ChatRequest, param: str, content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return joined(_text_of_part(request, param, part) for part in content)


def _text_of_part(request: ChatRequest, param: str, part: ContentPart) -> str:
    if (text := part.refusal or part.text) is not None:
        return text
    if part.type not in ("image_url", "input_image"):
        return request.refuse_part(param, part.type)
    url = part.image_url
    return request.note_image(param, part.type, url.get("url") if isinstance(url, dict) else url)


def logprobs_in(*pieces: Piece) -> list[Json]:
    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.value, "bytes": list(each.spelling)}

    return [entry(e) | {"top_logprobs": list(map(entry, e.top))} for e in logprobs_of(*pieces)]


class ChoicesWriter:
    """What Chat Completions and Completions write alike."""

    _chunk_object: str

    def __init__(self, request: ChatRequest, id: str, prompt_tokens: int) -> None:
        self._request, self._prompt_tokens = request, prompt_tokens
        self._head: Json = {"id": id, "object": self._chunk_object}
        self._head |= {"created": int(time.time()), "model": request.model}

    def failure(self, error: ApiError) -> Event:
        return None, openai_error(error)

    def _closing(self, ends: list[Json], replies: list[ChatReply]) -> Iterator[Event]:
        """Ends a stream. The usage is in the last choice's chunk, or by request in its own."""
        chunks = [self._head | {"choices": [end]} for end in ends]
        chunks += [self._head | {"choices": []}] * self._request.echo["usage_chunk"]
        chunks[-1]["usage"] = self._usage(replies)
        yield from ((None, chunk) for chunk in chunks)
        yield None, "[DONE]"

    def _usage(self, replies: list[ChatReply]) -> Json:
        read, sampled = self._prompt_tokens, sum(reply.tokens for reply in replies)
        return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}


def ends_a_choice(chunk: Json) -> bool:
    return any(each.get("finish_reason") for each in chunk.get("choices") or ())


def openai_error(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status, usual)
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def assemble_choices(extend: Callable[[Json, Json], None], chunks: list[Json]) -> Json:
    """Joins a stream's chunks into a whole response. `extend` adds a part to its choice."""
    choices: dict[int, Json] = {}
    for part in (choice for chunk in chunks for choice in chunk.get("choices") or ()):
        extend(choice := choices.setdefault(part.get("index", 0), {}), part)
        choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
    if not all(choice["finish_reason"] for choice in choices.values()):
        raise ValueError("the stream ended before the reply did")
    id = next(chunk["id"] for chunk in chunks if chunk.get("id"))
    return {"id": id, "choices": [choices[index] for index in sorted(choices)]}
