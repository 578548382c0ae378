"""Laying the ranks out as a grid, and sharding a skeleton over it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.model.architecture import experts_in
from rollstream.model.tree_model import TreeModel
from rollstream.schemas.recipe.training import ParallelSettings, TrainSettings
from rollstream.trainer.backends.mesh.splits import ExpertDispatch, Ulysses, split_layers


@dataclass(frozen=True)
class Meshes:
    pipeline: DeviceMesh
    data: DeviceMesh
    context: DeviceMesh
    tensor: DeviceMesh
    expert: DeviceMesh

    # FSDP's, each with an axis of copies and an axis of shards.
    for_layers: DeviceMesh
    for_experts: DeviceMesh
    for_the_rest: DeviceMesh
    """All ranks of a stage."""

    ends: Any
    """The group of this rank and its like at the pipeline's other end, if it is at one."""


@cache  # policy, critic and reference share the process groups
def meshes_for(device_type: str, parallel: ParallelSettings, sharded: bool) -> Meshes:
    """Makes the grid. Neighbours split tensors, as they talk most. Stages lie furthest apart."""
    of_a_stage = dist.get_world_size() // parallel.pipeline

    def grid(**sizes: int) -> DeviceMesh:
        sizes = {"pipeline": parallel.pipeline} | sizes
        return init_device_mesh(device_type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    def beside(split: int) -> DeviceMesh:
        holders = of_a_stage // split
        shards = holders if sharded else 1
        return grid(copies=holders // shards, shards=shards, split=split)

    data = of_a_stage // (parallel.context * parallel.tensor)
    work = grid(data=data, context=parallel.context, tensor=parallel.tensor)
    layers, experts, rest = map(cache(beside), (parallel.tensor, parallel.expert, 1))
    ends = None
    if last := of_a_stage * (parallel.pipeline - 1):
        ends, _ = dist.new_subgroups_by_enumeration([[n, last + n] for n in range(of_a_stage)])
    return Meshes(
        pipeline=work["pipeline"],
        data=work["data"],
        context=work["context"],
        tensor=layers["split"],
        expert=experts["split"],
        for_layers=layers["copies", "shards"],
        for_experts=experts["copies", "shards"],
        for_the_rest=rest["copies", "shards"],
        ends=ends,
    )


def shard_model(scorer: TreeModel, meshes: Meshes, settings: TrainSettings) -> None:
    """Shards a skeleton. Afterwards every parameter is a DTensor, and still empty."""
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
            ExpertDispatch(experts, meshes.expert, meshes.tensor)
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
