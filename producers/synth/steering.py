"""Turns a run's pass rates into advice, and into each plan's share of the next round."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rollstream.data.scenarios import reference_actions, scenario_text
from rollstream.producers.synth.steps import Data

_EXAMPLES = {"sometimes_solved": 4, "always_solved": 2, "never_solved": 2}
_LEAST_WEIGHT = 0.1  # so that a plan that was rewritten gets to show it


class PassRate(NamedTuple):
    """How a task fared in a run."""

    row: dict[str, Any]
    passed: int
    tried: int

    @property
    def kind(self) -> str:
        if not self.passed:
            return "never_solved"
        return "always_solved" if self.passed == self.tried else "sometimes_solved"


def advice(rates: Sequence[PassRate], plan: int) -> Data:
    """Examples from the plan's own tasks, or from all if the run had none of those."""
    own = [each for each in rates if each.row.get("plan") == plan] or rates
    found: Data = {}
    for kind, count in _EXAMPLES.items():
        alike = [each for each in own if each.kind == kind]
        alike.sort(key=lambda each: abs(each.passed / each.tried - 0.5))
        examples = [
            {"user": scenario_text(each.row)[:500], "actions": reference_actions(each.row)}
            for each in alike[:count]
        ]
        found[kind] = {"tasks": len(alike), "examples": examples}
    return found


def shares(rates: Sequence[PassRate], plans: int, total: int) -> list[int]:
    """Each plan's number of tasks: more for those whose tasks are neither solved nor hopeless."""
    teaching: dict[int, list[bool]] = defaultdict(list)
    for each in rates:
        if isinstance(plan := each.row.get("plan"), int):
            teaching[plan].append(each.kind == "sometimes_solved")
    usual = fmean(each.kind == "sometimes_solved" for each in rates) if rates else 0
    weights = [_LEAST_WEIGHT + fmean(teaching[plan] or [usual]) for plan in range(plans)]
    counts = [1] * plans
    for _ in range(total - plans):
        counts[max(range(plans), key=lambda plan: weights[plan] / counts[plan])] += 1
    return counts
