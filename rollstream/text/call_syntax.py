"""How each family's template writes a call, to the character. A forced call is written so."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from rollstream.text.tool_formats import TOOL_FORMATS, Spelling, ToolFormat

PATTERN = re.compile(r"«(.*?)»(\??)", re.DOTALL)
"""A regular expression within a syntax's text. An empty one only parts two terminals."""


@dataclass(frozen=True)
class Syntax:
    first: str
    calls: tuple[str, ...]
    """The ways to write one, around NAME and ARGUMENTS."""
    between: str | None
    """None if a reply has one call at most."""
    last: str
    notation: Literal["json", "python", "gemma"] = "json"
    argument: str = ""
    """Around KEY and VALUE, unless the arguments are one object. Between tags a string is raw."""
    separator: str = ""
    stop: str = ""
    """A pattern at which the reader would end a raw string."""
    tags: tuple[str, ...] = ()
    """Texts at which it would end a string in JSON."""
    names: str = r"[\w.$-]+"
    """Of the tools and parameters that it can spell."""
    trimmed: bool = False
    """The reader takes a line break off each end of a value, though the template writes none."""
    sorts_keys: bool = False

    def begins(self, sample: str) -> bool:
        """Whether a template's call begins as this does."""
        heads = (self.first + call.partition("ARGUMENTS")[0] for call in self.calls)
        return any(re.search(_as_pattern(head), sample) for head in heads)


def syntaxes(form: ToolFormat, sample: str) -> tuple[Syntax, Syntax]:
    """The syntax of the template that wrote the sample, and one with JSON that is read as well."""
    name = next((name for name, each in TOOL_FORMATS.items() if each is form), "")
    plain = _with_json(form)
    known = [*_OWN.get(name, ()), plain]
    own = next((each for each in known if each.begins(sample)), known[0])
    stop = "|".join(filter(None, (own.stop, *map(re.escape, plain.tags))))
    return replace(own, stop=stop, tags=tuple(dict.fromkeys(own.tags + plain.tags))), plain


def _with_json(form: ToolFormat) -> Syntax:
    spelling = form.spelling
    tags = re.findall("<[^<>]+>", spelling.call.partition("ARGUMENTS")[2])
    ends = tuple(dict.fromkeys([form.closing or form.tag, *tags]))
    return Syntax(spelling.first, (spelling.call,), spelling.between, spelling.last, tags=ends)


def _as_pattern(form: str) -> str:
    pieces = [*PATTERN.split(form), "", ""]
    return "".join(
        re.escape(text).replace("NAME", r"[\w-]+") + f"(?:{pattern}){optional}"
        for text, pattern, optional in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
    )


def _json(name: str, *calls: str) -> Syntax:
    return replace(_with_json(TOOL_FORMATS[name]), calls=calls)


def _functions(tag: str, edge: str) -> Syntax:
    call = f"<{tag}>\n<function=NAME>\nARGUMENTS</function>\n</{tag}>"
    return Syntax(
        "",
        (call,),
        _BREAK,
        _BREAK,
        "python",
        f"<parameter=KEY>{edge}VALUE{edge}</parameter>\n",
        stop=r"</parameter>|</function>\s*<function=",
        tags=("</parameter>", "<function="),
        names=_IN_TAGS,
        trimmed=not edge,
    )


def _glm(edge: str) -> Syntax:
    call = f"<tool_call>NAME{edge}ARGUMENTS</tool_call>"
    argument = f"<arg_key>KEY</arg_key>{edge}<arg_value>VALUE</arg_value>{edge}"
    end = "</arg_value>"
    return Syntax("", (call,), edge, edge and _BREAK, argument=argument, stop=end, tags=(end,))


def _invokes(prefix: str, around: str, attribute: str = "") -> Syntax:
    call = f'<{prefix}invoke name="NAME">\nARGUMENTS{_BREAK}</{prefix}invoke>\n'
    return Syntax(
        f"<{around}>\n",
        (call,),
        "",
        f"</{around}>",
        argument=f'<{prefix}parameter name="KEY"{attribute}>VALUE</{prefix}parameter>\n',
        stop=r"</([^<>/]+[:\uff5c] ?)?(parameter|invoke)>",
        tags=("parameter>", "invoke>"),
        names=_IN_TAGS,
    )


def _dsml(space: str, word: str) -> Syntax:
    prefix = f"\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}{space}"
    return _invokes(prefix, prefix + word, ' string="IS_STRING"')


def _muse() -> Syntax:
    inner = _invokes("atem:", "atem:function_calls")
    call = f" to=NAME<|message|>{inner.first}{inner.calls[0]}{inner.last}"
    return replace(inner, first="", calls=(call,), between="<|eom|><|start|>assistant", last="")


def _python(form: Spelling) -> Syntax:
    return Syntax(form.first, (form.call,), form.between, form.last, "python", "KEY=VALUE", "«, ?»")


_BREAK = r"«\n»?"
_IN_TAGS = r'[^<>"\n]+'
_ID = "[A-Za-z0-9]{9}"
_GEMMA = "<|tool_call>call:NAME«»{«»ARGUMENTS}<tool_call|>"
_OWN = {
    "qwen3_coder": [_functions("tool_call", "\n")],
    "seed_oss": [_functions("seed:tool_call", "")],
    "glm": [_glm("\n"), _glm("")],
    "gemma4": [Syntax("", (_GEMMA,), "", "", "gemma", "KEY:VALUE", "«, ?»")],
    "deepseek_dsml": [_dsml("", "tool_calls"), _dsml("", "function_calls"), _dsml(" ", "calls")],
    "minimax": [_invokes("", "minimax:tool_call")],
    "muse": [_muse()],
    **{name: [_python(form.python)] for name, form in TOOL_FORMATS.items() if form.python},
    "mistral": [_json("mistral", f'{{"name": "NAME", "arguments": ARGUMENTS«, "id": "{_ID}"»?}}')],
    "mistral_args": [
        _json("mistral_args", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
        _json("mistral_args", f"[TOOL_CALLS]NAME[CALL_ID]«{_ID}»[ARGS]ARGUMENTS"),
    ],
    "kimi_k2": [
        _json("kimi_k2", TOOL_FORMATS["kimi_k2"].spelling.call.replace(":0", r":«\d{1,4}»"))
    ],
    # The model writes the first, and its template the second.
    "gpt_oss": [
        _json(
            "gpt_oss",
            TOOL_FORMATS["gpt_oss"].spelling.call,
            " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        )
    ],
    "inkling": [replace(_with_json(TOOL_FORMATS["inkling"]), sorts_keys=True)],
    # In the terminals of an answer in JSON, which may begin alike.
    "llama3": [_json("llama3", '{«»"name"«»: «»"NAME"«», «»"parameters"«»: ARGUMENTS}')],
}
