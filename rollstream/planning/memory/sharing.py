"""Dividing one GPU's memory among the processes on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollstream.planning.memory.need import DEVICE_CONTEXT, GB

# The masker has no use for more than its need, and some slack.
_MASKERS_FACTOR, _MASKERS_SLACK = 1.2, 1 * GB
_WAITING_FACTOR = 1.1
"""For the gaps in what a waiting process holds."""
_LEAST_PART = 1 * GB
"""Libraries' workspaces and the tuning of kernels take their memory however small the model is."""


@dataclass(frozen=True)
class Guest:
    """In bytes, and without the process's context, which no share covers."""

    role: str
    need: float
    waiting: float | None = None
    """What it holds while another has the turn, if it takes turns."""
    stated: float | None = None
    """What the recipe reserves for it."""


def peak(guests: Sequence[Guest]) -> float:
    """Of all together, with their contexts."""
    held = [each.need if each.waiting is None else each.waiting for each in guests]
    at_work = max(each.need - own for each, own in zip(guests, held, strict=True))
    return sum(held) + at_work + DEVICE_CONTEXT * len(guests)


def divide(guests: Sequence[Guest], memory: float) -> list[float]:
    """What each may use: what is stated, or else a part of the rest in proportion to its need."""
    reserved = [replace(each, need=max(each.need, each.stated or 0)) for each in guests]
    least = min(_LEAST_PART, (memory - peak(reserved)) / len(guests))
    guests = [replace(each, need=max(each.need, least)) for each in guests]
    room = memory - DEVICE_CONTEXT * len(guests)
    given = {number: each.stated for number, each in enumerate(guests) if each.stated is not None}
    in_turns = {number: each for number, each in enumerate(guests) if each.waiting is not None}
    waiting = {number: each.waiting or 0 for number, each in in_turns.items()}
    always = [number for number in range(len(guests)) if number not in in_turns]

    def factor() -> float:
        """By which the needs that are still open can grow."""
        fixed = sum(given[number] for number in always if number in given)
        wanted = sum(guests[number].need for number in always if number not in given)
        factors = [(room - fixed) / wanted] if wanted else []
        for number, each in in_turns.items():
            others = sum(waiting.values()) - waiting[number]
            if number not in given:
                factors.append((room - fixed) / (wanted + others + each.need))
            elif wanted:
                factors.append((room - fixed - given[number]) / (wanted + others))
        return max(min(factors, default=1), 0)

    for number in always:
        if guests[number].role == "masker" and number not in given:
            need = guests[number].need
            given[number] = min(factor() * need, _MASKERS_FACTOR * need + _MASKERS_SLACK)
    growth = factor()
    given = {number: growth * guests[number].need for number in always} | given
    left = room - sum(given[number] for number in always)
    for number in in_turns:
        others = min(growth, _WAITING_FACTOR) * (sum(waiting.values()) - waiting[number])
        given.setdefault(number, max(left - others, 0))
    return [given[number] for number in range(len(guests))]
