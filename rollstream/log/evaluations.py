"""A run's evaluations as `control` has them, and which version is the best.

Every reader takes "best" from here. A record's `uri` only says that the version's files are kept.
"""

import math
from typing import Self

from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.records import Evaluation, Promotion, Rollback, Start, gain


def beats_base(result: Evaluation, base: Evaluation) -> bool:
    """Whether it did better than version 0, also on the rows that both scored. A tie is no gain."""
    was, now = base.score.mean, result.score.mean
    if math.isclose(was, now, abs_tol=1e-12) or gain(result.figure, now - was) < 0:
        return False
    paired = result.against_base
    return paired is None or gain(result.figure, paired.difference.mean) > 0


def is_better(new: Evaluation, kept: Evaluation, base: Evaluation | None) -> bool:
    """Ranks two trained versions. Of equals the later one wins, since it has seen more data."""

    def rank(each: Evaluation) -> tuple[bool, float]:
        return bool(base and beats_base(each, base)), gain(each.figure, each.score.mean)

    return rank(new) >= rank(kept)


class Evaluations:
    def __init__(self) -> None:
        self.all: list[Evaluation] = []
        self._promotes = False
        self._served = 0

    @classmethod
    async def read(cls, log: RunLog) -> Self:
        found = cls()
        async for entry in log.scan(Topic.CONTROL):
            found.add(entry.record)
        return found

    def add(self, record: object) -> None:
        """Takes any record of `control`, in their order."""
        match record:
            case Evaluation():
                self.all.append(record)
            case Promotion() | Rollback():
                self._served = record.version
            case Start():
                self._promotes = (record.recipe.get("gateway") or {}).get("serve") == "promoted"

    @property
    def standing(self) -> list[Evaluation]:
        """All but those that were measured again with the same setup, in the log's order."""
        newest = {(each.version, each.setup): each for each in self.all}
        return [each for each in self.all if newest[each.version, each.setup] is each]

    @property
    def by_version(self) -> dict[int, Evaluation]:
        """Each version's newest evaluation, whatever its setup."""
        return dict(sorted({each.version: each for each in self.all}.items()))

    @property
    def current(self) -> list[Evaluation]:
        """Each version's newest evaluation of the newest setup. Only these can be compared."""
        own = {each.version: each for each in self.all if each.setup == self.all[-1].setup}
        return [own[version] for version in sorted(own)]

    @property
    def base(self) -> Evaluation | None:
        return next((each for each in self.current if each.version == 0), None)

    @property
    def kept(self) -> Evaluation | None:
        """The best of the trained versions, whose files are kept. It may be of an older setup."""
        return next((each for each in reversed(self.all) if each.uri), None)

    @property
    def best_version(self) -> int | None:
        """Under promotion, this is the version that is served."""
        if self._promotes:
            return self._served
        if (kept := self.kept) is None:
            return 0 if self.base else None
        bases = [each for each in self.all if (each.version, each.setup) == (0, kept.setup)]
        return kept.version if not bases or beats_base(kept, bases[-1]) else 0

    @property
    def best(self) -> Evaluation | None:
        version = self.best_version
        return next((each for each in self.current if each.version == version), None)

    def verdict(self) -> str | None:
        """How the best trained version stands against version 0, for the end of a run."""
        base, kept = self.base, self.kept
        if self._promotes or base is None or kept is None or kept.setup != base.setup:
            return None
        name, was, now = kept.figure, base.score.mean, kept.score.mean
        if self.best_version == 0:
            return (
                f"no trained version beat version 0 on the held-out rows: its {name} is {was:.3f}, "
                f"and the nearest is version {kept.version} with {now:.3f}"
            )
        text = f"the best is version {kept.version}: held-out {name} {now:.3f}, from {was:.3f}"
        if (paired := kept.against_base) and paired.difference.low <= 0 <= paired.difference.high:
            text += f", which on {paired.rows:,} rows may be chance"
        return text
