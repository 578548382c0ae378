"""How long a run still needs."""

from collections.abc import Sequence
from statistics import fmean

RECENT_STEPS = 20


def eta_seconds(step_seconds: Sequence[float], steps_left: int) -> float | None:
    """The time left at the pace of these steps, oldest first. The first may include a start-up."""
    recent = step_seconds[1:][-RECENT_STEPS:]
    return fmean(recent) * steps_left if recent and steps_left > 0 else None


def in_time_units(seconds: float) -> str:
    """Such as `40 s`, `12 min`, `3 h 05 min` or `2 d 4 h`."""
    if seconds < 99.5:
        return f"{max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(min(seconds, 1e12) / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"
