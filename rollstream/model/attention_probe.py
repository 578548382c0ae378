"""Checking a device's block-sparse attention kernels against the plain formula."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.model.architecture import attention_window, head_shape
from rollstream.model.layouts import dense_mask
from rollstream.model.sparse_attention import Attention, attention_for, attention_in
from rollstream.model.tree import PrefixTree, pack
from rollstream.schemas.rollouts import Segment, Trajectory

_CPU = torch.device("cpu")
_WINDOW = 150
"""Shorter than the probe's longest paths, and longer than a tile."""
_TOLERANCE = 0.02
"""Of one token's relative error. bfloat16 gives a tenth of it, and one key too many twice."""


def kernel_fault(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, trains: bool
) -> str | None:
    """On random heads of the model's shape. Training needs the backward kernel too."""
    windows = (None, _WINDOW) if attention_window(model) else (None,)
    return next(filter(None, (_fault(model, device, dtype, trains, w) for w in windows)), None)


def _fault(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    trains: bool,
    window: int | None,
) -> str | None:
    tree, (heads, key_heads, width) = _probe_tree(), head_shape(model)
    generator = torch.Generator().manual_seed(0)
    *qkv, upstream = (
        torch.randn(1, count, len(tree), width, generator=generator).to(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    def results(attention: Attention, where: torch.device, kind: torch.dtype) -> list[Tensor]:
        query, key, value = given = [each.to(where, kind, copy=True) for each in qkv]
        for each in given:
            each.requires_grad_(trains)
        with torch.set_grad_enabled(trains):
            output = attention(query, key, value, width**-0.5, window)
        slopes = torch.autograd.grad(output, given, upstream.to(where, kind)) if trains else ()
        return [each.detach().to(_CPU, torch.float32) for each in (output, *slopes)]

    mask = dense_mask(tree, _CPU, torch.float32)
    if window is not None:
        too_old = tree.positions[:, None] - tree.positions >= window
        mask.masked_fill_(torch.from_numpy(too_old), -torch.inf)
    plain = results(attention_in(mask), _CPU, torch.float32)
    ours = results(attention_for(tree, device, dtype), device, dtype)
    names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
    for name, found, expected in zip(names, ours, plain, strict=False):
        errors, sizes = (each[0].norm(dim=(0, 2)) for each in (found - expected, expected))
        if not (worst := (errors / (sizes + sizes.mean())).max().item()) <= _TOLERANCE:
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
