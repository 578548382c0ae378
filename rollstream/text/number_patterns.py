"""The numbers of a schema as a terminal, with few enough digits that a weak model must end one."""

import math
from decimal import Decimal

from rollstream.text.json_schemas import Plain
from rollstream.text.lark_rules import regex

_INTEGER = r"-?(0|[1-9]\d{0,39})"
_BEYOND = 10**40
_FRACTION = r"(\.\d{1,24})?"
_EXPONENT = r"([eE](-\d{1,3}|\+?([01]?\d{1,2}|2[0-5]\d)))?"  # any more could be infinite
_BELOW_ONE = rf"[1-9]{_FRACTION}[eE]-0?[1-9]\d?"


def numbers(plain: Plain) -> str | None:
    """A terminal's body. None if the range is empty."""
    low = max(plain.get(key, -_BEYOND) for key in ("minimum", "exclusiveMinimum"))
    high = min(plain.get(key, _BEYOND) for key in ("maximum", "exclusiveMaximum"))
    low, high = max(low, -_BEYOND), min(high, _BEYOND)
    open_below = plain.get("exclusiveMinimum") == low
    open_above = plain.get("exclusiveMaximum") == high
    if low > high or (low == high and (open_below or open_above)):
        return None
    if whole := plain["type"] == "integer":
        first = math.floor(low) + 1 if open_below else math.ceil(low)
        if first > high or (first == high and open_above):
            return None
    conditions = []
    if low > -_BEYOND:
        conditions.append(_above(low) if open_below else f"~({_below(low)})")
    if high < _BEYOND:
        conditions.append(_below(high) if open_above else f"~({_above(high)})")
    digits = _INTEGER if whole else _INTEGER + _FRACTION + ("" if conditions else _EXPONENT)
    body = " & ".join([regex(digits), *conditions])
    return f"{body} | {regex(_BELOW_ONE)}" if not whole and low <= 0 and high >= 1 else body


def _above(bound: float) -> str:
    if bound >= 0:
        return regex(_larger(bound))
    return "~" + regex(f"-({_larger(-bound)}|{_equal(-bound)})")


def _below(bound: float) -> str:
    if bound <= 0:
        return regex(f"-({_larger(-bound)})")
    return "~" + regex(f"{_larger(bound)}|{_equal(bound)}")


def _digits(number: float) -> tuple[str, str]:
    whole, _, fraction = f"{Decimal(repr(abs(number))):f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(number: float) -> str:
    whole, fraction = _digits(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _larger(number: float) -> str:
    """Numbers without a sign that are longer, or larger at the first digit that differs."""
    whole, fraction = _digits(number)
    found = [rf"\d{{{len(whole) + 1},}}(\.\d+)?", rf"{whole}\.{fraction}0*[1-9]\d*"]
    for place, digit in enumerate(map(int, whole)):
        if digit < 9:
            found.append(rf"{whole[:place]}[{digit + 1}-9]\d{{{len(whole) - place - 1}}}(\.\d+)?")
    for place, digit in enumerate(map(int, fraction)):
        if digit < 9:
            found.append(rf"{whole}\.{fraction[:place]}[{digit + 1}-9]\d*")
    return "|".join(found)
