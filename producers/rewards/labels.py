"""A reward for classification: 1 when the reply names the row's label and no other."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from rollstream.producers.rewards.replies import final_reply

MAX_REPLY = 2000
"""In characters. A longer reply names no label."""

# Signs that tell labels apart stay: -1, C++, A-, <50k.
_TOKEN = re.compile(
    r"(?:(?<!\w)-)?\d+(?:\.\d+)?|[<>]=?|[\u3040-\u9fff\u2600-\u27bf\U0001f300-\U0001faff]"
    r"|(?:[^\W\d_\u3040-\u9fff]|[\u0300-\u036f\u0900-\u0e7f])+(?:[+#]+|-(?![\w ]))?"
)
_MARKUP = re.compile(r"</?[a-z_]+>|[-=]>|\\[a-z]+(?=\{)")
# In "No, it is not", the first word stands alone.
_SENTENCE_END = re.compile(r"[.!?;](?:\s|$)|\n|(?:(?<=^yes)|(?<=^no)),(?! or\b)", re.IGNORECASE)
_DOUBTS = {"not", "no", "non", "never", "neither", "nor", "hardly", "cannot", "without", "except"}
_DOUBTS |= {"or", "than", "nicht", "kein", "keine", "pas", "não", "не", "不", "非"}


class Labels:
    def __init__(self, spellings: Mapping[str, Iterable[object]]) -> None:
        """Takes each label's other spellings. Case, spaces and punctuation need no entry."""
        self._by_key: dict[str, str] = {}
        for label, others in spellings.items():
            for spelling in (label, *others):
                if (taken := self._by_key.setdefault(label_key(spelling), label)) != label:
                    raise ValueError(f"{spelling!r} spells both {taken!r} and {label!r}")
        self._longest = max(map(len, self._by_key), default=0)

    def score(self, answer: object, transcript: list[dict[str, Any]]) -> float:
        return float(self.of(answer) == self.named_in(final_reply(transcript)))

    def of(self, answer: object) -> str:
        """The label that a row's value spells."""
        if (label := self._by_key.get(label_key(answer))) is None:
            raise ValueError(f"the row's label {answer!r} is none of the labels: add it to them")
        return label

    def named_in(self, reply: str) -> str | None:
        """The one label that a reply names, or None, also if it denies or hedges that."""
        if len(reply) > MAX_REPLY:
            return None
        if whole := self._by_key.get(label_key(reply)):
            return whole
        named: set[str] = set()
        for sentence in _SENTENCE_END.split(_MARKUP.sub(" ", reply)):
            labels, others = self._split(_tokens(re.sub(r"n['\u2019]t\b", " not", sentence)))
            if labels and others & _DOUBTS:
                return None
            named |= labels
        return named.pop() if len(named) == 1 else None

    def _split(self, tokens: list[str]) -> tuple[set[str], set[str]]:
        """The labels and the other words. The longest label wins: `not spam` hides `spam`."""
        labels, others, start = set(), set(), 0
        while start < len(tokens):
            ends = range(min(len(tokens), start + self._longest), start, -1)
            end = next((n for n in ends if _key(tokens[start:n]) in self._by_key), None)
            if end is None or tokens[start:end] == ["a"]:  # the article is not the label A
                others.add(tokens[start].casefold())
            else:
                labels.add(self._by_key[_key(tokens[start:end])])
            start = end or start + 1
        return labels, others


def label_key(value: object) -> str:
    """What is left of a label without its case, spaces and punctuation."""
    return _key(_tokens(str(value))) or str(value).strip()


def _tokens(text: str) -> list[str]:
    found = _TOKEN.findall(unicodedata.normalize("NFKC", text).strip())
    return [re.sub(r"\.0+$", "", each) for each in found]


def _key(tokens: list[str]) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(tokens)).casefold()  # 1-2 is not 12
