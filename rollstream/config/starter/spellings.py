"""Groups the values of a column of labels by the label that they spell."""

import re
from collections import Counter
from dataclasses import dataclass

from rollstream.producers.rewards.labels import label_key

_YES, _NO = {"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"}
_SHORT_FOR = {"pos": "positive", "neg": "negative", "neu": "neutral", "neut": "neutral"}
_SHORT_FOR |= {"y": "yes", "n": "no"}
_TYPO_RARITY = 4  # a label is at least so many times as common as a slip in it
_TYPO_LENGTH = 5
_VOWELS = set("aeiou")


@dataclass(frozen=True)
class Label:
    name: str
    spellings: Counter[str]
    """How many rows spell it in each way."""

    @property
    def rows(self) -> int:
        return self.spellings.total()


def labels_among(values: Counter[str]) -> list[Label]:
    """The commonest first. Each is named by its commonest spelling."""
    groups: dict[str, Counter[str]] = {}
    for value, count in values.items():
        groups.setdefault(label_key(value), Counter())[value] = count
    yes_or_no = groups.keys() <= _YES | _NO
    kept: dict[str, Counter[str]] = {}
    for key in sorted(groups, key=lambda each: (each in _SHORT_FOR, -groups[each].total())):
        if yes_or_no:
            same = [other for other in kept if (other in _YES) == (key in _YES)]
        else:
            same = [other for other in kept if _spells(key, groups[key], other, kept[other])]
        kept.setdefault(same[0] if len(same) == 1 else key, Counter()).update(groups[key])
    labels = [Label(_name(groups[key]), spellings) for key, spellings in kept.items()]
    return sorted(labels, key=lambda label: -label.rows)


def _name(spellings: Counter[str]) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(spellings.most_common(1)[0][0].split()))


def _spells(key: str, rows: Counter[str], other: str, its_rows: Counter[str]) -> bool:
    if _SHORT_FOR.get(key) == other:
        return True
    ours, theirs = (re.findall(r"[^\W_]+", _name(each).casefold()) for each in (rows, its_rows))
    differing = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if len(ours) != len(theirs) or len(differing) != 1:
        return False
    word, right = differing[0]
    if min(len(word), len(right)) > 3 and (word == f"{right}s" or right == f"{word}s"):
        return True
    return _TYPO_RARITY * rows.total() <= its_rows.total() and _is_typo(word, right)


def _is_typo(word: str, right: str) -> bool:
    """A letter more or less, two swapped, or a wrong vowel. Iceland is no slip for Ireland."""
    if len(right) < _TYPO_LENGTH or word[0] != right[0] or not (word + right).isalpha():
        return False
    if len(word) != len(right):
        short, long = sorted((word, right), key=len)
        return any(long[:n] + long[n + 1 :] == short for n in range(len(long)))
    at = [n for n in range(len(word)) if word[n] != right[n]]
    if len(at) == 1:
        return at[0] < len(word) - 2 and {word[at[0]], right[at[0]]} <= _VOWELS
    return len(at) == 2 and word[at[0] : at[1] + 1] == right[at[1]] + right[at[0]]
