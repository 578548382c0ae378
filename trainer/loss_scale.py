"""Dynamic loss scaling, which keeps gradients within the narrow range of float16.

The scale follows from the updates alone and is kept in checkpoints, so a replay repeats it.
"""

from collections.abc import Iterator

from rollstream.store.checkpoints import LossScale

# Powers of two, which round nothing.
FIRST = LossScale(value=2.0**16)
LEAST, MOST = 2.0**-8, 2.0**24
GROWTH_INTERVAL = 50
"""Updates without an overflow, after which the scale doubles."""


def attempts(scale: LossScale | None) -> Iterator[LossScale | None]:
    """The scales to try an update at, each after the one before has overflowed."""
    yield scale
    while scale and (scale := after_overflow(scale)):
        yield scale


def after_overflow(scale: LossScale) -> LossScale | None:
    """A quarter of the scale, since each attempt costs an update. None if it can go no lower."""
    return LossScale(value=max(scale.value / 4, LEAST)) if scale.value > LEAST else None


def after_update(scale: LossScale) -> LossScale:
    if scale.updates + 1 < GROWTH_INTERVAL:
        return LossScale(value=scale.value, updates=scale.updates + 1)
    return LossScale(value=min(scale.value * 2, MOST))
