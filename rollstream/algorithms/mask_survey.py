"""What many masks would do to the same scored samples, counted by lag and by token probability."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.masks import ICEPOP, KPOP, reject
from rollstream.algorithms.staleness import token_versions
from rollstream.schemas.recipe.algorithm import RejectionSampling
from rollstream.schemas.rollouts import Sample, sampled_logprobs

_NAMED = {ICEPOP: "IcePop", KPOP: "KPop", RejectionSampling(): "default"}
_CANDIDATES = [
    RejectionSampling(lower=0.8, upper=1.25),
    RejectionSampling(lower=0.5, upper=2),
    ICEPOP,
    RejectionSampling(lower=0.2, upper=5),
    RejectionSampling(upper=2),
    RejectionSampling(),
    *(RejectionSampling(metric="binary_kl", upper=upper) for upper in (0.02, 0.1, 0.5)),
    KPOP,
    *(RejectionSampling(metric="kl_k1", upper=upper) for upper in (0.5, 2)),
    *(RejectionSampling(metric="kl_k2", upper=upper) for upper in (0.1, 0.5, 2)),
    *(RejectionSampling(metric="kl_k3", upper=upper) for upper in (0.1, 0.5, 2)),
]

# Each bin's name, with its least value.
LAG_BINS = {"0": 0, "1": 1, "2": 2, "3-4": 3, "5-8": 5, "9-16": 9, "17-32": 17, "33+": 33}
PROBABILITY_BINS = {
    "<0.001": 0.0,
    "0.001-0.01": 0.001,
    "0.01-0.1": 0.01,
    "0.1-0.5": 0.1,
    "0.5-0.9": 0.5,
    "0.9-1": 0.9,
}


@dataclass
class TokenCounts:
    cells: NDArray[np.int64] = field(
        default_factory=lambda: np.zeros((len(LAG_BINS), len(PROBABILITY_BINS)), np.int64)
    )

    def add(self, cells: NDArray[np.intp]) -> None:
        self.cells += np.bincount(cells, minlength=self.cells.size).reshape(self.cells.shape)

    @property
    def total(self) -> int:
        return int(self.cells.sum())

    @property
    def by_lag(self) -> dict[str, int]:
        return dict(zip(LAG_BINS, self.cells.sum(1).tolist(), strict=True))

    @property
    def by_probability(self) -> dict[str, int]:
        return dict(zip(PROBABILITY_BINS, self.cells.sum(0).tolist(), strict=True))


@dataclass
class SurveyedMask:
    settings: RejectionSampling
    names: list[str]
    masked: TokenCounts = field(default_factory=TokenCounts)
    capped: int = 0
    """Tokens that it keeps with a weight changed by a bound."""


class MaskSurvey:
    """Counts what each mask would drop. It keeps no samples, so its size is fixed."""

    def __init__(self, own: RejectionSampling | None) -> None:
        names = {each: [_NAMED[each]] if each in _NAMED else [] for each in _CANDIDATES}
        if own is not None:
            names.setdefault(own, []).append("this run")
        self.masks = [SurveyedMask(*each) for each in names.items()]
        self.tokens = TokenCounts()
        self.samples = self.unscored_samples = 0
        self.non_finite_tokens = 0
        """Every mask drops these, so they are in no other count."""

    def add(self, sample: Sample) -> None:
        scored = sample.scored_logprobs
        if scored is None or sample.scored_version is None:
            self.unscored_samples += 1
            return
        behaviour = sampled_logprobs(sample.trajectories)
        lengths = [trajectory.sampled_count for trajectory in sample.trajectories]
        finite = np.isfinite(scored) & np.isfinite(behaviour)
        cells = _cells(sample.scored_version - token_versions(sample.trajectories), behaviour)

        self.samples += 1
        self.non_finite_tokens += int(np.count_nonzero(~finite))
        self.tokens.add(cells[finite])
        for mask in self.masks:
            verdict = reject(scored, behaviour, lengths, mask.settings)
            mask.masked.add(cells[finite & ~verdict.keep])
            mask.capped += verdict.clamped


def _cells(lags: NDArray[np.int64], logprobs: NDArray[np.float32]) -> NDArray[np.intp]:
    rows = np.digitize(lags, list(LAG_BINS.values())[1:])
    columns = np.digitize(logprobs, np.log(list(PROBABILITY_BINS.values())[1:]))
    return rows * len(PROBABILITY_BINS) + columns
