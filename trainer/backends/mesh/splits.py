"""Splitting the work within a layer among ranks: by tensor, by context and by expert."""

import copy
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import PreTrainedModel

from rollstream.model.architecture import experts_in
from rollstream.model.attention_masks import Attention, Qkv

STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    # A norm of each head sees only this rank's, so its gradient is a sum over the ranks.
    "replicated_with_grad_allreduce": partial(SequenceParallel, use_local_output=True),
}


def splits_of(model: PreTrainedModel) -> dict[str, str]:
    """How transformers splits each module, by name. Experts and the embedding go other ways."""
    plan, experts = model.config.base_model_tp_plan or {}, experts_in(model)
    return {
        name: style
        for name, module in model.base_model.named_modules()
        if (style := plan.get(re.sub(r"\.\d+\.", ".*.", name))) and name.startswith("layers.")
        if module not in experts
    }


def split_layers(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Tensor parallelism: transformers says where a model is split, and PyTorch splits it."""
    for name, style in splits_of(model).items():
        for layer in _parts(model.base_model.get_submodule(name), style):
            parallelize_module(layer, mesh, STYLES[style](), src_data_rank=None)


def _parts(layer: torch.nn.Module, style: str) -> list[torch.nn.Module]:
    """The modules to split: of an adapter, only the half that faces the split side."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    halves = layer.get_submodule("lora_B" if style.startswith("colwise") else "lora_A")
    return [layer.get_submodule("base_layer"), *halves.children()]


class Ulysses:
    """Context parallelism: a rank has a stretch of the tree, and in attention some of the heads.

    DeepSpeed's Ulysses trades the one for the other. It wraps the tree's own attention here,
    because its adapter for transformers discards any mask that is not causal.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self.size, self.index = mesh.size(), mesh.get_local_rank()

    def around(self, attention: Attention) -> Attention:
        from deepspeed.sequence.layer import DistributedAttention

        def by_token(*qkv: Tensor, scale: float | None, window: int | None) -> Tensor:
            heads_first = [each.transpose(1, 2) for each in qkv]
            return attention(heads_first, scale, window).transpose(1, 2).contiguous()

        exchange: Any = DistributedAttention(by_token, self._mesh.get_group(), 2, 1)

        def attend(qkv: Qkv, scale: float | None, window: int | None) -> Tensor:
            query, key, value = qkv
            # Ranks whose queries share a key head each need a copy of it.
            if (copies := self.size // math.gcd(self.size, key.shape[1])) > 1:
                key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            tokens_first = (each.transpose(1, 2) for each in (query, key, value))
            mixed: Tensor = exchange(*tokens_first, 0, scale=scale, window=window)
            return mixed.transpose(1, 2)

        return attend

    def add_up(self, own: Tensor) -> Tensor:
        """Sums over the ranks.

        All go on to the same loss, so each takes back its own part's slope.
        """
        return DTensor.from_local(own, self._mesh, [Partial()]).full_tensor()


class ExpertDispatch:
    """Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them.

    It takes the place of the experts' `forward`. Their own still does the arithmetic.
    """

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
