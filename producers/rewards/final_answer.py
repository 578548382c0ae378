"""Finds the one place where a reply gives its final answer.

math-verify's own search tries one place after another, and so would pay a list of guesses.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rollstream.producers.rewards import numerals
from rollstream.producers.rewards.numerals import Readings

MAX_ANSWER = 1000
"""In characters."""

_MAX_CANDIDATES = 100
_BRACED = r"[^{}]"
for _ in range(8):
    _BRACED = rf"(?:[^{{}}]|\{{{_BRACED}*+\}})"
_BOXED = re.compile(rf"\\(?:boxed|fbox) ?\{{({_BRACED}++)\}}")
_TAGGED = re.compile(r"<answer>\s*+((?:[^<]|<(?!/?answer>))++)</answer>")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*+([^\n]{1,500})")
_NUMBERED_HEADING = re.compile(r"#### \**+\d++[.):]\** ++\**[A-Z][^\n.!]{0,100}+\n")
_PHRASE = re.compile(
    # Not "each correct answer is worth 2 points".
    r"(?:\b(?:the|my|our|final) (?:correct |right )?|(?:^|[.!] )[#* ]{0,8})"
    r"answer(?:\*\*)?(?: is\b| would be\b| ?[:=]|(?<=final answer) *+\n)"
    r"(?:[\s:*$]|\\\[)*+(?=([^\n]{1,500}))",
    re.IGNORECASE | re.MULTILINE,
)
_MATHS_MODE = re.compile(
    r"(?:\$\$|\\[\[(]|(?<!\\)\$)((?:[^$\\]|\\[^\[\]()])++)(?:\$\$|\\[\])]|\$(?!\d))"
)
_BETWEEN_ITEMS = re.compile(
    r"(?:[\s,;$*]|\\[\[\](),; ]|\\q?quad|\\text|[{}]|and|or|maybe|possibly|[a-z](?:_\d)? ?=)*+"
)
_ALTERNATIVE = re.compile(r"[\s,]*+or\b")
_AFTERTHOUGHT = re.compile(r"[.!](?:\s|$)|\b(?:because|since|which)\b|, not\b|(?<=\w) \(")
_SEVERAL_EQUATIONS = re.compile(r"=[^=]*?(?:\bor\b|\band\b|[,;](?!\d))[^=]{0,8}=")
_EQUALS = re.compile(r"(?<![<>!])=")
_WORD = re.compile(rf"(?<![\\{{A-Za-z])(?!{numerals.FUNCTIONS})[A-Za-z]{{3}}")


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    """The box, the sentence or the reply that gives it."""
    formula: str
    """The part of that which is mathematics. It may be empty."""
    number: Readings


def final_answer(reply: str, *, numeric: bool) -> FinalAnswer:
    """The last marked answer, or else the last announced one, or else the reply's end."""
    boxes = _last_list(_BOXED, reply)
    hashes = _last(_HASHES, reply, _marks_a_number) if numeric else None
    marked = _latest(boxes[-1] if boxes else None, hashes, _last(_TAGGED, reply))
    if marked and marked.re is _BOXED:
        return _exactly(_joined(boxes))
    if marked and marked.re is _TAGGED and not _WORD.search(marked[1]):
        return _exactly(_joined(_last_list(_MATHS_MODE, marked[1])) or marked[1])
    if numeric:
        stated = marked or _last(_PHRASE, reply, lambda m: bool(re.search(r"\d", _claim(m))))
    else:
        stated = marked or _latest(_last(_HASHES, reply), _last(_PHRASE, reply))
    return _in_sentence(stated) if stated else _at_end(reply)


def last_boxed(text: str) -> str:
    """The last box's content, or empty. Boxes side by side are one list."""
    return _joined(_last_list(_BOXED, text))


def _exactly(text: str) -> FinalAnswer:
    if len(text) > MAX_ANSWER:
        return FinalAnswer("", "", numerals.NO_NUMBER)
    return FinalAnswer(text, text, numerals.exact_number(_result(text)))


def _in_sentence(stated: re.Match[str]) -> FinalAnswer:
    sentence = re.split(r"\.\s", stated[1][:MAX_ANSWER])[0]
    claim, start = _claim(stated), stated.start()
    read = numerals.first_number if numerals.opens_with_number(claim) else numerals.last_number
    spans = list(_MATHS_MODE.finditer(stated.string, start, start + MAX_ANSWER))
    spans = [each for each in spans if each.start() < stated.start(1) + len(sentence)]
    count = next((n for n in range(1, len(spans)) if not _adjacent(*spans[n - 1 : n + 1])), None)
    return FinalAnswer(sentence, _formula(spans[:count], sentence), read(claim))


def _at_end(reply: str) -> FinalAnswer:
    end = reply if len(reply) <= MAX_ANSWER else reply[-MAX_ANSWER:].partition("\n")[2]
    spans = _last_list(_MATHS_MODE, end)
    if spans and re.search(r"\d", end[spans[-1].end() :]):
        spans = []
    whole = reply if end == reply else ""
    return FinalAnswer(whole, _formula(spans, whole), numerals.last_number(numerals.plain(reply)))


def _formula(spans: list[re.Match[str]], sentence: str) -> str:
    if not spans:
        return "" if _WORD.search(sentence) else sentence.strip("*. \n")
    return "" if _ALTERNATIVE.match(spans[-1].string, spans[-1].end()) else _joined(spans)


def _marks_a_number(hashes: re.Match[str]) -> bool:
    """Whether four hashes mark a number, and do not start a Markdown heading."""
    if _NUMBERED_HEADING.match(hashes.string, hashes.start()):
        return False
    return numerals.opens_with_number(_claim(hashes))


def _claim(stated: re.Match[str]) -> str:
    """What a statement comes to: `9 * 2 = 18, because ...` claims 18."""
    text = numerals.plain(stated[1][:MAX_ANSWER])
    return _result(_AFTERTHOUGHT.split(text, maxsplit=1)[0]).strip(" *")


def _result(text: str) -> str:
    return text if _SEVERAL_EQUATIONS.search(text) else _EQUALS.split(text)[-1]


def _last_list(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The last match, with those before it that only commas, `and` or `or` part from it."""
    found = list(deque(pattern.finditer(text), _MAX_CANDIDATES))
    first = len(found) - 1
    while first > 0 and _adjacent(found[first - 1], found[first]):
        first -= 1
    return found[first:]


def _adjacent(left: re.Match[str], right: re.Match[str]) -> bool:
    gap = left.string[left.end() : right.start()]
    # One display after another is working, and no list.
    working = left.re is _MATHS_MODE and "\n" in gap and not gap.strip()
    return not working and _BETWEEN_ITEMS.fullmatch(gap) is not None


def _joined(items: list[re.Match[str]]) -> str:
    return ", ".join(dict.fromkeys(each[1].strip() for each in items))


def _last(
    pattern: re.Pattern[str], text: str, accept: Callable[[re.Match[str]], bool] = bool
) -> re.Match[str] | None:
    return next(filter(accept, reversed(deque(pattern.finditer(text), _MAX_CANDIDATES))), None)


def _latest(*matches: re.Match[str] | None) -> re.Match[str] | None:
    return max(filter(None, matches), key=lambda match: match.start(), default=None)
