"""What all dialects share in reading a body into a `ChatRequest`."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import ChatRequest, Json, safe_name
from rollstream.schemas.base import Id

MAX_MESSAGES, MAX_TOOLS, MAX_CHOICES = 20_000, 1024, 128

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)
]
# Languages with one kind of number write 20.0.
Whole = Annotated[
    int, BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)
]
Tokens = Annotated[Whole, Field(ge=1)]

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
        _check_unread(request, self.model_extra or {}, type(self).model_fields)
        return request


class _Labels(Shape):
    conversation_id: Id | None = None
    session_id: Id | None = None


def joined(parts: Iterable[str]) -> str:
    """Joins parts, with texts on lines of their own. What surrounds an image is the template's."""
    pieces: list[str] = []
    for part in parts:
        touches = not pieces or part.startswith(EDGE) or pieces[-1].endswith(EDGE)
        pieces.append(part if touches else f"\n{part}")
    return "".join(pieces)


def _check_unread(request: ChatRequest, unread: Json, known: Collection[str]) -> None:
    """Refuses parameters outside `known` that would change a reply, and hints at the others."""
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
            request.leave_out_tool(name)
        elif value:
            request.hint(f"{safe_name(name)} has no effect here")
