"""The labels of a classification task: their spellings, and the prompt and reward for them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rollstream.producers.rewards.labels import label_key
from rollstream.schemas.errors import one_line

_YES, _NO = {"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"}
_SHORT_FOR = {"pos": "positive", "neg": "negative", "neu": "neutral", "neut": "neutral"}
_SHORT_FOR |= {"y": "yes", "n": "no"}
_TYPO_RARITY = 4  # a label is at least so many times as common as a slip in it
_TYPO_LENGTH = 5
_VOWELS = set("aeiou")

_REWARD = '''\
"""1 if the reply names the row's label and no other."""

from rollstream.producers.rewards.labels import Labels

# Each label with its other spellings. Case, spaces and punctuation need no entry.
# The prompt lists the labels too: see data.suffix in the recipe.
LABELS = Labels(
    {{
{entries}
    }}
)


def reward(task: dict, transcript: list[dict]) -> float:
    return LABELS.score(task["label"], transcript)
'''


@dataclass(frozen=True)
class Label:
    name: str
    spellings: Counter[str]
    """How many rows spell it in each way."""

    @property
    def rows(self) -> int:
        return self.spellings.total()


def labels_among(values: Counter[str]) -> list[Label]:
    """Groups values by the label that they spell: the commonest first, as most rows spell it."""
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
    """Whether a letter is extra, missing or swapped, or a vowel wrong. Iceland is no Ireland."""
    if len(right) < _TYPO_LENGTH or word[0] != right[0] or not (word + right).isalpha():
        return False
    if len(word) != len(right):
        short, long = sorted((word, right), key=len)
        return any(long[:n] + long[n + 1 :] == short for n in range(len(long)))
    at = [n for n in range(len(word)) if word[n] != right[n]]
    if len(at) == 1:
        return at[0] < len(word) - 2 and {word[at[0]], right[at[0]]} <= _VOWELS
    return len(at) == 2 and word[at[0] : at[1] + 1] == right[at[1]] + right[at[0]]


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    """The commonest first."""
    request: str
    """What the prompt asks for, if the rows do not ask it themselves."""

    def suffix(self) -> str:
        names = sorted((each.name for each in self.labels), key=_in_order)
        listed = "\n" + "\n".join(names) if "," in "".join(names) else " " + ", ".join(names)
        return f"\n\n{self.request}Answer with exactly one of these labels:{listed}"

    def reward_file(self) -> str:
        entries = (f"        {each.name!r}: {_other_spellings(each)!r}," for each in self.labels)
        return _REWARD.format(entries="\n".join(entries))

    def report(self) -> Iterator[str]:
        counts = ", ".join(f"{each.name!r} ({each.rows:,})" for each in self.labels)
        yield f"Labels, which data.suffix lists in the prompt: {one_line(counts, 500)}."
        for label in self.labels:
            others = [(text, n) for text, n in label.spellings.most_common() if text != label.name]
            if others and len(label.spellings) > 1:
                merged = ", ".join(f"{text!r} ({count:,})" for text, count in others)
                yield f"Read as {label.name!r}: {one_line(merged, 300)}."
        if all(each.name.lstrip("-").isdigit() for each in self.labels):
            yield "The labels are bare numbers: say in data.suffix what each means."
        top, rows = self.labels[0], sum(each.rows for each in self.labels)
        yield (
            f"Always guessing the commonest, {top.name!r}, scores {top.rows / rows:.1%} "
            f"({top.rows:,} of {rows:,} labelled rows): a model must beat that."
        )

    def held_out_baseline(self, answers: list[object]) -> str:
        top = self.labels[0]
        keys = set(map(label_key, top.spellings))
        right = sum(label_key(each) in keys for each in answers)
        return (
            f"On the held-out rows, always guessing {top.name!r} scores "
            f"{right / len(answers):.1%} ({right:,} of {len(answers):,})."
        )


def _other_spellings(label: Label) -> list[str]:
    by_key = {label_key(each): each.strip() for each in label.spellings}
    return [text for key, text in by_key.items() if key != label_key(label.name)]


def _in_order(name: str) -> tuple[int, str]:
    return (len(name) if name.isdigit() else 0), name.casefold()
