"""Finds the known task that a new one repeats."""

import json
import re
from collections import Counter, defaultdict
from typing import Any

from rollstream.data.scenarios import scenario_text

Row = dict[str, Any]


class Likeness:
    """Tasks are alike if they share enough pairs of words, or demand the same change."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._holders: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        self._changes: dict[str, str] = {}

    def add(self, name: str, row: Row, change: str | None = None) -> None:
        """`change` stands for the state in which its reference actions end."""
        pairs = _word_pairs(row)
        self._sizes[name] = len(pairs)
        for pair in pairs:
            self._holders[pair].append(name)
        if change:
            self._changes.setdefault(change, name)

    def twin_of(self, row: Row, change: str | None = None) -> str | None:
        if change in self._changes:
            return self._changes[change]
        pairs = _word_pairs(row)
        shared = Counter(name for pair in pairs for name in self._holders.get(pair, ()))
        for name, count in shared.most_common():
            if count / (len(pairs) + self._sizes[name] - count) >= self._threshold:
                return name
        return None


def _word_pairs(row: Row) -> set[tuple[str, str]]:
    text = scenario_text(row) or json.dumps(row.get("prompt", ""), ensure_ascii=False)
    # Chinese and Japanese have no spaces, so there each character is a word.
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold())
    return set(zip(["", *words], [*words, ""], strict=True))
