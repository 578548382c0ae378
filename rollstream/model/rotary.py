"""Keeping TF32 out of rotary position embeddings.

transformers multiplies positions by frequencies with `@`. Under TF32 a position would keep ten bits
there, so that tokens beyond the 2,048th shared their neighbours' angles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


def keep_angles_exact(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if any(name.endswith("inv_freq") for name, _ in layer.named_buffers(recurse=False)):
            layer.forward = partial(_exactly, layer)


def _exactly(rotary: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _ElementwiseOuterProducts():
        return type(rotary).forward(rotary, *args, **kwargs)


class _ElementwiseOuterProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and min(args[0].ndim, args[1].ndim) > 1 and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return func(*args, **kwargs or {})
