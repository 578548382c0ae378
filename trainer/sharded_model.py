"""One model on the ranks: the policy, the critic or a frozen one. Every method is collective."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rollstream.algorithms.arrays import Numbers
from rollstream.model.adapters import head_of, load_policy
from rollstream.model.loading import trained_parameters
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer, ValueScorer
from rollstream.model.skeleton import open_model, why_unshareable
from rollstream.model.weight_names import meta_model_for_names
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.checkpoints import LossScale
from rollstream.trainer import loss_scale
from rollstream.trainer.backends.base import Backend, Work
from rollstream.trainer.backends.zero import ZeroBackend
from rollstream.trainer.batch import Batch, MinibatchPlan
from rollstream.trainer.batch_shares import BatchShares
from rollstream.trainer.load_balance import LoadBalance
from rollstream.trainer.metrics import Metrics, add_up, on_host
from rollstream.trainer.objective import Model
from rollstream.trainer.passes import Passes, recompute_layers
from rollstream.trainer.ranks import Ranks

Purpose = Literal["policy", "critic", "frozen"]


class ShardedModel:
    def __init__(
        self, recipe: Recipe, path: str, folder: Path, ranks: Ranks, purpose: Purpose
    ) -> None:
        """Loads the model that the recipe calls `path`, whose files are in `folder`."""
        train, frozen = recipe.train, purpose == "frozen"
        dtype = pick_dtype(recipe, ranks.device, path)
        head = "tokens" if frozen else head_of(recipe, purpose == "critic")
        on_mesh, values = frozen or bool(train.parallel.in_use), None
        if on_mesh or (train.zero_stage == 3 and not why_unshareable(folder)):
            own = recipe.model_copy(update={"lora": None}) if frozen else recipe
            model, values = open_model(folder, dtype, head, own)
        else:
            model = load_policy(recipe, folder, ranks.device, dtype, critic=purpose == "critic")
        parameters = trained_parameters(model)
        self.published = {
            name: torch.empty_like(parameter, dtype=dtype, device="meta")
            for name, parameter in parameters.items()
        }
        """The parameters that a version holds, on the meta device."""
        self.optimized = [name for name, each in parameters.items() if each.requires_grad]
        """Those that a gradient changes, which in some architectures is not all."""
        self.meta_model = meta_model_for_names(model)
        self._scorer = (Scorer if head == "tokens" else ValueScorer)(model)
        self._scorer.is_sharded = on_mesh or train.zero_stage == 3
        self.purpose: str = purpose
        self._ranks = ranks
        if frozen:
            model.requires_grad_(False)
            # Nothing else is kept for it, so its weights are shared out at any stage.
            train = train.model_copy(update={"zero_stage": 3})
        elif train.gradient_checkpointing:
            recompute_layers(model)
        _require_layout(model, recipe, purpose)
        self.loss_scale = loss_scale.FIRST if dtype == torch.float16 and not frozen else None
        self.updates = 0
        ranks.wait_for_all()  # one host's download or disk may be much slower than the others'
        self.backend: Backend
        if on_mesh and values is not None:
            from rollstream.trainer.backends.mesh.backend import MeshBackend  # slow to import

            self.backend = MeshBackend(self._scorer, values, train, ranks)
        else:
            self.backend = ZeroBackend(self._scorer, values, train, ranks)
        self.notice = self.backend.self_check(trains=not frozen)
        self.passes = Passes(self._scorer, self.backend, ranks, purpose)
        ranks.wait_for_all()  # or its compiler
        self.shares = BatchShares.join(ranks, self.backend.share)

    def replay_routes(self, on: bool) -> None:
        self._scorer.replay_routes(on)

    def restore_loss_scale(self, stored: LossScale | None) -> None:
        if self.loss_scale:
            self.loss_scale = stored or loss_scale.FIRST

    def infer(self, minibatch: Batch, plan: MinibatchPlan) -> list[Numbers]:
        """Each of the model's outputs over this share of the minibatch, without gradients."""
        passes = self.passes.run(minibatch, plan, _outputs, _joined_on_host, trains=False)
        if self.shares.count < self._ranks.size:  # only one rank of each share has them
            (passes,) = self.shares.deliver({self.shares.own: passes} if passes else {})
        return [np.concatenate(column, dtype=np.float64) for column in zip(*passes, strict=True)]

    def accumulate_gradient(
        self,
        minibatch: Batch,
        plan: MinibatchPlan,
        forward_and_loss: Work[Metrics],
        recipe: Recipe,
        scale: LossScale | None,
    ) -> Metrics:
        """Runs each pass forward and backward. A mixture of experts adds its balancing loss."""
        if scale:
            self.backend.scale_loss(scale.value)
        balance = LoadBalance(self._scorer, self.backend, self._ranks)
        with balance.watching(recipe.moe.aux_loss_weight, partial(self.infer, minibatch, plan)):
            own = self.passes.run(minibatch, plan, forward_and_loss, on_host, trains=True)
        whole = add_up(each for of_rank in self._ranks.gather(own) for each in of_rank)
        metrics = {"loss": whole.counts.pop("loss")} | balance.metrics
        whole.means |= {name: (value, 1) for name, value in metrics.items()}
        return whole

    def count_update(self, scale: LossScale | None) -> None:
        """Notes an update that was applied, and the loss scale at which it was."""
        self.updates += 1
        self.loss_scale = scale and loss_scale.after_update(scale)


def _require_layout(model: Any, recipe: Recipe, purpose: Purpose) -> None:
    if recipe.constrains_architecture:
        from rollstream.trainer.backends.mesh.rules import layout_faults, routing_faults

        routing = routing_faults(model, recipe) if purpose == "policy" else ()
        for fault in (*layout_faults(model, recipe.train.parallel), *routing):
            raise InputError(fault)


def _outputs(model: Model, part: Batch) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    found = model(part.trajectories)
    return torch.zeros(()), found if isinstance(found, tuple) else (found,)


def _joined_on_host(passes: list[tuple[torch.Tensor, ...]]) -> list[list[Any]]:
    columns = [torch.cat(column).cpu().numpy() for column in zip(*passes, strict=True)]
    return [columns] if passes else []
