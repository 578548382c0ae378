"""What OpenAI's APIs spell alike, apart from one level of nesting."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest
from rollstream.producers.gateway.dialects.interface import Event, Json
from rollstream.producers.gateway.dialects.openai_tools import (
    OpenAITool,
    ToolChoice,
    add_tools,
)
from rollstream.producers.gateway.dialects.reading import (
    MAX_CHOICES,
    MAX_TOOLS,
    Body,
    Shape,
    StopStrings,
    Tokens,
    Whole,
    joined,
    not_text,
    note_image,
)
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.logprobs import Logprob, logprobs_of
from rollstream.text.reply_parser import Piece

TopLogprobs = Annotated[Whole, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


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
    """Of Chat Completions and Completions."""

    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    max_total_tokens: Tokens | None = None
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Annotated[str, Field(max_length=256)] | StopStrings | None = None
    seed: Whole | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None

    def read_choices(self, request: ChatRequest) -> None:
        request.n, request.seed = self.n or 1, self.seed
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        request.max_tokens, request.max_total_tokens = (
            min(limits, default=None),
            self.max_total_tokens,
        )
        request.stop = list(filter(None, self.stop if isinstance(self.stop, list) else [self.stop]))
        request.frequency_penalty = self.frequency_penalty or 0
        request.presence_penalty = self.presence_penalty or 0
        request.echo["usage_chunk"] = bool((self.stream_options or {}).get("include_usage"))


class ToolsBody(_OpenAIBody):
    """Of Chat Completions and Responses."""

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
        return not_text(request, param, part.type)
    url = part.image_url
    return note_image(request, param, part.type, url.get("url") if isinstance(url, dict) else url)


def logprobs_in(*pieces: Piece) -> list[Json]:
    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.value, "bytes": list(each.spelling)}

    return [entry(e) | {"top_logprobs": list(map(entry, e.top))} for e in logprobs_of(*pieces)]


def usage_of(prompt: int, replies: list[ChatReply]) -> Json:
    sampled = sum(reply.tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def closing_chunks(
    request: ChatRequest, head: Json, ends: list[Json], usage: Json
) -> Iterator[Event]:
    """The usage comes with the last choice's end, unless the client asks for a chunk of it."""
    chunks = [head | {"choices": [end]} for end in ends]
    chunks += [head | {"choices": []}] * request.echo["usage_chunk"]
    chunks[-1]["usage"] = usage
    yield from ((None, chunk) for chunk in chunks)
    yield None, "[DONE]"


def ends_a_choice(chunk: Json) -> bool:
    return any(each.get("finish_reason") for each in chunk.get("choices") or ())


def openai_error(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = (
        "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    )
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def whole_answer(chunks: list[Json], choices: dict[int, Json]) -> Json:
    """From a stream's chunks and the choices joined from them. All must have ended."""
    if not all(choice["finish_reason"] for choice in choices.values()):
        raise ValueError("the stream ended before the reply did")
    id = next(chunk["id"] for chunk in chunks if chunk.get("id"))
    return {"id": id, "choices": [choices[index] for index in sorted(choices)]}
