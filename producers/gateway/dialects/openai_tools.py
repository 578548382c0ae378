"""OpenAI's kinds of tools, each shown to the model as a plain function."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatRequest, Declared, safe_name
from rollstream.producers.gateway.dialects.builtin_tools import OPENAI_TOOLS, leave_out, schema_of
from rollstream.producers.gateway.dialects.interface import Json
from rollstream.producers.gateway.dialects.reading import MAX_TOOLS, Shape, as_tool, force_tools
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.base import Id
from rollstream.text.rewrites import paragraphs
from rollstream.text.tool_calls import ToolCall, spell_arguments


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
        """Chat Completions nests what Responses does not."""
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
    """`functions` is the namespace of tools that have none."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def add_tools(
    request: ChatRequest, tools: Iterable[OpenAITool], within: OpenAITool | None = None
) -> None:
    """A namespace's description comes once, before that of its first tool."""
    namespace, preface = (within.name, within.description) if within else (None, None)
    for tool in tools:
        if tool.type == "namespace" and not within:
            add_tools(request, tool.tools or (), tool)
        elif tool.is_run_by_client:
            _add_tool(request, tool, namespace, preface)
            preface = None
        else:
            leave_out(request, tool.type)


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
    request.tools.append(as_tool(flat, paragraphs(preface, description), parameters, spec.strict))


def _grammar_of(request: ChatRequest, form: Json) -> str | None:
    grammar = form["grammar"] if isinstance(form.get("grammar"), dict) else form
    if not (definition := grammar.get("definition")):
        return None
    request.notice("a custom tool's grammar is shown to the model, and not enforced")
    return f"`input` must fit this grammar ({grammar.get('syntax', 'lark')}):\n{definition}"


def custom_input(call: ToolCall) -> str:
    """Arguments of another shape go to the tool as they are, for it to complain of."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) else spell_arguments(call.arguments)


def read_choice(request: ChatRequest, choice: str | ToolChoice | None) -> None:
    if choice == "required":
        force_tools(request, None)
    elif choice == "none":
        request.tool_choice = "none"
    elif isinstance(choice, ToolChoice) and choice.type != "allowed_tools":
        force_tools(request, _names(request, choice) or [choice.spec.name or choice.type])
        request.parallel_calls = False
    elif isinstance(choice, ToolChoice):
        allowed = choice.allowed_tools or choice
        named = [tool for tool in allowed.tools or () if tool.type not in request.hosted_tools]
        if len(named) > MAX_TOOLS:
            raise ApiError(400, f"tool_choice: it names at most {MAX_TOOLS:,} tools")
        names = [
            n for tool in named for n in _names(request, tool) or [tool.spec.name or tool.type]
        ]
        if allowed.mode == "auto":
            kept = set(names)
            request.tools = [tool for tool in request.tools if tool["function"]["name"] in kept]
        else:
            force_tools(request, list(dict.fromkeys(names)))


def _names(request: ChatRequest, named: OpenAITool) -> list[str]:
    """The flat names of the tools that a choice means."""
    name = named.spec.name or named.type
    if named.type == "namespace":
        return [flat for flat, tool in request.declared.items() if tool.namespace == name]
    if (flat := flat_name(named.namespace, name)) in request.declared:
        return [flat]
    return [flat for flat, tool in request.declared.items() if tool.name == name]
