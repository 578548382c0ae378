"""The lines of the charts, for a range of steps, and their values at one step."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json

from rollstream.dashboard.curves import Curve
from rollstream.dashboard.follower import MetricsFollower
from rollstream.dashboard.layout import EVAL, MAX_LINES, Chart, charts_for, in_natural_order

_LAST_STEP = 2**53
Step = Annotated[int, Field(ge=0, le=_LAST_STEP)]
Names = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=MAX_LINES)]


class Wanted(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    first: Step = 0
    last: Step = _LAST_STEP
    smooth: float = Field(0, ge=0, le=0.999)
    added: Json[Names] = []
    """The metrics that the reader has picked."""


def drawing(runs: Sequence[MetricsFollower], wanted: Wanted) -> dict[str, Any]:
    """Every chart with its lines, and the names of all metrics."""
    names, charts = _charts(runs, wanted)
    drawn: list[dict[str, Any]] = []
    for chart in charts:
        lines = [
            {"run": number, "name": name, "label": label} | _line(run, name, curve, wanted)
            for number, run in enumerate(runs)
            for name, label in chart.lines.items()
            if len((curve := run.curve(name)).versions)
        ]
        drawn.append(chart._asdict() | {"lines": lines})
    ends = [end for chart in drawn for line in chart["lines"] for end in line["extent"]]
    extent = [min(ends), max(ends)] if ends else None
    return {"charts": drawn, "names": in_natural_order(names), "extent": extent}


def values_at(runs: Sequence[MetricsFollower], wanted: Wanted) -> list[dict[str, Any]]:
    """For each run, each drawn metric's point at the step `last`, or else its last one before."""
    names = {name for chart in _charts(runs, wanted)[1] for name in chart.lines}

    def read(name: str, curve: Curve) -> dict[str, Any]:
        smooth = _smoothed(name, curve, wanted)
        return {"point": curve.at(wanted.last), "smooth": smooth and smooth.at(wanted.last)}

    return [{name: read(name, run.curve(name)) for name in names} for run in runs]


def _charts(runs: Sequence[MetricsFollower], wanted: Wanted) -> tuple[set[str], list[Chart]]:
    names = {name for run in runs for name in run.names()}
    sets = {name for run in runs for each in run.reading.evaluations for name in each.sets}
    return names, charts_for(names, sets, wanted.added, compares=len(runs) > 1)


def _smoothed(name: str, curve: Curve, wanted: Wanted) -> Curve | None:
    is_smoothed = wanted.smooth and name != "lr" and not name.startswith(EVAL)
    return curve.smoothed(wanted.smooth) if is_smoothed else None


def _line(run: MetricsFollower, name: str, curve: Curve, wanted: Wanted) -> dict[str, Any]:
    whole = curve.between(wanted.first, wanted.last)
    shown = whole.thinned()
    line: dict[str, Any] = {
        "points": shown.points(),
        "is_thinned": len(shown.versions) < len(whole.versions),
        "extent": curve.versions[[0, -1]].tolist(),
    }
    if smooth := _smoothed(name, curve, wanted):
        line["smooth"] = smooth.between(wanted.first, wanted.last).thinned().points()
    if name.startswith(EVAL):
        figure, best = name.removeprefix(EVAL), run.reading.best
        drawn = set(shown.versions.tolist())
        line["intervals"] = [
            (each.version, estimate.low, estimate.high)
            for each in run.reading.evaluations
            if each.version in drawn and (estimate := each.metrics.get(figure))
        ]
        # The best is chosen by one figure over all rows, and another line may peak elsewhere.
        if best and figure == best.figure:
            line["best"] = best.version
    return line
