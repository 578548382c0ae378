"""Spreading a skeleton over the mesh. Afterwards every parameter is a DTensor, and still empty."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.model.experts import experts_in
from rollstream.model.tree_model import TreeModel
from rollstream.schemas.recipe.training import TrainSettings
from rollstream.trainer.backends.mesh.context import Ulysses
from rollstream.trainer.backends.mesh.expert import Dispatch
from rollstream.trainer.backends.mesh.mesh import Meshes
from rollstream.trainer.backends.mesh.tensor import split_layers


def spread(scorer: TreeModel, meshes: Meshes, settings: TrainSettings) -> None:
    model, parallel, device = scorer.model, settings.parallel, scorer.device
    offloads = settings.offload == "all"

    def shard(module: torch.nn.Module, mesh: DeviceMesh, repeats: int = 1) -> None:
        """Gradients are added up. `repeats` ranks have computed the same one."""
        unit: Any = fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=settings.zero_stage == 3 and module is not scorer,
            mp_policy=MixedPrecisionPolicy(scorer.dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(device.type != "cpu") if offloads else OffloadPolicy(),
        )
        unit.set_gradient_divide_factor(repeats)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no other

    if parallel.tensor > 1:
        split_layers(model, meshes.tensor)
    if parallel.context > 1:
        scorer.split = Ulysses(meshes.context)
    if parallel.tensor * parallel.expert > 1:
        for experts in experts_in(model):
            Dispatch(experts, meshes.expert, meshes.tensor)
            shard(experts, meshes.for_experts)
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            shard(layer, meshes.for_layers)
    shard(scorer, meshes.for_the_rest, repeats=parallel.tensor)

    buffers = dict(scorer.named_buffers())
    scorer.to_empty(device="cpu" if offloads else device)
    for name, buffer in buffers.items():
        holder, _, attribute = name.rpartition(".")
        setattr(scorer.get_submodule(holder), attribute, buffer.to(device))
