"""Comparing two versions on the same held-out rows, row by row."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from rollstream.algorithms.estimates import paired_difference
from rollstream.schemas.held_out import HeldOutScores
from rollstream.schemas.records import Comparison, gain

Change = Literal["broken", "fixed", "worse", "better", "unchanged"]


def change_of(before: HeldOutScores, after: HeldOutScores, row: int) -> Change | None:
    """What became of a row. None if either version left it out."""
    was, now = before.scores[row], after.scores[row]
    if was is None or now is None:
        return None
    if before.passed[row] != after.passed[row]:
        return "fixed" if after.passed[row] else "broken"
    if math.isclose(was, now, abs_tol=1e-12):
        return "unchanged"
    return "better" if gain(after.figure, now - was) > 0 else "worse"


def compare_scores(before: HeldOutScores, after: HeldOutScores) -> Comparison | None:
    """Compares the rows that both have scored, in all and by set. None if there is no such row."""
    by_set = {name: _compare(before, after, rows) for name, rows in after.rows_by_set().items()}
    sets = {name: each for name, each in by_set.items() if each}
    whole = _compare(before, after, range(len(after.scores)))
    return whole and whole.model_copy(update={"sets": sets or None})


def _compare(before: HeldOutScores, after: HeldOutScores, rows: Iterable[int]) -> Comparison | None:
    changes = {row: change for row in rows if (change := change_of(before, after, row))}
    if not changes:
        return None
    was, now = ([each.scores[row] or 0.0 for row in changes] for each in (before, after))
    difference = paired_difference(was, now, [after.weights[row] for row in changes])
    counts = Counter(changes.values())
    return Comparison(
        rows=len(changes),
        fixed=counts["fixed"],
        broken=counts["broken"],
        better=counts["better"],
        worse=counts["worse"],
        unchanged=counts["unchanged"],
        difference=difference,
    )
