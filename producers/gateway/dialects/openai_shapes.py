"""What OpenAI's two APIs spell alike, apart from one level of nesting."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.producers.gateway.ask import Ask
from rollstream.producers.gateway.dialects.interface import Json
from rollstream.producers.gateway.dialects.openai_tools import (
    OpenAITool,
    ToolChoice,
    add_tools,
)
from rollstream.producers.gateway.dialects.reading import (
    MAX_TOOLS,
    Body,
    Shape,
    joined,
    not_text,
    note_image,
)
from rollstream.producers.gateway.errors import ApiError


class Part(Shape):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None


class _Schema(Shape):
    schema_: Json | None = Field(None, alias="schema")


class Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class OpenAIBody(Body):
    tools: Annotated[list[OpenAITool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    user: Annotated[str, Field(max_length=1024)] | None = None
    safety_identifier: Annotated[str, Field(max_length=1024)] | None = None
    stream_options: Json | None = None

    def read_shared(self, ask: Ask, form: Format | None) -> None:
        ask.user = self.user or self.safety_identifier or None
        ask.parallel_calls = self.parallel_tool_calls is not False
        add_tools(ask, self.tools or ())
        if form and form.type != "text":
            schema: Any = (form.json_schema or form).schema_
            if form.type == "json_schema" and schema is None:
                ask.refuse("response_format", "json_schema needs a schema")
            ask.schema = {"type": "object"} if schema is None else schema


def text_of(ask: Ask, param: str, content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return joined(_text_of_part(ask, param, part) for part in content)


def _text_of_part(ask: Ask, param: str, part: Part) -> str:
    if (text := part.refusal or part.text) is not None:
        return text
    if part.type not in ("image_url", "input_image"):
        return not_text(ask, param, part.type)
    url = part.image_url
    return note_image(ask, param, part.type, url.get("url") if isinstance(url, dict) else url)


def openai_error(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = (
        "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    )
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }
