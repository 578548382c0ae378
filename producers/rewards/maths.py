"""A reward for maths problems: 1 when the reply's final answer equals the row's `answer`.

Plain numbers and words are compared here, and formulas by math-verify.
"""

import re
from fractions import Fraction
from typing import Any

from rollstream.producers.rewards import algebra, numerals
from rollstream.producers.rewards.final_answer import MAX_ANSWER, final_answer, last_boxed
from rollstream.producers.rewards.numerals import Readings
from rollstream.producers.rewards.replies import final_reply

# As algebra, "silent" would equal "listen", 4:30 would equal 2:15, and a date would be a sum,
# as would numbers in a row.
_NO_FORMULA = re.compile(
    rf"(?!.*\b{numerals.FUNCTIONS})(?=.*[^\W\d]{{3}})[\w\s.,'-]+|(?i:no)"
    r"|\d+:\d\d\b.*|\d+(?:[-/.]\d+){2,}|\d+-\d+|-?[\d.]+(?:\s+-?[\d.]+)+"
)
_ARITHMETIC = re.compile(r"(?:[-+*/÷\d\s.,()]|\\div|or|and)*")
_CHOICE = re.compile(
    r"(?:(?i:(?:the (?:correct|right|best) )?(?:option|choice)(?: is)?) )?\(?([A-J])"
    r"(?:(?:[).:]|,? because\b)(?!.*\b[A-J](?:[).:]|$)).*)?"
)
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F.]*_\{?(\d+)")


def reward(task: dict[str, Any], transcript: list[dict[str, Any]]) -> float:
    return float(_is_right(final_reply(transcript), _label(task["answer"])))


def _is_right(reply: str, label: str) -> bool:
    words = numerals.plain(label).strip()
    expected = numerals.exact_number(label) if numerals.opens_with_number(words) else None
    given = final_answer(reply, numeric=bool(expected))
    if expected and given.number:
        return _same_number(given.number, expected)
    if expected and _ARITHMETIC.fullmatch(numerals.plain(given.formula)):
        return False  # or repeating the question's sum would earn the reward
    if not expected and _squeeze(label) in (_squeeze(given.text), _squeeze(given.formula)):
        return True
    if re.fullmatch(r"\(?[A-J]\)?", words):
        choice = _CHOICE.fullmatch(numerals.plain(given.text).strip())
        return choice is not None and choice[1] in words
    if not given.formula or (not expected and _NO_FORMULA.fullmatch(words)):
        return False
    if len({base for text in (label, given.formula) for base in _BASE.findall(text)}) > 1:
        return False  # math-verify drops a numeral's base
    return algebra.equivalent(numerals.without_unit(label), numerals.without_unit(given.formula))


def _label(answer: object) -> str:
    text = str(answer) if isinstance(answer, str | int | float) else ""
    text = (text.rpartition("####")[2] if "####" in text else last_boxed(text) or text).strip()
    if not numerals.plain(text).strip():
        raise ValueError(f"the row's answer must give a number or text, but is {answer!r}")
    if len(text) > MAX_ANSWER:
        raise ValueError(
            f"the row's answer has over {MAX_ANSWER:,} characters: mark its result with \\boxed{{}}"
        )
    return re.sub(r"^\\[(\[](.*)\\[)\]]$", r"\1", text)


def _same_number(given: Readings, expected: Readings) -> bool:
    if len(given) > 1 and len(expected) > 1:  # 0.25% is not 25%
        return all(map(_close, sorted(given), sorted(expected)))
    return any(_close(ours, theirs) for ours in given for theirs in expected)


def _close(given: Fraction, expected: Fraction) -> bool:
    if expected.denominator == 1:
        return given == expected
    return abs(given - expected) <= min(Fraction(1), abs(expected)) / 10**5  # 0.333333 for 1/3


def _squeeze(text: str) -> str:
    squeezed = "".join(numerals.plain(text).split()).rstrip(".")
    if not re.search(r"[\\^+=]", squeezed):  # in a formula, R is not r
        squeezed = squeezed.casefold()
    return re.sub(r"^\((\w)\)$", r"\1", squeezed)  # a choice, such as (B)
