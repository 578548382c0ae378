"""Judging at start-up whether a fast path differs from the plain model by rounding only."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rollstream.model.accelerator import uses_tf32
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

# Of the mean gap between log-probs. Rounding alone gives SmolLM2-135M 5e-6 in float32 and 0.07 in
# bfloat16. float16 and TF32 have three bits more than that. A wrong mask gives about 1.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.06, torch.bfloat16: 0.25}
_FAILURES = 3


def find_fault(
    probe: Callable[[int], float],
    device: torch.device,
    dtype: torch.dtype,
    agree: Callable[[bool], bool] = bool,
) -> str | None:
    """Why a fast path is wrong, if it is. `probe` takes a seed, and returns a `mean_gap`.

    On some random tokens a model magnifies rounding, so one probe decides nothing. In full float32
    one that agrees is proof. A narrower type's tolerance is wide, so it takes a majority of five.
    `agree` joins the verdicts of ranks that probe together.
    """
    tolerance = _TOLERANCES[torch.float16 if uses_tf32(device, dtype) else dtype]
    needed = 1 if tolerance == _TOLERANCES[torch.float32] else _FAILURES
    faults: list[str] = []
    for seed in range(needed + _FAILURES - 1):
        fault = attempt(lambda: _judge(probe(seed), tolerance))  # noqa: B023
        if not agree(fault is None):
            faults.append(fault or "it fails on another rank")
        if len(faults) == _FAILURES:
            return faults[0]
        if seed + 1 - len(faults) == needed:
            break
    return None


def attempt(check: Callable[[], str | None]) -> str | None:
    """The check's verdict, or what it raised: each architecture and compiler fails in its own way.

    Lack of memory and bad input say nothing about the fast path, so they are raised.
    """
    try:
        return check()
    except (torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error, 200)}"


def mean_gap(ours: Tensor, plain: Tensor, dtype: torch.dtype) -> float:
    """`dtype` is the model's."""
    if dtype == torch.float16 and not plain.isfinite().all():
        raise InputError("this model overflows in float16: set model.dtype=bfloat16, or float32")
    return (ours.float() - plain.float()).abs().mean().item()


def _judge(gap: float, tolerance: float) -> str | None:
    if gap <= tolerance:
        return None
    if math.isnan(gap):
        return "its results are not finite"
    return f"its results are {gap:.2g} from the plain model's, and rounding explains {tolerance:g}"
