"""Checks at start-up that a fast path differs from the plain model by rounding only."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.model.accelerator import uses_tf32
from rollstream.model.architecture import attention_window, head_shape
from rollstream.model.attention_masks import Attention
from rollstream.model.layouts import dense_mask
from rollstream.model.sparse_attention import attention_for, attention_in
from rollstream.model.tree import PrefixTree, pack
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.rollouts import Segment, Trajectory

# Of the mean gap between log-probs. Rounding alone gives SmolLM2-135M 5e-6 in float32 and 0.07 in
# bfloat16. float16 and TF32 have three bits more than that. A wrong mask gives about 1.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.06, torch.bfloat16: 0.25}
_FAILURES = 3
_CPU = torch.device("cpu")
_WINDOW = 150
"""Shorter than the probe's longest paths, and longer than a tile."""
_KERNEL_TOLERANCE = 0.02
"""Of one token's relative error. bfloat16 gives a tenth of it, and one key too many twice."""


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
    """The mean distance of a fast path's results from the plain model's, which is in `dtype`."""
    if dtype == torch.float16 and not plain.isfinite().all():
        raise InputError("this model overflows in float16: set model.dtype=bfloat16, or float32")
    return (ours.float() - plain.float()).abs().mean().item()


def _judge(gap: float, tolerance: float) -> str | None:
    if gap <= tolerance:
        return None
    if math.isnan(gap):
        return "its results are not finite"
    return f"its results are {gap:.2g} from the plain model's, and rounding explains {tolerance:g}"


def kernel_fault(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, trains: bool
) -> str | None:
    """How the sparse kernels differ from the plain formula on random heads, if they do."""
    tree, (heads, key_heads, width) = _probe_tree(), head_shape(model)
    generator = torch.Generator().manual_seed(0)
    *qkv, upstream = (
        torch.randn(1, count, len(tree), width, generator=generator).to(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    def results(
        attention: Attention, where: torch.device, kind: torch.dtype, window: int | None
    ) -> list[Tensor]:
        given = [each.to(where, kind, copy=True) for each in qkv]
        for each in given:
            each.requires_grad_(trains)
        with torch.set_grad_enabled(trains):
            output = attention(given, width**-0.5, window)
        slopes = torch.autograd.grad(output, given, upstream.to(where, kind)) if trains else ()
        return [each.detach().to(_CPU, torch.float32) for each in (output, *slopes)]

    names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
    for window in (None, _WINDOW) if attention_window(model) else (None,):
        mask = dense_mask(tree, _CPU, torch.float32)
        if window is not None:
            too_old = tree.positions[:, None] - tree.positions >= window
            mask.masked_fill_(torch.from_numpy(too_old), -torch.inf)
        plain = results(attention_in(mask), _CPU, torch.float32, window)
        ours = results(attention_for(tree, device, dtype), device, dtype, window)
        for name, found, expected in zip(names, ours, plain, strict=False):
            errors, sizes = (each[0].norm(dim=(0, 2)) for each in (found - expected, expected))
            if not (worst := (errors / (sizes + sizes.mean())).max().item()) <= _KERNEL_TOLERANCE:
                return f"the kernel's {name} is wrong, by {worst:.0%}"
    return None


def probe_trajectories(tokens: np.ndarray, prompt: int, replies: list[int]) -> list[Trajectory]:
    """Replies of these lengths to one prompt, from consecutive tokens."""
    first, *rest = np.split(tokens.astype(np.int32), np.cumsum([prompt, *replies]))[:-1]
    return [
        Trajectory(
            group="probe",
            group_size=len(rest),
            rollout=str(index),
            segments=[
                Segment(tokens=first),
                Segment(tokens=reply, logprobs=np.zeros(len(reply), np.float32), version=0),
            ],
        )
        for index, reply in enumerate(rest)
    ]


def _probe_tree() -> PrefixTree:
    """Two groups, with tiles that are seen wholly, partly and not at all."""
    tokens = np.arange(480)
    short = probe_trajectories(tokens[330:], 70, [40, 40])
    return pack(short + probe_trajectories(tokens, 140, [60, 60, 70]))
