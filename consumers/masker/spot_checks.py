"""Spot checks, which spare the masker a pass whose result the sampler or the trainer gives."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.base import ticket_number
from rollstream.schemas.rollouts import Group, sampled_logprobs

EVERY = 8
# On SmolLM2-135M rounding gives a mean gap of about 0.03 in bfloat16. float16 and TF32 have three
# more bits, and so an eighth of that.
_ROUNDING = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 0.15}


def rounding_bound(dtype: str, *, on_cpu: bool) -> float:
    """A mean gap between log-probs that rounding stays well below.

    `dtype` is a value of `model.dtype`. On a GPU, `auto` stands for the coarsest that it may be.
    """
    meant = {"auto": "float32"} if on_cpu else {"auto": "bfloat16", "float32": "tf32"}
    return _ROUNDING[meant.get(dtype, dtype)]


class SpotChecks:
    """Scores the first group and then every eighth, of the fresh ones and of the older ones.

    A fresh group was sampled by the newest version. One that differs from its record by more than
    `bound` ends the sparing for good. Older ones are spared only if `trainer_rescores`, that is if
    the trainer masks by log-probs of its own. The masker's pass then only keeps a wholly masked
    group out of a batch, so after such a group the next eight are scored.
    """

    def __init__(self, bound: float, *, trainer_rescores: bool) -> None:
        self._bound, self._trainer_rescores = bound, trainer_rescores
        self._seen: Counter[bool] = Counter()
        self._trusts = True
        self._to_score = 0

    def spares(self, group: Group, newest: int) -> bool:
        fresh = group.versions == [newest]
        if not (self._trusts and _is_own(group) and (fresh or self._trainer_rescores)):
            return False
        if self._to_score:
            self._to_score -= 1
            return False
        self._seen[fresh] += 1
        return self._seen[fresh] % EVERY != 1

    def note_wholly_masked(self) -> None:
        self._to_score = EVERY

    def compare(self, group: Group, scored: NDArray[np.float32], version: int) -> str | None:
        """Returns a notice for the user if this group ends the sparing."""
        if not (self._trusts and _is_own(group) and group.versions == [version]):
            return None
        gap = np.abs(scored - sampled_logprobs(group.trajectories)).mean()
        if gap <= self._bound:
            return None
        self._trusts = False
        return (
            f"the log-probs of {group.group} are a mean of {gap:.2g} from the masker's, and "
            f"rounding explains at most {self._bound:g}, so masker.spot_check now spares no group "
            "of its partition"
        )


def _is_own(group: Group) -> bool:
    """Whether the run's own engine sampled it, and not an outside producer's."""
    return ticket_number(group.group) is not None
