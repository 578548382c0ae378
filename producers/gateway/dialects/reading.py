"""What all dialects share in reading a body into a `ChatRequest`."""

import difflib
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import ChatRequest, NotedImage, safe_name
from rollstream.producers.gateway.dialects.interface import Json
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
_MAX_UNREAD = 256

# One dialect reads each of these, so in another it is a mistake.
_OF_A_DIALECT = {
    *("messages", "input", "prompt", "system", "instructions", "previous_response_id"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_total_tokens"),
    *("temperature", "frequency_penalty", "presence_penalty", "stop", "stop_sequences"),
    *("tools", "tool_choice", "response_format", "output_format", "logprobs", "top_logprobs"),
    *("chat_template_kwargs", "continue_final_message", "echo"),
}
# OpenAI's and Anthropic's, then those of vLLM, SGLang, llama.cpp, TGI and Ollama.
_OFF_WHEN_EMPTY = _OF_A_DIALECT | {
    *("audio", "background", "compaction", "function_call", "functions", "logit_bias", "suffix"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
    *("choices", "ebnf", "grammar", "json_schema", "regex", "structural_tag", "format"),
    *("allowed_token_ids", "bad_words", "banned_strings", "logits_processors", "sampling_params"),
    *("custom_logit_processor", "ignore_eos", "min_tokens", "min_new_tokens", "max_new_tokens"),
    *("stop_token_ids", "stop_regex", "include_stop_str_in_output", "no_stop_trim", "n_predict"),
    *("min_p", "top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"),
    *("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "use_beam_search", "samplers"),
    *("chat_template", "documents", "prompt_embeds", "input_ids", "truncate_prompt_tokens"),
    *("lora", "lora_path", "thread"),
}
_OFF_AT_ONE = {
    *("n", "best_of", "num_beams", "length_penalty", "repetition_penalty", "repeat_penalty"),
    *("typical_p", "tfs_z", "do_sample", "add_generation_prompt"),
}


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

    def begin_request(self) -> ChatRequest:
        labels = _Labels.model_validate(self.metadata or {})
        request = ChatRequest(
            model=self.model,
            stream=bool(self.stream),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k if (self.top_k or 0) > 0 else None,
            store=self.store is not False,
            name=labels.conversation_id or labels.session_id,
            variables=dict(self.chat_template_kwargs or {}),
        )
        judge_unread(request, self.model_extra or {}, type(self).model_fields)
        return request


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


def not_text(request: ChatRequest, param: str, kind: str) -> str:
    """Returns what stands for it in a forwarded conversation's record."""
    kind = one_line(kind, 60)
    request.refuse(param, f"only text is supported, not {kind}")
    return f"[{kind}]"


def note_image(request: ChatRequest, param: str, kind: str, url: object) -> str:
    request.noted_images[key := secrets.token_hex(16)] = NotedImage(param, kind, str(url))
    return f"{EDGE}{key}{EDGE}"


def joined(parts: Iterable[str]) -> str:
    """Texts go on lines of their own. What surrounds an image is up to the template."""
    pieces: list[str] = []
    for part in parts:
        touches = not pieces or part.startswith(EDGE) or pieces[-1].endswith(EDGE)
        pieces.append(part if touches else f"\n{part}")
    return "".join(pieces)


def set_thinking(request: ChatRequest, on: bool) -> None:
    request.variables.setdefault("enable_thinking", on)


def set_effort(request: ChatRequest, effort: str | None) -> None:
    if effort is not None:
        set_thinking(request, effort not in ("none", "minimal"))
        request.variables.setdefault("reasoning_effort", effort)


def force_tools(request: ChatRequest, names: list[str] | None) -> None:
    known = {tool["function"]["name"] for tool in request.tools}
    request.tool_choice, request.allowed_tools = "required", names
    unknown = [name for name in names or () if name not in known]
    if request.hosted_tools and (unknown or not known or names == []):
        wanted = safe_name(unknown[0] if unknown else min(request.hosted_tools))
        request.refuse(
            "tool_choice", f"{wanted} is no tool of the client's, and hosted ones never run"
        )
    elif not known or names == []:
        request.refuse("tool_choice", "it needs tools to choose from")
    elif unknown:
        request.refuse("tool_choice", f"no tool is named {unknown[0]!r:.100}")


def take_prefill(request: ChatRequest, param: str) -> None:
    """Has the reply go on from the last message."""
    begun = request.messages[-1]
    if begun["role"] != "assistant" or len(request.messages) == 1:
        request.refuse(param, "a prefill is an assistant's message after at least one other")
    elif begun.get("tool_calls"):
        request.refuse(param, "a reply cannot go on after a tool call: add the tool's result")
    elif not (begun["content"] or begun.get("reasoning_content")):
        request.messages.pop()
    else:
        request.prefilled = True
        if request.schema is not None or request.tool_choice == "required":
            request.refuse(param, "a prefilled reply cannot have a schema or a forced tool_choice")


def finish_request(request: ChatRequest, messages: list[Message]) -> ChatRequest:
    """Templates know no developer."""
    for message in messages:
        if message["role"] in ("system", "developer"):
            message |= {"role": "system", "content": _BILLING_LINE.sub("", message["content"])}
    request.messages = [each for each in messages if each["content"] or each["role"] != "system"]
    if not request.messages:
        raise next(iter(request.refusals), ApiError(400, "there is no message to answer"))
    return request


def judge_unread(request: ChatRequest, unread: Json, known: Collection[str]) -> None:
    """`known` are the parameters that the dialect reads."""
    given = {name: value for name, value in unread.items() if value is not None}
    if len(given) > _MAX_UNREAD:
        request.refuse("the body", f"it has over {_MAX_UNREAD} unknown parameters")
        return
    misspelt = _OF_A_DIALECT.intersection(known)
    for name, value in given.items():
        if name in _OFF_AT_ONE or name in _OFF_WHEN_EMPTY:
            if value != 1 if name in _OFF_AT_ONE else value:
                remedy = "leave it out, or add it to gateway.ignore"
                request.refuse(name, f"this parameter cannot be honoured: {remedy}")
        elif meant := difflib.get_close_matches(name[:60].lower(), misspelt, 1, cutoff=0.9):
            request.refuse(safe_name(name), f"no such parameter: did you mean {meant[0]}?")
        elif name in ("mcp_servers", "web_search_options") and value != []:
            request.pass_over_tool(name)
        elif value:
            request.pass_over(f"{safe_name(name)} has no effect here")
