"""What measures a version, whichever way the run trains."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from rollstream.data import evaluation_tasks
from rollstream.log.run_log import RunLog
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Estimate, Evaluation, StoredVersion


class Measures(NamedTuple):
    metrics: dict[str, Estimate]
    rows: int
    left_out: Counter[str]


class NothingMeasured(RollstreamError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"no row could be evaluated: {cause}")


class Judge(Protocol):
    """It begins with version 0."""

    async def load(self, weights: StoredVersion) -> None: ...

    async def measure(self) -> Measures: ...


def is_better(new: Evaluation, best: Evaluation) -> bool:
    """Of equals the later one, which has seen more data."""
    if "reward" in new.metrics:
        return new.metrics["reward"].mean >= best.metrics["reward"].mean
    return new.metrics["loss"].mean <= best.metrics["loss"].mean


@asynccontextmanager
async def open_judge(recipe: Recipe, log: RunLog | None = None) -> AsyncIterator[Judge]:
    """With a log, it is the evaluator of that run."""
    tasks = evaluation_tasks(recipe)
    if recipe.offline:
        from rollstream.producers.evaluation.by_loss import LossJudge

        judge = await LossJudge.start(recipe, tasks)
        if log and judge.notice:
            await log.report("evaluator", "notice", judge.notice)
        yield judge
    else:
        from rollstream.producers.evaluation.by_reward import RewardJudge
        from rollstream.producers.policy.loading import open_policy

        async with open_policy(recipe, log, "evaluator") as policy:
            yield RewardJudge(recipe, tasks, policy)
