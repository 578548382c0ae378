"""Keeps text that spells a control token, such as a user's `<|im_end|>`, from becoming one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rollstream.text.reasoning import REASONING_FORMATS
from rollstream.text.rewrites import TemplateInput
from rollstream.text.tool_formats import TOOL_FORMATS

SEAM = "\ufdd0"
"""Never valid in text. Tokenising starts anew here, so no token can span it."""

# Prompts name these to ask for reasoning or a call, and they begin nobody's turn.
_TAGS = "".join(
    [
        *(form.opening + form.closing for form in REASONING_FORMATS.values() if not form.markup),
        *(f.tag + f.closing for name, f in TOOL_FORMATS.items() if name not in REASONING_FORMATS),
        "<|think|>",
    ]
)


class Escape:
    """Puts a seam into each of these tokens, wherever a value's text spells one."""

    def __init__(self, tokens: Iterable[str]) -> None:
        names = sorted((name for name in tokens if len(name) > 1), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0][0] + SEAM + found[0][1:], value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value


class ControlTokens:
    def __init__(
        self, added: Mapping[str, bool], source: str, plain_turns: str, ends: Iterable[str]
    ) -> None:
        """`added` says of each added token whether it is special, which DeepSeek's roles are not.

        `plain_turns` is a conversation without tools, as the template with this `source` writes it.
        """
        special = {name for name, is_special in added.items() if is_special}
        tagged = {name for name in added if name[0] in "<[" and name not in _TAGS}
        self.of_turns = {name for name in tagged if name in plain_turns} | (set(ends) & set(added))
        control = special | self.of_turns | {name for name in tagged if name in source}
        self.in_reply = Escape(self.of_turns)
        self._in_system = Escape(control - {name for name in special if name in _TAGS})
        self._elsewhere = Escape(control)

    def escaped(self, given: TemplateInput) -> TemplateInput:
        """Escapes control tokens. A reply may hold the model's tags, but may not end its turn."""
        by_role = {"assistant": self.in_reply, "system": self._in_system}
        return replace(
            given,
            messages=[by_role.get(m["role"], self._elsewhere)(m) for m in given.messages],
            tools=self._elsewhere(list(given.tools)),
            variables=self._in_system(dict(given.variables)),
        )
