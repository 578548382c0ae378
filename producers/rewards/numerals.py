"""Reads numbers as they are written in prose and in LaTeX. Prose is read in linear time."""

import re
from collections import deque
from fractions import Fraction
from itertools import islice, pairwise

Readings = frozenset[Fraction]
"""What a numeral can mean: `50%` is 50 or 1/2. Empty when no one number is stated."""

NO_NUMBER: Readings = frozenset()
_MAX_DIGITS = 200

_SQUARED = r"(?: ?\^\{?[23]\}?|[²³])"
_LENGTH = r"(?<![A-Za-z\\])(?:[cdkm]m|ft|in|yd|mi|units?|(?<=\d )m|m/s)"
_UNIT = (
    r"(?:[cdkm]m|[km]g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|mins?|secs?|[mk]ph|km/h|m/s|sq|cc|[ap]m"
    r"|k?Hz|k[JNW]h?|[KMGT]B|USD|EUR|GBP|st|nd|rd|th)\b"
)
FUNCTIONS = r"(?:sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp|abs|pi)\b"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2010-\u2013\uff0d]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?:\\[, ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"!(?=\$|\\\))", r"\\factorial"),
        (rf"(\\(?:text|mathrm|mbox) ?\{{[^{{}}]*+\}}|{_LENGTH}){_SQUARED}", r"\1"),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*+)\}", r" \1 "),
        (r"\\[dt]?frac ?\{ *+(-?[\d.,]++) *+\} ?\{ *+([\d.,]++) *+\}", r" \1/\2"),
        (r"\\[dt]?frac ?(\d)(\d)", r" \1/\2"),
        (r"(?<![\d ])- {1,2}(?=[\d.,]++/)", "-"),
        (r"\^ ?\{?\\circ\}?|\\degree|°[CF]?|\\displaystyle", ""),
        (r"\\approx\b", "≈"),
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
    r"(?:(?P<whole>\d++) {1,3}(?=\d{1,3}/\d))?"
    rf"(?P<top>{_DECIMAL}(?:e[+-]?\d{{1,2}}(?!\d))?)(?:/(?P<bottom>{_DECIMAL}))?"
    r"(?: ?(?P<scale>%|(?:percent|thousand|million|billion)\b))?"
)
_SCALES = {"%": -2, "percent": -2, "thousand": 3, "million": 6, "billion": 9}
_OPERATOR = re.compile(r"[ )]*+(?:[-+*/^x÷]|,? ?or(?: [a-z] ?=)?|to)[ ({]*+")
_LISTING = re.compile(r"[\s,;]*+(?:and )?")
_FORMULA_BEFORE = re.compile(
    rf"(?:[\^_√π±≤≥≠]|\\[A-Za-z]++|(?<![A-Za-z]){FUNCTIONS}|(?<![\w<'/])[a-z] ?(?:[-+*/]|[<>]=?)"
    r"|[}π] ?[-+*/{])[ ({]*+\Z|\|\Z"
)
_FORMULA_AFTER = re.compile(
    rf" *+(?:[\^√π²³]|\\(?!end)[A-Za-z]|{FUNCTIONS}|(?:squared|cubed|factorial)\b"
    r"|[-+*] ?(?:[a-z]\b|\\)|/ ?[\\nxyzπ√](?![a-z]{3}))"
    rf"|[|_]|(?!{_UNIT}|[mgL]\b(?! ?[-+^]))[A-Za-z]"
)
_WORD = rf"(?!{FUNCTIONS}|(?:not|than|least|most|abc)\b)(?=[a-z]*[aeiou]|[A-Z])[A-Za-z]{{3,}}+"
_CJK = r"[\u3040-\ud7a3]"
_WORDS_BEFORE = re.compile(rf"(?:(?:{_WORD}|is|of|Rs\.?|{_CJK}++)[:,]? *+)*+[ ≈]*+")
_WORDS_AFTER = re.compile(
    rf"(?:(?: *+(?:{_UNIT}|{_CJK})| ++(?:{_WORD}|[mgshLNJKVW]\b))(?:[^\W\d]|[ ./'-])*+)?[ .]*+"
)
_TRAILING_UNIT = re.compile(
    r"(?<=[\w})])(?:(?:[\s~/]|\\[,;: ]|\\cdot)*+\\(?:text|mathrm|mbox) ?"
    rf"\{{(?![^{{}}]*(?:illion|thousand|percent|squared|cubed|\b(?:or|not|[ap]\.?m)\b|\b{FUNCTIONS}))"
    rf"(?:[^{{}}\d%]|(?<=\^)\d)*+\}}{_SQUARED}?)++\.?\Z"
    rf"|(?<=[\w}})]) ++(?:{_UNIT}|(?:square |cubic )?units){_SQUARED}?\Z"
)


