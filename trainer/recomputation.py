"""Computing each layer again in the backward pass, to save memory.

transformers' own switch acts only in training mode, which would bring dropout with it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.schemas.errors import InputError


def recompute_layers(model: torch.nn.Module) -> None:
    if not (layers := _plain_layers(model)):
        raise InputError(f"{type(model).__name__} cannot take train.gradient_checkpointing")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def can_start_recomputing(model: torch.nn.Module) -> bool:
    return bool(_plain_layers(model))


def _plain_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    layers = (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer))
    return [each for each in layers if getattr(each.forward, "func", None) is not _recomputed]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)
