"""Finding the groups that a step fails on, so that the run goes on without them.

After a step has failed, or a trainer has died in it, each of its groups gets a trial: its gradient
is computed alone, and discarded. No `weights` event names a group that fails its trial, and a
trial changes nothing, so recovery and replay need not know of either.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from rollstream.algorithms.admission import untrainable
from rollstream.log.attempts import Attempts
from rollstream.log.commits import require_not_replaced
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import BadBatch, BadRecord, RecordsGone, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Progress, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.trainer.intake import Intake
from rollstream.trainer.outline import SampleOutline, outline_of
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import STAGE, Queued
from rollstream.trainer.step import schedule, train
from rollstream.trainer.worker_group import WorkerGroup

Suspect = Sample | SampleOutline

# If so many groups fail and nothing is known to work, the fault is the recipe's or the model's.
_TOO_MANY = 4


class Screening:
    def __init__(
        self,
        recipe: Recipe,
        log: RunLog,
        workers: WorkerGroup,
        publisher: Publisher,
        intake: Intake,
    ) -> None:
        self._recipe, self._log, self._workers = recipe, log, workers
        self._publisher, self._intake = publisher, intake
        self._attempts = Attempts(recipe, log, STAGE)

    async def attempt(self, batch: list[Queued], step: Callable[[], Awaitable[None]]) -> bool:
        """Runs the step. False if it dropped some groups instead, and put the others back."""
        samples = [queued.sample for queued in batch]
        suspects = [each for each in samples if self._attempts.failures(each.group)]
        if suspects and await self._drop_culprits(batch, suspects):
            return False
        try:
            with self._attempts.at(*(s.group for s in samples), alone=False, blames=_ends_trainer):
                await step()
        except BadBatch as failure:
            if not await self._drop_culprits(batch, samples):
                raise
            if failure.after_update:
                raise RollstreamError(
                    "a group was dropped in the middle of a step, so the trainer must recover "
                    f"version {self._publisher.version}"
                ) from None
            return False
        return True

    async def _drop_culprits(self, batch: list[Queued], suspects: list[Suspect]) -> bool:
        # With no version on its way, a crash from here on is a trial's and not a delivery's.
        await self._publisher.settle()
        await require_not_replaced(self._log, self._publisher.version)
        faults = await self._culprits(suspects)
        for group, fault in faults.items():
            drop = Drop(group=group, stage=STAGE, reason=fault.reason, detail=str(fault))
            await self._log.write(Topic.DROPS, drop)
        if faults:
            self._intake.put_back([each for each in batch if each.sample.group not in faults])
        return bool(faults)

    async def _culprits(self, suspects: list[Suspect]) -> dict[str, BadRecord]:
        attempts = self._attempts
        known: dict[str, BadRecord] = {}
        failed: list[tuple[Suspect, BadBatch]] = []
        for sample in suspects:
            if fault := await attempts.verdict(sample.group, self._name(sample)):
                known[sample.group] = fault
                continue
            try:
                with attempts.at(sample.group, alone=True, blames=_ends_trainer):
                    await self._trial(sample)
            except BadBatch as failure:
                failed.append((sample, failure))
        none_passed = len(known) + len(failed) == len(suspects)
        if failed and none_passed:
            if control := await self._last_trained():
                await self._trial(control)  # if this fails too, the weights are at fault
            elif len(failed) >= _TOO_MANY:
                raise failed[0][1]
        for sample, failed_with in failed:
            fault = BadRecord(failed_with.reason, str(failed_with))
            known[sample.group] = await attempts.blame(
                sample.group, self._name(sample), fault, weight=int(none_passed)
            )
        return known

    async def _trial(self, sample: Suspect) -> None:
        """Raises what a step on this group alone would, and changes nothing."""
        version, baseline = self._publisher.version, self._publisher.baseline
        progress = Progress(done=version, total=self._recipe.train.steps)
        step = schedule(self._recipe, [sample], version, baseline, progress)
        await self._workers.execute(train, replace(step, trial=True))

    def _name(self, sample: Suspect) -> str:
        longest = max(outline_of(sample, self._recipe).sizes)
        rewards = f"rewards {min(sample.rewards):g} to {max(sample.rewards):g}"
        return f"the group {sample.group} (rollouts of up to {longest:,} tokens, {rewards})"

    async def _last_trained(self) -> Sample | None:
        event = await self._log.newest(Topic.WEIGHTS, Weights)
        spans = event.spans[-1:] if event else []
        with suppress(RecordsGone):
            for sample in await self._log.fetch(Topic.SAMPLES, Sample, spans):
                return None if untrainable(sample, self._recipe) else sample
        return None


def _ends_trainer(error: Exception) -> bool:
    return not isinstance(error, BadBatch)
