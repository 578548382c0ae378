"""Turns messages into a prompt's text and tokens, and a reply's tokens into text."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from rollstream.images.markers import EDGE, around_markers, with_markers_between
from rollstream.images.vision import Vision
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe_run import ModelSettings
from rollstream.schemas.user_input import one_line
from rollstream.text.model_files import read_facts
from rollstream.text.plain_tools import spell_out_tools
from rollstream.text.reply_formats import REASONING_TAGS, TOOL_FORMATS, detect_formats
from rollstream.text.templates import template_for

# Never valid in text. Tokenising starts anew here, so no special token can span it.
_SEAM = "\ufdd0"
_PROBE = "probe_of_the_template"
_NOT_VARIABLES = {"messages", "conversations", "return_assistant_tokens_mask", "self"}


class Chat:
    def __init__(
        self,
        folder: Path,
        settings: ModelSettings | None = None,
        *,
        vision: Vision | None = None,
    ) -> None:
        settings = settings or ModelSettings(path=str(folder))
        self._template, self.vision = template_for(folder, settings), vision
        if vision and not settings.chat_template:
            self._template = vision.processor.chat_template or self._template
        self.end_tokens = read_facts(folder).end_tokens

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

        source = str(self._template or self._tokenizer.chat_template)
        tools, reasoning = detect_formats(source, settings)
        self.tool_format, self.reasoning_tags = TOOL_FORMATS[tools], REASONING_TAGS[reasoning]

    def prompt_tokens(self, messages: list[Message]) -> NDArray[np.int32]:
        """The conversation, followed by the opening of the assistant's turn."""
        return self.encode(self.render(messages))

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        opening: bool = True,
    ) -> str:
        """`opening` adds the beginning of the assistant's next turn."""
        variables = {**self._settings.chat_template_kwargs, **(variables or {})}
        if taken := sorted(self._reserved & variables.keys()):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}")
        uses_tools = tools or any(each.get("tool_calls") for each in messages)
        if uses_tools and not self._knows_tools:
            messages, tools = spell_out_tools(messages, tools), ()
        if not (text := self._apply(messages, tools, variables, opening)):
            raise InputError("the model's chat template made an empty prompt")
        return text

    def encode(self, text: str, *, continues: bool = False) -> NDArray[np.int32]:
        """`continues` is for text that follows other tokens, and so takes no leading space."""
        texts, digests = around_markers(text) if self.vision else ([text], [])
        if self.vision and digests:
            pieces = [self.encode(texts[0], continues=continues)]
            for digest, after in zip(digests, texts[1:], strict=True):
                pieces += [self.vision.tokens_of(digest), self.encode(after, continues=True)]
            return np.concatenate(pieces)
        first, *others = text.split(_SEAM)
        ids = self._encode_within(first) if continues else self._encode(first)
        for other in others:
            ids += self._encode_within(other)
        return np.array(ids, dtype=np.int32)

    def as_plain_text(self, text: str) -> str:
        """Keeps a user's `<|im_end|>` from being taken for the token that ends a turn."""
        return self._special.sub(lambda found: found[0][0] + _SEAM + found[0][1:], text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def reply_text(self, tokens: Iterable[SupportsInt]) -> str:
        """Drops the closing end token only: tags such as <think> may be special tokens too."""
        ids = list(map(int, tokens))
        if ids and ids[-1] in self.end_tokens:
            ids.pop()
        return self.decode(ids)

    def _apply(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        opening: bool = True,
    ) -> str:
        digests: list[str] = []
        if self.vision:
            names = [self.decode([token]) for token in self.vision.reserved]
            messages, tools = _with_seams([messages, list(tools)], names)
            messages = [_in_parts(each, digests) for each in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self._template,
                add_generation_prompt=opening,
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

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = [each.content for each in self._added.values() if each.special]
        return re.compile("|".join(re.escape(name) for name in names if len(name) > 1) or "(?!)")

    @cached_property
    def _knows_tools(self) -> bool:
        """Many small models' templates pass over tools in silence."""
        function = {
            "name": _PROBE,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        with suppress(InputError):
            question = [{"role": "user", "content": "?"}]
            return _PROBE in self._apply(question, [{"type": "function", "function": function}], {})
        return False


def _with_seams(value: Any, names: list[str]) -> Any:
    """Whoever writes `<image>`, be it the policy in a reply about SVG, means the text."""
    if isinstance(value, dict):
        return {_with_seams(key, names): _with_seams(each, names) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_seams(each, names) for each in value]
    for name in names if isinstance(value, str) else ():
        value = value.replace(name, name[0] + _SEAM + name[1:])
    return value


def _in_parts(message: Message, digests: list[str]) -> Message:
    """As the templates of vision-language models take it. Its images are added to `digests`."""
    texts, own = around_markers(message["content"])
    digests += own
    parts: list[dict[str, str]] = []
    for number, text in enumerate(texts):
        parts += [{"type": "image"}] * bool(number)
        parts += [{"type": "text", "text": text}] * bool(text or not own)
    return message | {"content": parts}
