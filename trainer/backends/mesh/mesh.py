"""The ranks as a grid. Neighbours split tensors, as they talk most. Stages lie furthest apart."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rollstream.schemas.recipe.training import ParallelSettings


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
