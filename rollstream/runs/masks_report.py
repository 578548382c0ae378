"""A survey of masks, as tables for a person or as one object for a program."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollstream.algorithms.mask_survey import MaskSurvey, SurveyedMask, TokenCounts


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

    def lines(self) -> Iterator[str]:
        survey, total = self.survey, self.survey.tokens.total
        overall = [
            ["", "capped", "masked"],
            ["tokens", "", f"{total:,}"],
            *(
                [_label(mask), _percent(mask.capped, total), _percent(mask.masked.total, total)]
                for mask in survey.masks
            ),
        ]
        by_lag = self._columns(lambda counts: counts.by_lag, "lag ")
        by_probability = self._columns(lambda counts: counts.by_probability, "")

        yield f"% of the tokens of {survey.samples:,} samples, by their lag at the masker"
        yield from _aligned([left + right for left, right in zip(overall, by_lag, strict=True)])
        yield ""
        yield "% masked, by the probability that the sampler gave the token"
        yield from _aligned([a[:1] + b for a, b in zip(overall, by_probability, strict=True)])
        yield ""
        yield from self._caveats()

    def _columns(
        self, split: Callable[[TokenCounts], dict[str, int]], prefix: str
    ) -> list[list[str]]:
        sizes = {name: size for name, size in split(self.survey.tokens).items() if size}
        return [
            [prefix + name for name in sizes],
            [f"{size:,}" for size in sizes.values()],
            *(
                [_percent(split(mask.masked)[name], size) for name, size in sizes.items()]
                for mask in self.survey.masks
            ),
        ]

    def _caveats(self) -> Iterator[str]:
        survey = self.survey
        yield "Samples age further before they are trained, and the trainer masks them again."
        if self.trainer_masked_share is not None:
            yield f"After both masks, this run's steps masked {self.trainer_masked_share:.2%}."
        yield f"Wholly masked groups leave no sample to count: {self.wholly_masked_groups:,} here."
        if survey.unscored_samples:
            yield f"Samples without scores are left out: {survey.unscored_samples:,}."
        if survey.non_finite_tokens:
            yield f"Tokens without a finite log-prob are left out: {survey.non_finite_tokens:,}."
        if self.trimmed:
            yield "The oldest samples have been deleted from the log."


def _counts(counts: TokenCounts) -> dict[str, Any]:
    return {"total": counts.total, "by_lag": counts.by_lag, "by_probability": counts.by_probability}


def _label(mask: SurveyedMask) -> str:
    settings = mask.settings
    lower = "up" if settings.lower is None else f"{settings.lower:g}"
    words = [f"{settings.metric} {lower} to {settings.upper:g}"]
    if settings.level == "sequence":
        words.append(f"sequence {settings.agg}")
    if settings.action == "clamp":
        words.append("clamped")
    return ", ".join(words) + (f" ({', '.join(mask.names)})" if mask.names else "")


def _percent(count: int, total: int) -> str:
    if not count:
        return "0"
    share = 100 * count / total
    return "<0.01" if share < 0.01 else f"{share:.2f}"


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])
