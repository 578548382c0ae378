"""`rollstream masks`: what each metric and threshold would have masked in a run."""

import json
import logging
from collections import defaultdict

from rollstream.algorithms.mask_survey import MaskSurvey
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.masks_report import MaskReport
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Drop, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.terminal import say


def command(run: str, bootstrap: str | None, as_json: bool) -> None:
    async def read() -> MaskReport:
        async with attach(run, bootstrap) as attached:
            return await read_report(attached)

    logging.disable()
    report = run_until_interrupted(read())
    if as_json:
        print(json.dumps(report.as_dict()))
        return
    for line in report.lines():
        say(line)


async def read_report(run: AttachedRun) -> MaskReport:
    log, recipe = run.log, run.recipe
    if recipe.offline:
        raise InputError(
            f"the run {log.name!r} is offline ({recipe.algorithm}): it samples nothing, "
            "so no mask applies"
        )
    survey = MaskSurvey(recipe.rejection_sampling)
    await _count_samples(log, survey)
    report = MaskReport(
        survey,
        wholly_masked_groups=await _wholly_masked_groups(log),
        trainer_masked_share=await _trainer_masked_share(log),
        trimmed=any((await log.starts(Topic.SAMPLES)).values()),
    )
    if not survey.tokens.total:
        raise InputError(f"the run {log.name!r} has no scored tokens: {_why_nothing(run, report)}")
    return report


def _why_nothing(run: AttachedRun, report: MaskReport) -> str:
    if not run.recipe.masker_scores or report.survey.unscored_samples:
        return "its masker did not score. That needs masker.score=true and a rejection_sampling"
    if report.wholly_masked_groups:
        return "its groups were wholly masked. Widen the bounds of rejection_sampling"
    return "no sample is on its log. `rollstream ledger` shows what became of its groups"


async def _count_samples(log: RunLog, survey: MaskSurvey) -> None:
    """Tells a repeat as the stages do, without holding every group's name."""
    partitions: dict[int, ClosedGroups] = defaultdict(ClosedGroups)
    async for entry in log.scan(Topic.SAMPLES):
        sample, seen = entry.record, partitions[entry.span.partition]
        if isinstance(sample, Sample) and sample.group not in seen:
            survey.add(sample)
            seen.raise_floor(sample.floor)
            seen.close(sample.group, Mark(offset=entry.span.last))
            seen.take_unsaved()
            seen.forget(entry.span.first)


async def _wholly_masked_groups(log: RunLog) -> int:
    drops = (entry.record async for entry in log.scan(Topic.DROPS))
    return len({d.group async for d in drops if isinstance(d, Drop) and d.reason == "all_masked"})


async def _trainer_masked_share(log: RunLog) -> float | None:
    sampled = kept = 0.0
    async for entry in log.scan(Topic.WEIGHTS):
        if isinstance(event := entry.record, Weights):
            sampled += event.metrics.get("sampled_tokens", 0)
            kept += event.metrics.get("kept_tokens", 0)
    return (sampled - kept) / sampled if sampled else None
