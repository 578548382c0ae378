"""Reads numbers as they are written in prose and in LaTeX. Every pattern runs in linear time."""

import re
from collections import deque
from fractions import Fraction
from itertools import islice, pairwise

Readings = frozenset[Fraction]
"""What a numeral can mean: `50%` is 50 or 1/2. Empty when no one number is stated."""

NO_NUMBER: Readings = frozenset()
_MAX_DIGITS = 200

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2010-\u2013\uff0d]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?:\\[, ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*+)\}", r" \1 "),
        (r"\\[dt]?frac ?\{ *+(-?[\d.,]++) *+\} ?\{ *+([\d.,]++) *+\}", r" \1/\2"),
        (r"\\[dt]?frac ?(\d)(\d)", r" \1/\2"),
        (r"(?<![\d ])- (?=[\d.,]++/)", "-"),
        (r"\^\{?\\circ\}?|(?:(?<=[a-z]{2})|(?<=\bm)) ?\^\{?[23]\}?", ""),
        (r"\\?[$€£¥₹]|\*\*|__|`|\\(?:left|right)\b|\\[()\[\]!]", ""),
        (r"\\(?:times|cdot)\b|\u00d7", "*"),
        (r"\\[,;: ]|\\q?quad|[~\u00a0\t]", " "),
        (r"\\%", "%"),
        (r"\\[dt]frac", r"\\frac"),
    ]
]
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|\.\d++)"
_NUMERAL = re.compile(
    # After a word, a digit or a bracket, a dash is a subtraction or a hyphen.
    r"(?P<minus>(?<![\w)\]%])-)?(?<!\d)(?!(?<=[\w.])\.)"
    r"(?:(?P<whole>\d++) (?=\d{1,3}/\d))?"
    rf"(?P<top>{_DECIMAL}(?:e[+-]?\d{{1,2}}(?!\d))?)(?:/(?P<bottom>{_DECIMAL}))?"
    r"(?: ?(?P<scale>%|(?:percent|thousand|million|billion)\b))?"
)
_SCALES = {"%": -2, "percent": -2, "thousand": 3, "million": 6, "billion": 9}
_OPERATOR = re.compile(r"[ )]*+(?:[-+*/^x÷]|,? ?or|to)[ ({]*+")
_LISTING = re.compile(r"[\s,;]*+(?:and )?")


def plain(text: str) -> str:
    """The text without the markup and currency signs that surround numbers."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def only_number(text: str) -> Readings:
    """The value of a text that is one number, with at most words around it."""
    numerals = list(islice(_NUMERAL.finditer(text), 2))
    symbolic = re.search(r"[\\^√π<>]", text)
    return _readings(numerals[0]) if len(numerals) == 1 and not symbolic else NO_NUMBER


def opens_with_number(text: str) -> bool:
    return _NUMERAL.match(text) is not None


def first_number(text: str) -> Readings:
    """The first number, unless it opens a sum or a list."""
    numerals = list(islice(_NUMERAL.finditer(text), 2))
    if not numerals or any(
        _OPERATOR.fullmatch(g) or _LISTING.fullmatch(g) for g in _gaps(numerals)
    ):
        return NO_NUMBER
    return _readings(numerals[0])


def last_number(text: str) -> Readings:
    """The last number, unless it closes a sum or a list."""
    numerals = list(deque(_NUMERAL.finditer(text), maxlen=3))
    gaps = _gaps(numerals)
    # Two numbers side by side are no list yet: "On day 3, 18 eggs were left."
    listed = len(gaps) == 2 and all(map(_LISTING.fullmatch, gaps))
    if not numerals or listed or (gaps and _OPERATOR.fullmatch(gaps[-1])):
        return NO_NUMBER
    return _readings(numerals[-1])


def _gaps(numerals: list[re.Match[str]]) -> list[str]:
    return [left.string[left.end() : right.start()] for left, right in pairwise(numerals)]


def _readings(numeral: re.Match[str]) -> Readings:
    if len(numeral[0]) > _MAX_DIGITS:
        return NO_NUMBER
    top, bottom = (Fraction((numeral[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return NO_NUMBER
    value = (int(numeral["whole"] or 0) + top / bottom) * (-1 if numeral["minus"] else 1)
    return frozenset({value, value * Fraction(10) ** _SCALES.get(numeral["scale"], 0)})