def plain(text: str) -> str:
    """The text without the markup and currency signs that surround numbers."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def without_unit(latex: str) -> str:
    """A short formula without the unit at its end."""
    latex = re.sub(r"\\(?:mathrm|text) ?\{([ei])\}", r" \1", latex).strip()
    return _TRAILING_UNIT.sub("", latex) or latex


def exact_number(latex: str) -> Readings:
    """The value of a short text that is one number, with at most a unit or words around it."""
    text = re.sub(r"^- +", "-", plain(without_unit(latex)).strip())
    if re.fullmatch(r"[\d.]+[mgL]", text):  # a product, though in prose it is a unit
        return NO_NUMBER
    numerals = list(islice(_NUMERAL.finditer(text), 2))
    if len(numerals) != 1:
        return NO_NUMBER
    before, after = text[: numerals[0].start()], text[numerals[0].end() :]
    worded = _WORDS_BEFORE.fullmatch(before) and _WORDS_AFTER.fullmatch(after)
    return _readings(numerals[0]) if worded or before + after in ("+", "()") else NO_NUMBER


def opens_with_number(text: str) -> bool:
    return _NUMERAL.match(text) is not None


def first_number(text: str) -> Readings:
    """The first number, unless it opens a sum, a formula or a list."""
    numerals = list(islice(_NUMERAL.finditer(text), 2))
    if not numerals or any(
        _OPERATOR.fullmatch(g) or _LISTING.fullmatch(g) for g in _gaps(numerals)
    ):
        return NO_NUMBER
    return _readings(numerals[0])


def last_number(text: str) -> Readings:
    """The last number, unless it closes a sum, a formula or a list."""
    numerals = list(deque(_NUMERAL.finditer(text), maxlen=3))
    gaps = _gaps(numerals)
    # Two numbers side by side are no list yet: "On day 3, 18 eggs were left."
    listed = len(gaps) == 2 and all(map(_LISTING.fullmatch, gaps))
    if not numerals or listed or (gaps and _OPERATOR.fullmatch(gaps[-1])):
        return NO_NUMBER
    return _readings(numerals[-1])


def _gaps(numerals: list[re.Match[str]]) -> list[str]:
    return [left.string[left.end() : right.start()] for left, right in pairwise(numerals)]


def _in_a_formula(numeral: re.Match[str]) -> bool:
    """Whether it is part of a formula, as the 7 is in `7x`, `x + 7` and `sqrt(7)`."""
    text, (start, end) = numeral.string, numeral.span()
    before = _FORMULA_BEFORE.search(text, max(0, start - 20), start)
    return bool(before or _FORMULA_AFTER.match(text, end))


def _readings(numeral: re.Match[str]) -> Readings:
    if len(numeral[0]) > _MAX_DIGITS or _in_a_formula(numeral):
        return NO_NUMBER
    top, bottom = (Fraction((numeral[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return NO_NUMBER
    value = (int(numeral["whole"] or 0) + top / bottom) * (-1 if numeral["minus"] else 1)
    return frozenset({value, value * Fraction(10) ** _SCALES.get(numeral["scale"], 0)})
