"""What OpenAI's two APIs spell alike, apart from one level of nesting."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.producers.gateway.ask import Ask
from rollstream.producers.gateway.dialects.interface import Json
from rollstream.producers.gateway.dialects.reading import (
    MAX_TOOLS,
    Body,
    Shape,
    as_tool,
    force_tools,
    joined,
    not_text,
    note_image,
)
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.base import Id

HINTS = {
    *("service_tier", "verbosity", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}


class Part(Shape):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None


class _Function(Shape):
    name: Id | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(_Function):
    type: str = "function"
    function: _Function | None = None


class _Allowed(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool] = []


class _Choice(_Tool, _Allowed):
    allowed_tools: _Allowed | None = None


class _Schema(Shape):
    schema_: Json | None = Field(None, alias="schema")


class Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class OpenAIBody(Body):
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    user: Annotated[str, Field(max_length=1024)] | None = None
    safety_identifier: Annotated[str, Field(max_length=1024)] | None = None
    stream_options: Json | None = None

    def read_shared(self, ask: Ask, form: Format | None) -> None:
        ask.user = self.user or self.safety_identifier or None
        ask.parallel_calls = self.parallel_tool_calls is not False
        for tool in self.tools or ():
            function = tool.function or tool
            if tool.type != "function" or function.name is None:
                ask.refuse("tools", f"only named functions are supported, not {tool.type!r:.60}")
            else:
                ask.tools.append(
                    as_tool(
                        function.name, function.description, function.parameters, function.strict
                    )
                )
        self._read_choice(ask)
        if form and form.type != "text":
            schema: Any = (form.json_schema or form).schema_
            if form.type == "json_schema" and schema is None:
                ask.refuse("response_format", "json_schema needs a schema")
            ask.schema = {"type": "object"} if schema is None else schema

    def _read_choice(self, ask: Ask) -> None:
        choice = self.tool_choice
        if choice == "required":
            force_tools(ask, None)
        elif choice == "none":
            ask.tool_choice = "none"
        elif isinstance(choice, _Choice):
            allowed = choice.allowed_tools or choice
            named = allowed.tools if choice.type == "allowed_tools" else [choice]
            names = [(tool.function or tool).name or tool.type for tool in named]
            if choice.type == "allowed_tools" and allowed.mode == "auto":
                ask.tools = [tool for tool in ask.tools if tool["function"]["name"] in names]
            else:
                force_tools(ask, names)
                ask.parallel_calls &= choice.type == "allowed_tools"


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
