"""How each family of models writes its tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollstream.schemas.conversations import Tool
from rollstream.text.call_readers import (
    Reader,
    by_response_template,
    json_arguments,
    read_bare_json,
    read_gemma,
    read_json,
    read_python,
    tagged_arguments,
)
from rollstream.text.tool_calls import ToolCall, spell_arguments

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class Spelling:
    """Calls as text, with JSON for ARGUMENTS. For a template that has no place for them."""

    first: str
    call: str
    between: str | None
    """None if a reply has one call at most."""
    last: str

    def around(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        return before.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1]), after


@dataclass(frozen=True)
class ToolFormat:
    tag: str
    """What calls begin with."""
    closing: str
    """Empty if they go on to the reply's end."""
    reader: Reader
    spelling: Spelling
    pattern: str = ""
    """Of the beginning, where that varies."""
    needs_closing: bool = False
    """A call that was cut off would look whole."""
    python: Spelling | None = None
    """For a family that writes its calls as Python does."""

    @property
    def opening(self) -> str:
        return self.pattern or re.escape(self.tag)

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """The calls as text, for a template that leaves them out."""
        form = self.python or self.spelling
        spell = _as_keywords if self.python else spell_arguments
        calls = [spell(each["arguments"]).join(form.around(each["name"])) for each in functions]
        return form.first + ("\n" if form.between is None else form.between).join(calls) + form.last


def format_of_response_template(template: Any) -> ToolFormat | None:
    """The format that the `response_template` in a tokenizer's config describes."""
    try:
        field = template["fields"]["tool_calls"]
        tags = [field["open"]] if isinstance(field.get("open"), str) else field.get("open", [])
        opening = field.get("open_pattern") or "|".join(map(re.escape, tags))
    except (TypeError, KeyError, AttributeError):
        return None
    # It says how to read a call and not how to write one, so a forced call is plain JSON.
    tag = "<tool_calls>"
    own = by_response_template(template)
    return _listed(tag, "", own, pattern=f"{tag}|(?={opening})") if opening else None


def _as_keywords(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return str(arguments)
    return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())


