"""A reward for maths problems: 1 when the reply's final answer equals the row's `answer`."""

import re
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rollstream.producers.rewards import numerals
from rollstream.producers.rewards.numerals import Readings

_MAX_CANDIDATES = 100
_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})"
_BOXED = re.compile(rf"\\(?:boxed|fbox) ?\{{({_BRACED}++)\}}")
_TAGGED = re.compile(r"<answer>\s*+([^<]++)</answer>")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*+([^\n]{1,500})")
_NUMBERED_HEADING = re.compile(r"#### \**+\d++[.):]\** ++\**[A-Z][^\n.!]{0,100}+\n")
_PHRASE = re.compile(
    # Not "each correct answer is worth 2 points".
    r"(?:\b(?:the|my|our|final) (?:correct |right )?|(?:^|[.!] )[#* ]{0,8})"
    r"answer(?:\*\*)?(?: is\b| would be\b| ?[:=]|(?<=final answer) *+\n)"
    r"(?:[\s:*$]|\\\[)*+(?=([^\n]{1,500}))",
    re.IGNORECASE | re.MULTILINE,
)
_AFTERTHOUGHT = re.compile(r"[.!](?:\s|$)|\b(?:because|since|which)\b|, not\b|(?<=\w) \(")
_LABEL_WITH_UNIT = re.compile(r"[-\d.,/ e+]++(?:%|(?<= )[A-Za-z]{2}[A-Za-z ]*+)?")


def reward(task: dict[str, Any], transcript: list[dict[str, Any]]) -> float:
    label = _label(task["answer"])
    reply = transcript[-1]["content"].rpartition("</think>")[2]
    if "<think>" in reply:
        return 0.0  # cut off while thinking
    if _LABEL_WITH_UNIT.fullmatch(label) and (expected := numerals.only_number(label)):
        given = _final_number(reply)
        return float(any(_equal(ours, theirs) for ours in given for theirs in expected))
    return float(_squeeze(label) == _squeeze(_final_text(reply)))


def _label(answer: object) -> str:
    text = str(answer) if isinstance(answer, str | int | float) else ""
    if "####" in text:
        text = text.rpartition("####")[2]
    elif boxed := _last(_BOXED, text):
        text = boxed[1]
    if not text.strip():
        raise ValueError(f"the row's answer must give a number or text, but is {answer!r}")
    return numerals.plain(text).strip()


def _final_number(reply: str) -> Readings:
    """The last marked answer, or else the last announced one, or else the last number."""
    hashes = _last(_HASHES, reply, _marks_a_number)
    marked = _latest(hashes, _last(_BOXED, reply), _last(_TAGGED, reply))
    if marked and marked.re is _BOXED:
        return numerals.only_number(numerals.plain(marked[1]).rpartition("=")[2])
    stated = marked or _last(_PHRASE, reply, lambda m: bool(re.search(r"\d", _claim(m))))
    if stated and numerals.opens_with_number(claim := _claim(stated)):
        return numerals.first_number(claim)
    return numerals.last_number(_claim(stated) if stated else numerals.plain(reply))


def _final_text(reply: str) -> str:
    marked = _latest(_last(_BOXED, reply), _last(_TAGGED, reply))
    if marked:
        return numerals.plain(marked[1])
    stated = _latest(_last(_HASHES, reply), _last(_PHRASE, reply))
    return numerals.plain(re.split(r"\.\s", stated[1])[0] if stated else reply)


def _marks_a_number(hashes: re.Match[str]) -> bool:
    """Four hashes also start a Markdown heading."""
    if _NUMBERED_HEADING.match(hashes.string, hashes.start()):
        return False
    return numerals.opens_with_number(_claim(hashes))


def _claim(stated: re.Match[str]) -> str:
    """What a statement comes to: `9 * 2 = 18, because ...` claims 18."""
    sentence = _AFTERTHOUGHT.split(numerals.plain(stated[1]), maxsplit=1)[0]
    return sentence.rpartition("=")[2].strip(" *")


def _last(
    pattern: re.Pattern[str], text: str, accept: Callable[[re.Match[str]], bool] = bool
) -> re.Match[str] | None:
    return next(filter(accept, reversed(deque(pattern.finditer(text), _MAX_CANDIDATES))), None)


def _latest(*matches: re.Match[str] | None) -> re.Match[str] | None:
    return max(filter(None, matches), key=lambda match: match.start(), default=None)


def _equal(given: Fraction, expected: Fraction) -> bool:
    if expected.denominator == 1:
        return given == expected
    return abs(given - expected) <= min(Fraction(1), abs(expected)) / 10**5  # 0.333333 for 1/3


def _squeeze(text: str) -> str:
    squeezed = "".join(text.split()).casefold().rstrip(".")
    return re.sub(r"^\((\w)\)$", r"\1", squeezed)  # a choice, such as (B)
