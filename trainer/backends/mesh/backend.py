"""AdamW on a device mesh. Each rank updates its own shards, which are float32 master weights."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw

from rollstream.model.layouts import plainest
from rollstream.model.loading import trained_parameters
from rollstream.model.skeleton import replace
from rollstream.model.tree_model import TreeModel
from rollstream.schemas.recipe.training import TrainSettings
from rollstream.trainer.backends.base import MOMENTS, Backend, T, Work
from rollstream.trainer.backends.mesh.pipeline import Pipeline
from rollstream.trainer.backends.mesh.sharding import meshes_for, shard_model
from rollstream.trainer.batch import Batch
from rollstream.trainer.pieces import Box, Pieces
from rollstream.trainer.ranks import Ranks

# It advises on each gathering over two axes, which only `weight` does.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


class MeshBackend(Backend):
    loss_factor = 1.0
    collectives = "throughout"

    def __init__(
        self, scorer: TreeModel, values: Mapping[str, Tensor], settings: TrainSettings, ranks: Ranks
    ) -> None:
        """Takes a skeleton, and loads this rank's share of `values` into it."""
        self._scorer, self._settings, self._ranks = scorer, settings, ranks
        self._meshes = meshes = meshes_for(
            ranks.device.type, settings.parallel, settings.zero_stage > 0
        )
        self.may_change = threading.Event()
        self.may_change.set()
        self.share = meshes.data.get_local_rank()
        self.repeats_another = meshes.tensor.get_local_rank() > 0
        self._reduces_once = settings.zero_stage < 2
        self._reports = not (self.repeats_another or meshes.context.get_local_rank())

        model = scorer.model
        scorer.compute_on(ranks.device, model.dtype)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        published = trained_parameters(model)
        trained = {name: each for name, each in published.items() if each.requires_grad}
        self._shapes = {name: parameter.shape for name, parameter in published.items()}
        for parameter in trained.values():
            replace(parameter, parameter.data.float())
        self._pipeline = Pipeline(scorer, meshes.pipeline) if meshes.pipeline.size() > 1 else None
        # A tied weight may now be known only by its other name, and sharding makes new objects.
        places = {names[id(parameter)]: place for place, parameter in model.named_parameters()}
        shard_model(scorer, meshes, settings)
        self._own: dict[str, Any] = {n: model.get_parameter(place) for n, place in places.items()}
        for name in self._own:
            self._local(name).copy_(self._share_of(name, values[name].to(scorer.dtype)))

        self._holders: dict[str, list[int]] = {name: [] for name in self._shapes}
        """Of each published parameter, the first rank of each stage that has it."""
        for rank, held in list(enumerate(ranks.gather([*places])))[:: meshes.for_the_rest.size()]:
            for name in self._holders.keys() & held:
                self._holders[name].append(rank)
        self._moments = {
            name: [torch.zeros_like(self._local(name)) for _ in MOMENTS]
            for name in trained
            if name in self._own
        }
        self._steps = 0

    def self_check(self, trains: bool) -> str | None:
        """Each stage checks its own layers, and all take the plainest form that any needs."""
        self._scorer.agree = self._all_of_stage
        notice = self._scorer.self_check(trains=trains)
        self._reshard()
        forms, notices = zip(*self._ranks.gather((self._scorer.form, notice)), strict=True)
        self._scorer.form = plainest(forms)
        if window := self._scorer.window:
            is_named = all(self._ranks.gather(window.is_named))
            self._scorer.window = window._replace(is_named=is_named)
        return next(filter(None, reversed(notices)), None)

    def scale_loss(self, scale: float) -> None:
        self.loss_factor = scale

    def run(self, parts: Sequence[Batch], work: Work[T], trains: bool) -> list[T]:
        results: list[T] = []
        root: Any = self._scorer
        backward_passes = count(1)

        def before_backward(*_: Any) -> None:
            if self._reduces_once:  # until then, gradients and weights stay whole
                is_last = next(backward_passes) == len(parts)
                root.set_requires_gradient_sync(is_last)
                root.set_reshard_after_backward(is_last)

        def finish(number: int) -> Tensor:
            loss, result = work(self._scorer, parts[number])
            results.append(result)
            return loss * self.loss_factor

        with torch.set_grad_enabled(trains):
            if self._pipeline:
                rollouts = [part.trajectories for part in parts]
                self._pipeline.run(rollouts, finish, before_backward, trains)
            else:
                for number in range(len(parts)):
                    loss = finish(number)
                    if trains:
                        before_backward()
                        loss.backward()
        self._reshard()
        return results if self._reports else []

    def abandon(self) -> None:
        raise AssertionError("the other ranks are still in the pass that broke off")

    def update(self) -> float:
        gradients, norm = self._take_gradients()
        if not math.isfinite(norm):
            return norm
        settings, weights = self._settings, list(map(self._local, gradients))
        limit = settings.max_grad_norm or math.inf
        if (factor := (limit / norm if norm > limit else 1) / self.loss_factor) != 1:
            for gradient in gradients.values():
                gradient.mul_(factor)
        self.may_change.wait()
        adamw(
            weights,
            list(gradients.values()),
            [self._moments[name][0] for name in gradients],
            [self._moments[name][1] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=[weight.new_full((), self._steps) for weight in weights],
            fused=True,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            maximize=False,
        )
        self._steps += 1
        return norm

    def discard(self) -> float:
        return self._take_gradients()[1]

    def weight(self, name: str) -> Tensor | None:
        ranks, source, dtype = self._ranks, self._holders[name][0], self._scorer.dtype
        if self._pipeline:
            ranks.wait_for_all()  # NCCL would time out while rank 0 hashes the earlier stages
        if name in self._own:
            like = self._own[name]
            whole = DTensor.from_local(
                self._local(name).to(ranks.device, dtype, copy=True),
                like.device_mesh,
                like.placements,
                shape=like.shape,
                stride=like.stride(),
            ).full_tensor()
            if ranks.rank == source != 0:
                dist.send(whole.contiguous(), 0)
        elif ranks.rank == 0:
            whole = torch.empty(self._shapes[name], dtype=dtype, device=ranks.device)
            dist.recv(whole, source)
        return whole.cpu().contiguous() if ranks.rank == 0 else None

    def pieces(self, name: str, kind: str) -> Pieces:
        if name not in self._own:
            return {}
        own = self._moments[name][MOMENTS.index(kind)] if kind in MOMENTS else self._local(name)
        return {_box_of(self._own[name]): own} if own.numel() else {}

    def follow_masters(self) -> None:
        """Does nothing, since each pass gathers the masters themselves."""

    def steps(self, name: str) -> int:
        return self._steps

    def set_steps(self, name: str, steps: int) -> None:
        self._steps = steps

    def clear_moments(self) -> None:
        self.may_change.wait()
        self._steps = 0
        for moments in self._moments.values():
            for moment in moments:
                moment.zero_()

    def configure(self, settings: TrainSettings) -> None:
        self._settings = settings

    def _take_gradients(self) -> tuple[dict[str, Tensor], float]:
        """This rank's shards, which are still scaled, and the true norm of the whole."""
        gradients, squares = {}, []
        stage = self._meshes.for_the_rest.size()
        for name in self._moments:
            parameter, stages = self._own[name], len(self._holders[name])
            if parameter.grad is None:
                continue
            gradient, parameter.grad = parameter.grad.to_local(), None
            if stages > 1:  # the embedding, which is also the output layer
                dist.all_reduce(both := gradient.to(self._ranks.device), group=self._meshes.ends)
                gradient.copy_(both)
            axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
            shards = math.prod(size for size, placement in axes if not placement.is_replicate())
            if gradient.numel():
                gradients[name] = gradient
                squares.append(gradient.norm().square() * (shards / (stage * stages)))
        own = torch.stack(squares).sum().item() if squares else 0.0
        return gradients, math.sqrt(sum(self._ranks.gather(own))) / self.loss_factor

    def _local(self, name: str) -> Tensor:
        """This rank's shard, looked up anew: FSDP moves it when it first pads or pins it."""
        share: Tensor = self._own[name].data.to_local()
        return share

    def _share_of(self, name: str, whole: Tensor) -> Tensor:
        like = self._own[name]
        cut = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        return cut.to_local()

    def _all_of_stage(self, verdict: bool) -> bool:
        agreed = torch.tensor(int(verdict), device=self._ranks.device)
        for group in self._meshes.for_the_rest.get_all_groups():
            dist.all_reduce(agreed, dist.ReduceOp.MIN, group)
        self._end_pass()  # a probe that raised has left its pass unfinished
        return bool(agreed)

    def _end_pass(self) -> None:
        root: Any = self._scorer
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
            return
        # In torch 2.11 only the end of a backward pass does this. It finds no gradient to reduce.
        state = root._get_fsdp_state()
        state._root_post_backward_final_callback()
        state._state_ctx.iter_forward_root = None

    def _reshard(self) -> None:
        """Frees gathered weights, which FSDP would go on using after a pass without gradients."""
        for module in self._scorer.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def _box_of(parameter: Any) -> Box:
    """Where this rank's shard lies. FSDP, on the earlier axes, cuts what the last axis has left."""
    start, shape, mesh = [0] * parameter.ndim, list(parameter.shape), parameter.device_mesh
    axes = zip(parameter.placements, mesh.shape, mesh.get_coordinate(), strict=True)
    for placement, ways, index in reversed(list(axes)):
        if not placement.is_replicate():
            size = math.ceil(shape[placement.dim] / ways)
            start[placement.dim] += index * size
            shape[placement.dim] = max(0, min(size, shape[placement.dim] - index * size))
    assert tuple(shape) == parameter.data.to_local().shape
    return Box(tuple(start), tuple(shape))
