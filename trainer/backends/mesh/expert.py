"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


class Dispatch:
    """Takes the place of the experts' `forward`. Their own still does the arithmetic."""

    def __init__(self, experts: torch.nn.Module, mesh: DeviceMesh, tensor: DeviceMesh) -> None:
        self._experts, self._mesh, self._tensor = experts, mesh, tensor
        self._count = len(next(experts.parameters()))
        own: Any = copy.copy(experts)
        self._own, own.num_experts = own, self._count // mesh.size()
        for name, whole in list(experts.named_parameters()):
            share = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
            experts.register_parameter(name, torch.nn.Parameter(share, whole.requires_grad))
        experts.forward = self

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if (ways := self._tensor.size()) == 1:
            return self._mix(hidden, chosen, weights)
        # Tensor-parallel ranks have the same tokens, so each sends only its share of them.
        padding = (0, 0, 0, -len(hidden) % ways)
        padded = (torch.nn.functional.pad(each, padding) for each in (hidden, chosen, weights))
        same = (DTensor.from_local(each, self._tensor, [Replicate()]) for each in padded)
        mixed = self._mix(*(each.redistribute(placements=[Shard(0)]).to_local() for each in same))
        whole = DTensor.from_local(mixed, self._tensor, [Shard(0)]).full_tensor()
        return whole[: len(hidden)].clone()  # FSDP's hook on a view is lost if that is changed

    def _mix(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group, ranks = self._mesh.get_group(), self._mesh.size()
        order = chosen.flatten().argsort(stable=True)
        ones = torch.ones_like(order)
        leaving = ones.new_zeros(self._count).index_add_(0, chosen.flatten(), ones)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=group)
        # The host must know the sizes of the exchange, so here it waits for the device.
        sent, received = torch.stack([leaving, arriving]).view(2, ranks, -1).sum(2).tolist()
        rows = all_to_all_single_autograd(hidden[order // chosen.shape[1]], received, sent, group)
        own = torch.arange(self._own.num_experts, device=hidden.device).repeat(ranks)
        done = self._compute(rows, own.repeat_interleave(arriving, output_size=sum(received)))
        back = all_to_all_single_autograd(done, sent, received, group)
        by_token: Tensor = back[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: Tensor, numbers: Tensor) -> Tensor:
        # A spare row gives a gradient even to a rank that got no token. FSDP would wait for it.
        rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        numbers = torch.nn.functional.pad(numbers, (0, 1))[:, None]
        shares: Any = self._experts.named_parameters()
        self._own._parameters = {name: share.to_local() for name, share in shares}
        try:
            done: Tensor = self._own.forward(rows, numbers, rows.new_ones(numbers.shape))
        finally:
            self._own._parameters = {}
        return done[:-1]
