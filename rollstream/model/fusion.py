"""A stock model's elementwise work in fewer kernels, on a GPU.

A layer is changed only if a trial shows that it computes the formula that replaces it. Which code
then runs follows from the device and the shapes alone, so a replay repeats it.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from rollstream.model.accelerator import CUDA

LEAST_COMPILED = 2**21
"""In numbers. On fewer, a compiled kernel would never earn back the seconds of its build."""


def fuse_norms(model: nn.Module) -> None:
    """Gives torch's one kernel to the RMS norms, where transformers' own take eight."""
    norms = (each for each in model.modules() if type(each).__name__.endswith("RMSNorm"))
    for layer in filter(_is_plain_norm, norms):
        layer.forward = partial(_norm, layer)


def compile_layers(model: nn.Module) -> None:
    """Has large passes compile the gates of feed-forward blocks, and the rotary embedding."""
    for layer in filter(_is_plain_gate, model.modules()):
        layer.forward = partial(_feed_forward, layer)
    # Attention layers call this function of their file, and offer no other way in.
    for file in {sys.modules.get(type(each).__module__) for each in model.modules()}:
        rotate = getattr(file, "apply_rotary_pos_emb", None)
        if file and rotate and not isinstance(rotate, partial):
            vars(file)["apply_rotary_pos_emb"] = partial(_compiled_if_large, rotate)


def _norm(layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = layer.weight
    if len(args) != 1 or kwargs or args[0].is_cpu or args[0].dtype != weight.dtype:
        return type(layer).forward(layer, *args, **kwargs)
    return rms_norm(args[0], weight.shape, weight, layer.variance_epsilon)


def _is_plain_norm(layer: Any) -> bool:
    """Gemma's, for one, adds 1 to its weights."""
    names = [name for name, _ in layer.named_parameters()]
    if names != ["weight"] or not (epsilon := getattr(layer, "variance_epsilon", None)):
        return False
    weight, hidden = _random_rows()
    hidden = hidden * epsilon**0.5  # so that epsilon matters
    return _gives(rms_norm(hidden, weight.shape, weight, epsilon), layer, hidden, weight=weight)


def _feed_forward(layer: Any, hidden: Tensor) -> Any:
    gated = _compiled_if_large(_gate, layer.gate_proj(hidden), layer.up_proj(hidden))
    return layer.down_proj(gated)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _is_plain_gate(layer: Any) -> bool:
    parts = {name for name, _ in layer.named_children()}
    if parts != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    if [*layer.parameters(False), *layer.buffers(False), *layer.act_fn.parameters()]:
        return False  # they may begin at values that hide them from the trial
    weight, hidden = _random_rows()
    hidden = hidden * torch.logspace(-1, 2, len(weight), device="cpu")  # beyond any clamp
    linear = {"gate_proj": weight.mul, "up_proj": weight.add, "down_proj": weight.sub}
    expected = weight - _gate(weight * hidden, weight + hidden)
    return _gives(expected, layer, hidden, act_fn=layer.act_fn.forward, **linear)


def _random_rows() -> tuple[Tensor, Tensor]:
    rows = torch.randn(1, 3, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    return rows[0, 0], rows[:, 1:]


def _gives(expected: Tensor, layer: nn.Module, hidden: Tensor, **parts: Any) -> bool:
    """Runs a copy of the layer with these parts in place of its own, so a skeleton will do."""
    vars(trial := copy.copy(layer)).update(parts)
    try:
        return torch.allclose(type(layer).forward(trial, hidden), expected, 1e-5, 1e-5)
    except (TypeError, RuntimeError):  # it takes more, returns more, or needs its true width
        return False


def _compiled_if_large(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_large = args and args[0].device.type == CUDA.type and args[0].numel() >= LEAST_COMPILED
    return (_compiled(function) if is_large else function)(*args, **kwargs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
