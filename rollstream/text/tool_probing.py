"""Finds by trial how a chat template writes tool calls, and which rewrites its tools need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rollstream.schemas.conversations import Message, Tool
from rollstream.text import tool_rewrites as rewrites
from rollstream.text.probing import THINKING, Renderer
from rollstream.text.reasoning import ReasoningFormat
from rollstream.text.reply_parser import ReplyParser
from rollstream.text.rewrites import Rewrite, TemplateInput, joining
from rollstream.text.tool_calls import ToolCall, tool_call
from rollstream.text.tool_formats import ToolFormat

_PROPERTIES = {
    "text": {"type": "string", "description": "Words."},
    "count": {"type": "integer", "description": "A number."},
}
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["text"]},
    },
}
_ARGUMENTS = {"text": "probe value", "count": 3}
_QUESTION: Message = {"role": "user", "content": "probe_question"}
_CALLS = [
    tool_call("call_0123456789abcdef", "probe_tool", _ARGUMENTS),
    tool_call("call_fedcba9876543210", "probe_tool", {"text": "other value"}),
]
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS[:1]}
_RESULT, _OTHER_RESULT = (
    {"role": "tool", "tool_call_id": call["id"], "content": f"probe{n}result"}
    for n, call in enumerate(_CALLS)
)
_SPELLINGS = (rewrites.arguments_as_text, rewrites.ids_of_nine_characters, rewrites.ids_with_names)


@dataclass(frozen=True)
class ToolSupport:
    render: Renderer
    parser: str | None
    """The name of the format in which a call comes back. None if it does in none."""
    sample: str
    """The probe's call, as the model would write it."""
    native: bool = True
    """The template has a place for calls. Otherwise they are written into the messages' text."""


@dataclass(frozen=True)
class ToolProbe:
    formats: Mapping[str, ToolFormat]
    """Those to choose from. The first is for a model that has none of its own."""
    reasoning: ReasoningFormat | None
    source: str
    added_tokens: Iterable[str]
    end_texts: Sequence[str]

    def support(self, render: Renderer, first: Sequence[Rewrite]) -> ToolSupport:
        """Probes the template. `first` are rewrites that come before those that are found here."""
        found = self._native(render) or self._spelled_out(render)
        render = found.render
        if found.parser and not render.shows(_asked(), "probe_description"):
            form = self.formats[found.parser]
            with_key = render.behind(rewrites.tools_in_system(form, "functions"))
            known = with_key.shows(_asked(), "probe_description")
            render = with_key if known else render.behind(rewrites.tools_in_system(form))
        render = self._with_reasoning(_with_every_message(render), first)
        return replace(found, render=render)

    def _native(self, render: Renderer) -> ToolSupport | None:
        unread = None
        for each in (render, *map(render.behind, _SPELLINGS)):
            if "probe value" in (reply := self._reply(each)):
                if parser := self._parser_of(reply, self.formats):
                    return ToolSupport(each, parser, reply)
                unread = unread or ToolSupport(each, None, reply)
        return unread

    def _spelled_out(self, render: Renderer) -> ToolSupport:
        lists_tools = render.shows(_asked(), "probe_description")
        signs = self.source + "".join(self.added_tokens if lists_tools else ())
        own = next((name for name, form in self.formats.items() if form.tag in signs), None)
        form = self.formats[name := own or next(iter(self.formats))]
        if own:
            places = (rewrites.results_from_environment, rewrites.results_from_user)
            plain = _asked({"role": "assistant", "content": "probe_reply"}, _RESULT)
            render = render.fixed(lambda each: each.shows(plain), *places)
        else:
            render = render.behind(rewrites.results_from_user, rewrites.tools_in_system(form))
        render = render.behind(rewrites.calls_in_content(form))
        reply = self._reply(render)
        return ToolSupport(render, self._parser_of(reply, [name]), reply, native=False)

    def _reply(self, render: Renderer) -> str:
        prompt = render.attempt(_asked())
        whole = render.attempt(replace(_asked(_CALLING), opening=False))
        at = len(prompt) if prompt and whole.startswith(prompt) else 0
        reply = whole[at:].rpartition(_QUESTION["content"])[2]
        ends = (reply.find(end, reply.find("probe value")) for end in self.end_texts if end)
        return reply[: min((end for end in ends if end >= 0), default=None)]

    def _parser_of(self, reply: str, names: Iterable[str]) -> str | None:
        for name in names:
            pieces = ReplyParser("", None, self.formats[name], [_TOOL]).feed(reply, last=True)
            calls = [(each.name, each.arguments) for each in pieces if isinstance(each, ToolCall)]
            if calls == [("probe_tool", _ARGUMENTS)]:
                return name
        return None

    def _with_reasoning(self, render: Renderer, first: Sequence[Rewrite]) -> Renderer:
        reply = _CALLING | {"content": "probe_reply", "reasoning_content": "probe_thought"}
        asked, answered = (
            replace(e, variables=THINKING) for e in (_asked(), _asked(reply, _RESULT))
        )
        prompt, candidates = render.behind(*first).attempt(asked), [rewrites.text_into_thinking]
        if (form := self.reasoning) and (form.opened_by(prompt) or form.closing in self.source):
            opening = form.opened_by(prompt) or form.opening_line
            candidates.append(rewrites.reasoning_in_content(form, opening))

        def keeps_it(each: Renderer) -> bool:
            text = each.behind(*first).attempt(answered)
            return "probe_thought" in text and text.startswith(prompt)

        return render.fixed(keeps_it, *candidates).behind(*first)


def _with_every_message(render: Renderer) -> Renderer:
    def fixed(rewrite: Rewrite, given: TemplateInput, *more: str) -> Renderer:
        return render.fixed(lambda each: each.shows(given, *more), rewrite)

    said, asked = ({"role": role, "content": f"probe_{role}"} for role in ("assistant", "user"))
    bare = {"type": "function", "function": {"name": "probe_tool"}}
    render = fixed(rewrites.complete_tools, replace(_asked(), tools=[bare]))
    for rewrite in (rewrites.text_before_calls, rewrites.text_into_result):
        render = fixed(rewrite, _asked(_CALLING | said, _RESULT))
    both = _asked(_CALLING | {"tool_calls": _CALLS}, _RESULT, _OTHER_RESULT)
    render = fixed(rewrites.one_call_at_a_time, both, "probe value", "other value")
    render = fixed(joining("tool", "user"), _asked(_CALLING, _RESULT, asked))
    return fixed(rewrites.unasked_results_from_user, _asked(said, _RESULT, said, asked))


def _asked(*messages: Message) -> TemplateInput:
    return TemplateInput([_QUESTION, *messages], [_TOOL])
