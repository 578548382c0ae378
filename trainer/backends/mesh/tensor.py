"""Tensor parallelism: transformers says where a model is split, and PyTorch splits it."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import PreTrainedModel

from rollstream.model.architecture import experts_in

STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    # A norm of each head sees only this rank's, so its gradient is a sum over the ranks.
    "replicated_with_grad_allreduce": partial(SequenceParallel, use_local_output=True),
}


def splits_of(model: PreTrainedModel) -> dict[str, str]:
    """By module of the base model. Experts and the embedding are shared out in other ways."""
    plan, experts = model.config.base_model_tp_plan or {}, experts_in(model)
    return {
        name: style
        for name, module in model.base_model.named_modules()
        if (style := plan.get(re.sub(r"\.\d+\.", ".*.", name))) and name.startswith("layers.")
        if module not in experts
    }


def split_layers(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    for name, style in splits_of(model).items():
        for layer in _parts(model.base_model.get_submodule(name), style):
            parallelize_module(layer, mesh, STYLES[style](), src_data_rank=None)


def _parts(layer: torch.nn.Module, style: str) -> list[torch.nn.Module]:
    """Of an adapter, the half that faces the split side. The other half stays whole."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    halves = layer.get_submodule("lora_B" if style.startswith("colwise") else "lora_A")
    return [layer.get_submodule("base_layer"), *halves.children()]
