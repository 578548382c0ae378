"""What each metric and threshold would have masked in a run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollstream.algorithms.mask_survey import MaskSurvey, TokenCounts
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Drop, Weights
from rollstream.schemas.rollouts import Sample


@dataclass(frozen=True)
class MaskReport:
    survey: MaskSurvey
    wholly_masked_groups: int
    trainer_masked_share: float | None
    """What the run's steps really masked. Unset before the first."""
    trimmed: bool
    """Whether the oldest samples have been deleted."""

    def as_dict(self) -> dict[str, Any]:
        survey = self.survey
        return {
            "samples": survey.samples,
            "unscored_samples": survey.unscored_samples,
            "non_finite_tokens": survey.non_finite_tokens,
            "wholly_masked_groups": self.wholly_masked_groups,
            "trainer_masked_share": self.trainer_masked_share,
            "trimmed": self.trimmed,
            "tokens": _counts(survey.tokens),
            "masks": [
                {
                    "names": mask.names,
                    "rejection_sampling": mask.settings.model_dump(),
                    "masked_share": mask.masked.total / survey.tokens.total,
                    "masked": _counts(mask.masked),
                    "capped": mask.capped,
                }
                for mask in survey.masks
            ],
        }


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
    """Counts each group once. Like the stages, it does not hold every group's name for that."""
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


def _counts(counts: TokenCounts) -> dict[str, Any]:
    return {"total": counts.total, "by_lag": counts.by_lag, "by_probability": counts.by_probability}
