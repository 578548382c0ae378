"""Two versions on the same rows: the counts, the paired interval, and which is the best."""

import numpy as np
import pytest

from rollstream.algorithms.comparison import compare_scores
from rollstream.algorithms.estimates import paired_difference
from rollstream.log.evaluations import Evaluations, is_better
from rollstream.schemas.records import Estimate, Evaluation, Promotion, Start
from tests.support.held_out import measures_of

TRIALS = 1000


def flips(fixed, broken, offset=0.0):
    def draw(random, count):
        kinds = random.choice(3, count, p=[fixed, broken, 1 - fixed - broken])
        same = random.integers(2, size=count)
        before, after = (np.where(kinds == 2, same, kinds == kind) for kind in (1, 0))
        return before + offset, after + offset, 1

    return draw, fixed - broken


def four_samples(random, count):
    chance = random.uniform(0, 0.8, count)
    return random.binomial(4, chance) / 4, random.binomial(4, chance + 0.15) / 4, 1


def scores(random, count):
    difficulty = random.normal(0, 10, count)
    return difficulty, difficulty + random.normal(2, 0.5, count), 1


def token_losses(random, count):
    """Long rows gain more, so the mean over tokens is not the mean over rows."""
    tokens, before = random.choice([10, 30], count), random.uniform(2, 4, count)
    return before, before - tokens / 30 + random.normal(0, 0.3, count), tokens


CASES = {
    "flips": flips(0.3, 0.1),
    "rare flips": flips(0.05, 0.02),
    "flips over a format reward": flips(0.15, 0.15, offset=0.1),
    "four samples": (four_samples, 0.15),
    "scores": (scores, 2),
    "token losses": (token_losses, -(10 / 3 + 30) / 40),
}


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("case", CASES)
def test_the_paired_interval_covers_the_true_difference_about_95_times_in_100(case, count):
    (draw, truth), random = CASES[case], np.random.default_rng(count)
    found = [paired_difference(*draw(random, count)) for _ in range(TRIALS)]
    covered = np.mean([each.low <= truth <= each.high for each in found])
    # With one change expected in all, no interval can miss 5 times in 100 and never more.
    most = 1 if (case, count) == ("rare flips", 20) else 0.98
    assert 0.93 <= covered <= most


def test_the_interval_has_the_textbook_values():
    # Student's sleep data: 1.58, from 0.70 to 2.46.
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = paired_difference(before, after)
    assert (found.mean, found.low, found.high) == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-3)
    # Bonett and Price, with no change in 18 rows: 0 ± 1.96 √(2/20 / 20).
    assert paired_difference([1] * 18, [1] * 18).high == pytest.approx(0.1386, abs=1e-4)


def test_each_row_that_both_scored_has_one_change_in_all_and_in_its_set():
    before = measures_of({"a": [0, 0, 1, 1], "b": [0.2, 0.5, None, 1], "c": [None]})
    after = measures_of({"a": [1, 1, 0, 1], "b": [0.5, 0.2, 1, None], "c": [1]})
    found = compare_scores(before.scores(0, {}), after.scores(1, {}))

    def counts(each):
        return each.rows, each.fixed, each.broken, each.better, each.worse, each.unchanged

    assert counts(found) == (6, 2, 1, 1, 1, 1)
    assert found.difference.mean == pytest.approx(1 / 6)
    by_set = {name: counts(each) for name, each in found.sets.items()}
    assert by_set == {"a": (4, 2, 1, 0, 0, 1), "b": (2, 0, 0, 1, 1, 0)}
    assert before.evaluation(0).summary().endswith("\n  c, 0 rows: all were left out")


def measured(version, mean, figure="reward", setup="one", kept=True):
    """As the first release logged it: `uri` marks the best of the trained versions."""
    metrics = {figure: Estimate(mean=mean, low=mean, high=mean)}
    uri = f"v{version}" if version and kept else None
    return Evaluation(version=version, metrics=metrics, rows=9, setup=setup, uri=uri)


def evaluations(*records):
    found = Evaluations()
    for each in records:
        found.add(each)
    return found


@pytest.mark.parametrize(
    ("records", "best"),
    [
        ([], None),
        ([measured(0, 0.5)], 0),
        ([measured(0, 0.5), measured(2, 0.4)], 0),
        ([measured(0, 0.3), measured(2, 0.1 + 0.2)], 0),
        ([measured(0, 0.5), measured(2, 0.6), measured(4, 0.55, kept=False)], 2),
        ([measured(0, 2.0, "loss"), measured(2, 2.5, "loss")], 0),
        ([measured(0, 2.0, "loss"), measured(2, 1.5, "loss")], 2),
        ([measured(2, 0.1)], 2),
        ([measured(0, 0.1), measured(2, 0.6), *(measured(n, 0.7, setup="b") for n in (0, 2))], 0),
    ],
)
def test_the_best_counts_version_0_and_a_tie_is_no_gain(records, best):
    found = evaluations(*records)
    assert (found.best_version, found.best and found.best.version) == (best, best)
    assert not any("best" in each.summary() for each in records)


def test_a_version_does_not_win_by_failing_on_the_hard_rows():
    base, dodges = measures_of([1, 1, 0, 0]), measures_of([1, 1, None, None])
    paired = compare_scores(base.scores(0, {}), dodges.scores(1, {}))
    result = dodges.evaluation(1).model_copy(update={"against_base": paired, "uri": "v1"})
    assert result.score.mean == 1
    assert evaluations(base.evaluation(0), result).best_version == 0
    assert is_better(measures_of([1, 1, 1, 0]).evaluation(2), result, base.evaluation(0))


def test_under_promotion_the_best_is_the_served_version():
    start = Start(recipe={"gateway": {"serve": "promoted"}}, rollstream="0")
    records = [start, measured(0, 0.5), measured(2, 0.9, kept=False)]
    assert evaluations(*records).best_version == 0
    assert evaluations(*records, Promotion(version=2, uri="v2", checksum="")).best_version == 2
