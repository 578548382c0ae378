"""Turns messages into a prompt's text and tokens, and a reply's tokens into text."""

import inspect
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from rollstream.images.markers import EDGE, around_markers, with_markers_between
from rollstream.images.vision import Vision
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.control_tokens import SEAM, ControlTokens, Escape
from rollstream.text.model_files import read_facts, template_for
from rollstream.text.probing import (
    Renderer,
    known_efforts,
    probe,
    with_first_rewrites,
    with_known_effort,
    with_turns_in_order,
)
from rollstream.text.reasoning import REASONING_FORMATS, reasoning_format_of
from rollstream.text.rewrites import TemplateInput, one_system_message_first
from rollstream.text.tool_formats import TOOL_FORMATS, ToolFormat, format_of_response_template
from rollstream.text.tool_probing import ToolProbe, ToolSupport

_NOT_VARIABLES = {"messages", "conversations", "return_assistant_tokens_mask", "self"}
_THINKING_SWITCHES = {"enable_thinking", "thinking"}


class Chat:
    """The one way from messages to tokens, for rollouts, examples, evaluation and the gateway."""

    def __init__(
        self, folder: Path, settings: ModelSettings | None = None, *, vision: Vision | None = None
    ) -> None:
        settings = settings or ModelSettings(path=str(folder))
        self._template, self.vision = template_for(folder, settings), vision
        if vision and not settings.chat_template:
            self._template = vision.processor.chat_template or self._template
        facts = read_facts(folder)
        self.end_tokens, self.vocab_size = facts.end_tokens, facts.vocab_size

        from transformers import AutoTokenizer  # takes seconds

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=settings.trust_remote_code
            )
        except Exception as error:  # transformers has no common base for its errors
            raise InputError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from None
        self._settings = settings
        self._added: dict[int, Any] = dict(self._tokenizer.added_tokens_decoder)
        self.added_tokens = {token.content: number for number, token in self._added.items()}
        self.end_texts = [self.decode([token]) for token in sorted(self.end_tokens)]
        self.text_end: str = self._tokenizer.eos_token or next(iter(self.end_texts), "")
        opened = self._tokenizer.encode("a")[:1] == [self._tokenizer.bos_token_id]
        self.text_start = np.array([self._tokenizer.bos_token_id] * opened, np.int32)
        """With `text_end`, what stands around a text that no template applies to."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = _NOT_VARIABLES | arguments.keys()

        self._source = str(self._template or self._tokenizer.chat_template)
        self.thinking_is_set = not _THINKING_SWITCHES.isdisjoint(settings.chat_template_kwargs)
        named = settings.reasoning_parser
        self.reasoning = REASONING_FORMATS.get(
            reasoning_format_of(self._source) if named == "auto" else named
        )
        self.reasons = bool(self.reasoning and self.reasoning.closing in self._source)
        """The template has a place for reasoning."""

    def prompt_tokens(
        self, messages: list[Message], tools: Sequence[Tool] = ()
    ) -> NDArray[np.int32]:
        """The conversation, followed by the opening of the assistant's turn."""
        return self.encode(self.render(messages, tools))

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        opening: bool = True,
    ) -> str:
        """Text for `encode`, in which every control token is the template's own.

        `opening` adds the beginning of the assistant's next turn.
        """
        if variables and "reasoning_effort" in variables:
            variables = with_known_effort(variables, self._efforts, self._source)
        given = one_system_message_first(TemplateInput(messages, tools, variables or {}, opening))
        uses_tools = tools or any(m.get("tool_calls") or m["role"] == "tool" for m in messages)
        render = self.tool_support.render if uses_tools else self._without_tools
        if not (text := render(self.control_tokens.escaped(given))):
            raise InputError("the model's chat template made an empty prompt")
        return text

    def render_begun(
        self,
        messages: list[Message],
        begun: Message,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Like `render`, but ends within the reply `begun`: in its answer, or its reasoning."""
        if not begun["content"]:
            if (form := self.reasoning) is None:
                raise InputError("this model has no reasoning, so that cannot be prefilled")
            text = self.render(messages, tools, variables)
            if text.rstrip().endswith(form.closing):
                raise InputError("thinking is switched off, so reasoning cannot be prefilled")
            opening = form.opening if form.markup else form.opening_line
            thought: str = self.control_tokens.in_reply(begun["reasoning_content"])
            return text + ("" if form.opened_by(text) else opening) + thought
        mark = f"end{secrets.token_hex(8)}"
        marked = [*messages, begun | {"content": begun["content"] + mark}]
        text, found, _ = self.render(marked, tools, variables, opening=False).partition(mark)
        if not found:
            raise InputError("the model's chat template leaves out a prefilled reply")
        return text

    @cached_property
    def tool_support(self) -> ToolSupport:
        """How the template handles tools, found by rendering a probe call and parsing it back."""
        trial = ToolProbe(
            self._tool_formats, self.reasoning, self._source, self.added_tokens, self.end_texts
        )
        return trial.support(self._in_order, self._without_tools.steps)

    def require_tools(self) -> ToolFormat:
        """The format of the model's calls. Raises InputError if they would not be read."""
        if (name := self.tool_support.parser) is None:
            named = self._settings.tool_parser
            reader = (
                "no parser reads" if named == "auto" else f"model.tool_parser={named} cannot read"
            )
            raise InputError(
                f"{self._settings.path} cannot use tools, since {reader} a call as its chat "
                f"template writes it: {one_line(self.tool_support.sample, 200)}"
            )
        return self._tool_formats[name]

    @cached_property
    def control_tokens(self) -> ControlTokens:
        added = {token.content: token.special for token in self._added.values()}
        turns = self._in_order.attempt(probe("system user assistant user"))
        return ControlTokens(added, self._source, turns, self.end_texts)

    @cached_property
    def writes_end_token(self) -> bool:
        """Whether the template ends a reply with one. In GLM's, the next speaker's role ends it."""
        closed = self._in_order.attempt(probe("user assistant")).rpartition("probe1text")[2]
        return any(end in closed for end in self.end_texts)

    def encode(self, text: str, *, continues: bool = False) -> NDArray[np.int32]:
        """The text's tokens. With `continues` it follows others, and takes no leading space."""
        texts, digests = around_markers(text) if self.vision else ([text], [])
        if self.vision and digests:
            pieces = [self.encode(texts[0], continues=continues)]
            for digest, after in zip(digests, texts[1:], strict=True):
                pieces += [self.vision.tokens_of(digest), self.encode(after, continues=True)]
            return np.concatenate(pieces)
        first, *others = text.split(SEAM)
        ids = self._encode_within(first) if continues else self._encode(first)
        for other in others:
            ids += self._encode_within(other)
        return np.array(ids, dtype=np.int32)

    def encode_document(self, text: str) -> NDArray[np.int32]:
        """Text that no template applies to, after the token that begins one if it lacks that."""
        ids = self.encode(text)
        has_start = np.array_equal(ids[: len(self.text_start)], self.text_start)
        return ids if has_start else np.concatenate([self.text_start, ids])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def decode_on(self, ids: Sequence[int]) -> str:
        """Decodes ids as they read after other text: some tokenizers drop a leading space."""
        return self.decode([*self._full_stop, *ids]).removeprefix(self.decode(self._full_stop))

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        if "\ufffd" not in (text := self.decode_on([token])):
            return text.encode()
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        name = self._tokenizer.convert_ids_to_tokens(token)
        if single := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(single[1])
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return bytes(map(alphabet.__getitem__, name)) if {*name} <= {*alphabet} else text.encode()

    def reply_text(self, tokens: Iterable[SupportsInt]) -> str:
        """A reply's text without its end token. Tags such as <think> stay, even if special."""
        ids = list(map(int, tokens))
        if ids and ids[-1] in self.end_tokens:
            ids.pop()
        return self.decode(ids)

    def whole_reply(self, prompt: str, tokens: Iterable[SupportsInt]) -> str:
        """A reply's text, after the <think> that the template has opened for the model."""
        opening = self.reasoning.opened_by(prompt) if self.reasoning else ""
        return opening + self.reply_text(tokens)

    @cached_property
    def _full_stop(self) -> list[int]:
        return self._encode_within(".")

    @cached_property
    def _in_order(self) -> Renderer:
        return with_turns_in_order(Renderer(self._apply))

    @cached_property
    def _without_tools(self) -> Renderer:
        return with_first_rewrites(self._in_order)

    @cached_property
    def _efforts(self) -> list[str]:
        return known_efforts(self._without_tools)

    @cached_property
    def _tool_formats(self) -> dict[str, ToolFormat]:
        if (named := self._settings.tool_parser) != "auto":
            return {named: TOOL_FORMATS[named]}
        own = format_of_response_template(getattr(self._tokenizer, "response_template", None))
        return TOOL_FORMATS | ({"response_template": own} if own else {})

    def _apply(self, given: TemplateInput) -> str:
        messages, tools = given.messages, given.tools
        variables = {**self._settings.chat_template_kwargs, **given.variables}
        if taken := sorted(self._reserved & variables.keys()):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}")
        digests: list[str] = []
        if self.vision:
            # Whoever writes `<image>`, be it the policy in a reply about SVG, means the text.
            escape = Escape(self.decode([token]) for token in self.vision.reserved)
            messages, tools = escape([messages, list(tools)])
            messages = [_in_parts(each, digests) for each in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self._template,
                add_generation_prompt=given.opening,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the model's chat template failed: {one_line(error)}") from None
        if self.vision is None:
            return text
        # The template's own token says nothing of which image it is.
        texts = text.replace(EDGE, "").split(self.vision.token)
        if len(texts) - 1 != len(digests):
            raise InputError(
                f"the messages have {len(digests)} image(s), but the model's chat template made "
                f"{len(texts) - 1} {self.vision.token} of them"
            )
        return with_markers_between(texts, digests)

    def _encode(self, text: str) -> list[int]:
        # The template has already written the special tokens.
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_within(self, text: str) -> list[int]:
        anchor = next((each for each in sorted(self.end_tokens) if each in self._added), None)
        if anchor is None:
            return self._encode(text)
        ids = self._encode(self._added[anchor].content + text)
        return ids[ids.index(anchor) + 1 :]


def _in_parts(message: Message, digests: list[str]) -> Message:
    """The message in parts, as vision-language templates take it. Adds its images to `digests`."""
    texts, own = around_markers(message["content"])
    digests += own
    parts: list[dict[str, str]] = []
    for number, text in enumerate(texts):
        parts += [{"type": "image"}] * bool(number)
        parts += [{"type": "text", "text": text}] * bool(text or not own)
    return message | {"content": parts}