def _or_json(reader: Reader) -> Reader:
    def read(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
        return reader(text, tools) or read_json(text)

    return read


def _each(tag: str, closing: str, reader: Reader, **options: Any) -> ToolFormat:
    """Tags around each call."""
    spelling = Spelling("", f"{tag}\n{_OBJECT}\n{closing}", "\n", "")
    return ToolFormat(tag, closing, _or_json(reader), spelling, **options)


def _listed(tag: str, closing: str, reader: Reader, **options: Any) -> ToolFormat:
    """Tags around all of a reply's calls."""
    spelling = Spelling(f"{tag}[", _OBJECT, ", ", f"]{closing}")
    return ToolFormat(tag, closing, _or_json(reader), spelling, **options)


def _pythonic(tag: str, first: str, between: str, last: str, closing: str) -> ToolFormat:
    """Tags around calls such as `read(path="a.txt")`."""
    python = Spelling(tag + first, "NAME(ARGUMENTS)", between, last + closing)
    return _listed(tag, closing, read_python, python=python)


def _section(tag: str, call: str, between: str, closing: str) -> ToolFormat:
    """Tags around all calls, and others around each one's name and JSON."""
    pattern = re.escape(call).replace("NAME", _NAME).replace("ARGUMENTS", _ARGUMENTS)
    reader = json_arguments(pattern.replace(":0", r":\d+"))  # Kimi numbers its calls
    return ToolFormat(tag, closing, reader, Spelling(tag, call, between, closing))


_NAME = r"(?P<name>[^\s<>\[\]{}\":]++)"
_ARGUMENTS = r"(?P<arguments>.*?)"
_FUNCTION_TAGS = tagged_arguments(
    rf"<function=(?P<name>[^>\n]++)>{_ARGUMENTS}</function>(?=\s*+(?:<function=|\Z))",
    r"<parameter=(?P<key>[^>\n]++)>\n?(?P<value>.*?)\n?</parameter>",
)
_PREFIX = r"(?:[^<>\s/]{1,20}?[:\uff5c] ?)?"
_INVOKE_TAGS = tagged_arguments(
    rf'(?:<{_PREFIX}\w*calls>\s*+)?<{_PREFIX}invoke name="(?P<name>[^"\n]++)">{_ARGUMENTS}'
    rf"</{_PREFIX}invoke>(?:\s*+</{_PREFIX}\w*calls>)?",
    rf'<{_PREFIX}parameter name="(?P<key>[^"\n]++)"(?: string="(?P<string>true|false)")?>'
    rf"(?P<value>.*?)</{_PREFIX}parameter>",
)


def _deepseek(words: str) -> str:
    """Spells a tag as DeepSeek does, with look-alikes of the bar and of the underscore."""
    return words.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


TOOL_FORMATS = {
    "hermes": _each("<tool_call>", "</tool_call>", read_json),
    "qwen3_coder": _each("<tool_call>", "</tool_call>", _FUNCTION_TAGS),
    "glm": _each(
        "<tool_call>",
        "</tool_call>",
        tagged_arguments(
            rf"{_NAME}(?P<arguments>.*)",
            r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>",
        ),
        needs_closing=True,
    ),
    "seed_oss": _each("<seed:tool_call>", "</seed:tool_call>", _FUNCTION_TAGS),
    "gemma4": _each("<|tool_call>", "<tool_call|>", read_gemma),
    "mistral": _listed("[TOOL_CALLS]", "", read_json),
    "mistral_args": ToolFormat(
        "[TOOL_CALLS]",
        "",
        json_arguments(rf"{_NAME}(?:\[CALL_ID\]\w++)?\[ARGS\]{_ARGUMENTS}(?:\[TOOL_CALLS\]|\Z)"),
        Spelling("", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", ""),
    ),
    "deepseek_v3": _section(
        _deepseek("<|tool_calls_begin|>"),
        _deepseek(
            "<|tool_call_begin|>function<|tool_sep|>NAME\n```json\nARGUMENTS\n```<|tool_call_end|>"
        ),
        "\n",
        _deepseek("<|tool_calls_end|>"),
    ),
    "deepseek_v31": _section(
        _deepseek("<|tool_calls_begin|>"),
        _deepseek("<|tool_call_begin|>NAME<|tool_sep|>ARGUMENTS<|tool_call_end|>"),
        "",
        _deepseek("<|tool_calls_end|>"),
    ),
    "deepseek_dsml": _listed(
        _deepseek("<|DSML|") + "tool_calls>",
        "",
        _INVOKE_TAGS,
        pattern=_deepseek("<|DSML|") + r"(?: |tool_|function_)calls>",
    ),
    "minimax": _listed("<minimax:tool_call>", "</minimax:tool_call>", _INVOKE_TAGS),
    "kimi_k2": _section(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "lfm2": _pythonic("<|tool_call_start|>", "[", ", ", "]", "<|tool_call_end|>"),
    "olmo3": _pythonic("<function_calls>", "", "\n", "", "</function_calls>"),
    "gpt_oss": ToolFormat(
        " to=functions.",
        "<|call|>",
        json_arguments(rf"{_NAME}.{{0,80}}?<\|message\|>(?P<arguments>.*)"),
        Spelling(
            "",
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            None,
            "",
        ),
        pattern=r"(?:<\|channel\|>(?:commentary|analysis))? to=functions\.",
    ),
    "muse": ToolFormat(
        "<atem:function_calls>",
        "</atem:function_calls>",
        _or_json(_INVOKE_TAGS),
        Spelling(
            "",
            f" to=NAME<|message|><atem:function_calls>\n{_OBJECT}\n</atem:function_calls>",
            "<|eom|><|start|>assistant",
            "",
        ),
        pattern=r" to=(?!(?:self|user|commentary)<)[^\s<]{1,200}<\|message\|>"
        r"\s{0,8}<atem:function_calls>",
    ),
    "inkling": ToolFormat(
        "<|content_invoke_tool_json|>",
        "<|end_message|>",
        read_json,
        Spelling(
            "",
            'NAME<|content_invoke_tool_json|>{"name":"NAME","args":ARGUMENTS}<|end_message|>',
            "<|message_model|>",
            "",
        ),
        pattern=r"(?:\A|(?<=<\|message_model\|>))[\w.-]{0,200}<\|content_invoke_tool_json\|>",
    ),
    "llama3": ToolFormat(
        "<|python_tag|>",
        "",
        read_bare_json,
        Spelling("", '{"name": "NAME", "parameters": ARGUMENTS}', None, ""),
        pattern=r"(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>|(?=\{))",
    ),
}
