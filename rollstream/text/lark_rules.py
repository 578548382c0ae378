"""Collects the rules of a grammar in llguidance's Lark.

Its lexer is greedy and never backs up. So text that could run on into what follows it must be one
terminal with that, and alternatives that begin alike must be cut into terminals alike.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from llguidance import regex_to_lark

from rollstream.text.json_schemas import unenforceable

MAX_RULES = 50_000
MAX_IN_ANY_ORDER = 64  # the bits of a rule's parameter
ANYTHING = "(?s:.*)"
# With ANYTHING instead, llguidance tries each length up to a string's maxLength, and gives up.
_ANY_BYTES = r"(~/[^\s\S]/)"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def without(pattern: str) -> str:
    """A suffix for a terminal that must not hold the pattern anywhere."""
    return not_beginning(f"{ANYTHING}(?:{pattern})") if pattern else ""


def not_beginning(pattern: str) -> str:
    """A suffix for a terminal that must not begin with the pattern."""
    return f" & ~({regex(pattern)} {_ANY_BYTES})"


def either(alternatives: Iterable[str | None]) -> str | None:
    """A choice among the alternatives that are possible. None if none is."""
    possible = list(dict.fromkeys(each for each in alternatives if each is not None))
    return f"({' | '.join(possible)})" if len(possible) > 1 else next(iter(possible), None)


class Rules:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._tags = {tag: token for tag, token in added_tokens.items() if tag.strip()}
        self._names: dict[tuple[str, str, str], str] = {}
        self._parts: dict[str, list[str]] = {}
        self._lines: list[str] = []
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        if self._count > MAX_RULES:
            raise unenforceable(f"it needs over {MAX_RULES:,} rules")
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body.strip() or json.dumps('')}")

    def rule(self, body: str, options: str = "", kind: str = "rule") -> str:
        if (key := (kind, options, body)) not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, kind="TEXT")

    def literal(self, text: str) -> str:
        """The exact text, with any tag that is a token of its own named by its id."""
        return " ".join(
            f"<[{self._tags[part]}]>" if part in self._tags else json.dumps(part)
            for part in self._split(text)
            if part
        )

    def after_value(self, text: str) -> str:
        """A literal whose first tag may also be spelled out.

        llguidance panics where only a token by id can follow a terminal that it thinks unfinished.
        """
        if not text or not self.begins_with_tag(text):
            return self.literal(text)
        tag = self._split(text)[1]
        return f"({self.literal(tag)} | {json.dumps(tag)}) {self.literal(text[len(tag) :])}"

    def until(self, terminal: str, closing: str) -> str:
        """The terminal, which does not hold the closing text, and then that."""
        plain = self._split(closing)[0]
        text = f"({terminal}) {json.dumps(plain)}" if plain else terminal
        if plain == closing:
            return self.rule(text, "[lazy]")
        return f"{self.terminal(text)} {self.after_value(closing[len(plain) :])}"

    def in_any_order(self, required: Sequence[str], others: Sequence[str], separator: str) -> str:
        """A rule for items in any order: at least one, none twice, and all that are required."""
        rest, starts = self.new_name(), []
        steps = ['""' + (f" %if is_ones([0:{len(required)}])" if required else "")]
        for bit, each in enumerate(map(self.rule, [*required, *others])):
            starts.append(f"{each} {rest}::{1 << bit:#x}")
            steps.append(f"{separator} {each} {rest}::set_bit({bit}) %if bit_clear({bit})")
        self.define(f"{rest}::_", "\n  | ".join(steps))
        return self.rule(" | ".join(starts))

    def begins_with_tag(self, text: str) -> bool:
        return not self._split(text)[0]

    def _split(self, text: str) -> list[str]:
        if text not in self._parts:
            tags = sorted(filter(text.__contains__, self._tags), key=len, reverse=True)
            self._parts[text] = re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)
        return self._parts[text]
