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
from rollstream.store.checkpoints import ParameterState
from rollstream.trainer.backends.base import MOMENTS, Backend, T, Work, reconciled
from rollstream.trainer.backends.mesh.pipeline import Pipeline
from rollstream.trainer.backends.mesh.sharding import meshes_for, shard_model
from rollstream.trainer.batch import Batch
from rollstream.trainer.ranks import Ranks

# It advises on each gathering over two axes, which only publishing and checkpoints do.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


class MeshBackend(Backend):
    is_sharded = True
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
        own = self._local(name) if name in self._own else None
        return self._on_rank_zero(name, own, self._scorer.dtype)

    def assign(self, tensors: Mapping[str, Tensor], keep_low_bits: bool) -> None:
        for name in self._shapes:
            whole = tensors[name]  # on every stage, since rank 0 may be handing it round
            if name in self._own:
                own, share = self._local(name), self._share_of(name, whole)
                is_master = name in self._moments
                own.copy_(reconciled(own, share) if keep_low_bits and is_master else share)

    def state_of(self, name: str) -> ParameterState:
        own = [self._local(name), *self._moments[name]] if name in self._own else [None] * 3
        wholes = (self._on_rank_zero(name, each, torch.float32) for each in own)
        kinds = zip(("weight", *MOMENTS), wholes, strict=True)
        return ParameterState({k: whole for k, whole in kinds if whole is not None}, self._steps)

    def restore(self, name: str, state: ParameterState) -> None:
        self._steps = state.steps
        if name in self._own:
            own = self._local(name), *self._moments[name]
            for kind, share in zip(("weight", *MOMENTS), own, strict=True):
                share.copy_(self._share_of(name, state.tensors[kind]))

    def clear_moments(self) -> None:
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

    def _on_rank_zero(self, name: str, own: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        ranks, source = self._ranks, self._holders[name][0]
        if self._pipeline:
            ranks.wait_for_all()  # NCCL would time out while rank 0 writes the earlier stages
        if own is not None:
            like = self._own[name]
            whole = DTensor.from_local(
                own.to(ranks.device, dtype, copy=True),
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
