"""A mixture's experts in a form that a graph can hold: every expert takes every token.

transformers' default calls torch's grouped product, which reads each expert's count of tokens on
the host unless it has a kernel of its own: on CUDA, only in bfloat16 on compute capability 9 or 10.
A full batch reaches most experts anyway, and a decode step's time goes into reading their weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

_NAME = "rollstream"


@contextmanager
def dense_experts(model: PreTrainedModel) -> Iterator[None]:
    stock, model.config._experts_implementation = model.config._experts_implementation, _NAME
    try:
        yield
    finally:
        model.config._experts_implementation = stock


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        output = torch.bmm(rows, weight if experts.is_transposed else weight.mT)
        return output + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else output

    copies = hidden.expand(experts.num_experts, -1, -1)
    if experts.has_gate:
        inner = experts._apply_gate(project(copies, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(copies, "up_proj"))
    tokens = torch.arange(len(hidden), device=hidden.device)[:, None]
    outputs = project(inner, "down_proj")[chosen, tokens]
    return (outputs * weights[..., None]).sum(1).to(hidden.dtype)


ExpertsInterface.register(_NAME, _forward)
