"""`rollstream masks`: what each metric and threshold would have masked, as tables."""

import json
from collections.abc import Callable, Iterator

from rollstream.algorithms.mask_survey import MaskSurvey, SurveyedMask, TokenCounts
from rollstream.runs.attach import RunRef
from rollstream.runs.masks import MaskReport, read_report
from rollstream.terminal import say


def command(ref: RunRef, as_json: bool) -> None:
    report = ref.ask(read_report)
    for line in [json.dumps(report.as_dict())] if as_json else _tables(report):
        say(line)


def _tables(report: MaskReport) -> Iterator[str]:
    survey, total = report.survey, report.survey.tokens.total
    overall = [
        ["", "capped", "masked"],
        ["tokens", "", f"{total:,}"],
        *(
            [_label(mask), _percent(mask.capped, total), _percent(mask.masked.total, total)]
            for mask in survey.masks
        ),
    ]
    by_lag = _columns(survey, lambda counts: counts.by_lag, "lag ")
    by_probability = _columns(survey, lambda counts: counts.by_probability, "")

    yield f"% of the tokens of {survey.samples:,} samples, by their lag at the masker"
    yield from _aligned([left + right for left, right in zip(overall, by_lag, strict=True)])
    yield ""
    yield "% masked, by the probability that the sampler gave the token"
    yield from _aligned([a[:1] + b for a, b in zip(overall, by_probability, strict=True)])
    yield ""
    yield from _caveats(report)


def _columns(
    survey: MaskSurvey, split: Callable[[TokenCounts], dict[str, int]], prefix: str
) -> list[list[str]]:
    sizes = {name: size for name, size in split(survey.tokens).items() if size}
    return [
        [prefix + name for name in sizes],
        [f"{size:,}" for size in sizes.values()],
        *(
            [_percent(split(mask.masked)[name], size) for name, size in sizes.items()]
            for mask in survey.masks
        ),
    ]


def _caveats(report: MaskReport) -> Iterator[str]:
    survey = report.survey
    yield "Samples age further before they are trained, and the trainer masks them again."
    if report.trainer_masked_share is not None:
        yield f"After both masks, this run's steps masked {report.trainer_masked_share:.2%}."
    yield f"Wholly masked groups leave no sample to count: {report.wholly_masked_groups:,} here."
    if survey.unscored_samples:
        yield f"Samples without scores are left out: {survey.unscored_samples:,}."
    if survey.non_finite_tokens:
        yield f"Tokens without a finite log-prob are left out: {survey.non_finite_tokens:,}."
    if report.trimmed:
        yield "The oldest samples have been deleted from the log."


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
