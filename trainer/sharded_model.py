"""One model on the ranks: the policy, the critic or a frozen one. Every method is collective."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rollstream.model.adapters import head_of, load_policy
from rollstream.model.loading import fitted, trained_parameters
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer
from rollstream.model.skeleton import is_shareable, open_model
from rollstream.model.tree import packed_size
from rollstream.model.values import ValueScorer
from rollstream.model.weight_names import is_published_under_file_names, meta_model_of
from rollstream.schemas.errors import BadBatch, InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.checkpoints import LossScale
from rollstream.trainer import loss_scale
from rollstream.trainer.backends.interface import Backend
from rollstream.trainer.backends.zero import ZeroBackend
from rollstream.trainer.balance import Balance
from rollstream.trainer.batch import Batch, Numbers
from rollstream.trainer.division import Minibatch
from rollstream.trainer.metrics import Metrics, add_up, on_host
from rollstream.trainer.objective import Model, Objective, Update
from rollstream.trainer.passes import Passes, room_for
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.recomputation import recompute_layers

Role = Literal["policy", "critic", "frozen"]


class ShardedModel:
    def __init__(self, recipe: Recipe, path: str, folder: Path, ranks: Ranks, role: Role) -> None:
        """`folder` has the files of the model that the recipe calls `path`."""
        train, frozen = recipe.train, role == "frozen"
        dtype = pick_dtype(recipe, ranks.device, path)
        head = "tokens" if frozen else head_of(recipe, role == "critic")
        on_mesh, values = frozen or bool(train.parallel.in_use), None
        if on_mesh or (train.zero_stage == 3 and is_shareable(folder)):
            own = recipe.model_copy(update={"lora": None}) if frozen else recipe
            model, values = open_model(folder, dtype, head, own)
        else:
            model = load_policy(recipe, folder, ranks.device, dtype, critic=role == "critic")
        published = trained_parameters(model)
        self.plan = {
            name: torch.empty_like(parameter, dtype=dtype, device="meta")
            for name, parameter in published.items()
        }
        """What is published, without memory."""
        self.optimized = [name for name, each in published.items() if each.requires_grad]
        """Some architectures have parameters that no gradient changes."""
        self.twin = meta_model_of(model) if is_published_under_file_names(model) else None
        self._scorer = (Scorer if head == "tokens" else ValueScorer)(model)
        self._scorer.is_sharded = on_mesh or train.zero_stage == 3
        self.role: str = role
        self._ranks = ranks
        if frozen:
            model.requires_grad_(False)
            # Nothing else is kept for it, so its weights are shared out at any stage.
            train = train.model_copy(update={"zero_stage": 3})
        elif train.gradient_checkpointing:
            recompute_layers(model)
        _require_layout(model, recipe, role)
        self._scales_loss = dtype == torch.float16 and not frozen
        self.loss_scale: LossScale | None = None
        self.restore_loss_scale(None)
        ranks.wait_for_all()  # one host's download or disk may be much slower than the others'
        self.engine: Backend
        if on_mesh and values is not None:
            from rollstream.trainer.backends.mesh.backend import MeshBackend  # slow to import

            self.engine = MeshBackend(self._scorer, values, train, ranks)
        else:
            self.engine = ZeroBackend(self._scorer, values, train, ranks)
        self.notice = self.engine.self_check(trains=not frozen)
        self.passes = Passes(self._scorer, self.engine, ranks, role)
        ranks.wait_for_all()  # or its compiler
        self.configure(recipe)

    def configure(self, recipe: Recipe) -> None:
        self._scorer.replay_routes(self.role == "policy" and recipe.moe.routing_replay)

    def assign(self, tensors: Mapping[str, torch.Tensor], keep_low_bits: bool) -> None:
        self.engine.assign(fitted(tensors, self.plan, self.twin), keep_low_bits)

    def restore_loss_scale(self, stored: LossScale | None) -> None:
        if self._scales_loss:
            self.loss_scale = stored or loss_scale.FIRST

    def infer(self, minibatch: Batch, division: Minibatch) -> list[Numbers]:
        """Each of the model's outputs, over the whole minibatch."""
        passes = self.passes.run(minibatch, division, _outputs, _joined_on_host, trains=False)
        return [np.concatenate(column, dtype=np.float64) for column in zip(*passes, strict=True)]

    def update(
        self, objective: Objective, minibatch: Batch, division: Minibatch, update: Update
    ) -> Metrics:
        """One optimizer step on the whole minibatch's gradient, done again after an overflow."""
        scale = self.loss_scale
        while True:
            if scale:
                self.engine.scale_loss(scale.value)
            whole = self._gradient(objective, minibatch, division, update)
            if not math.isfinite(whole.means["loss"][0]):
                self.engine.discard()
                raise self._diverged("loss")
            # Momentum and weight decay would move the weights even with a gradient of zero.
            learns = whole.counts["kept_tokens"] and not update.trial
            with room_for("the optimizer's update"):
                norm = self.engine.update() if learns else self.engine.discard()
            if math.isfinite(norm):
                break
            if scale is None or (scale := loss_scale.after_overflow(scale)) is None:
                raise self._diverged("gradient")
        whole.means["grad_norm"] = norm, 1
        if scale:
            whole.means["loss_scale"] = scale.value, 1
            if learns:
                self.loss_scale = loss_scale.after_update(scale)
        return whole

    def abandon(self) -> None:
        """Drops what is left of passes that broke off."""
        self.engine.abandon()
        if self._scorer.routing:
            self._scorer.routing.forget()

    def _gradient(
        self, objective: Objective, minibatch: Batch, division: Minibatch, update: Update
    ) -> Metrics:
        def work(model: Model, part: Batch) -> tuple[torch.Tensor, Metrics]:
            loss, tally = objective(model, part, update)
            tally.counts |= {
                "loss": loss.detach(),
                "sampled_tokens": len(part.keep),
                "packed_tokens": packed_size(part.trajectories),
            }
            return loss, tally

        balance = Balance(self._scorer, self.engine, self._ranks)
        look_ahead = partial(self.infer, minibatch, division)
        with balance.watching(update.recipe.moe.aux_loss_weight, look_ahead):
            whole = add_up(self.passes.run(minibatch, division, work, on_host, trains=True))
        metrics = {"loss": whole.counts.pop("loss")} | balance.metrics
        whole.means |= {name: (value, 1) for name, value in metrics.items()}
        return whole

    def _diverged(self, what: str) -> BadBatch:
        advice = "check the rewards and the model's weights, or lower train.lr"
        if self._scales_loss:
            advice += ". If the model overflows in float16, set model.dtype=bfloat16 (or float32)"
        message = f"the {what} is not finite, so the step was not applied: {advice}"
        return BadBatch(message, "not_finite")


def _require_layout(model: Any, recipe: Recipe, role: Role) -> None:
    if recipe.constrains_architecture:
        from rollstream.trainer.backends.mesh.rules import layout_faults, routing_faults

        routing = routing_faults(model, recipe) if role == "policy" else ()
        for fault in (*layout_faults(model, recipe.train.parallel), *routing):
            raise InputError(fault)


def _outputs(model: Model, part: Batch) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    found = model(part.trajectories)
    return torch.zeros(()), found if isinstance(found, tuple) else (found,)


def _joined_on_host(passes: list[tuple[torch.Tensor, ...]]) -> list[list[Any]]:
    columns = [torch.cat(column).cpu().numpy() for column in zip(*passes, strict=True)]
    return [columns] if passes else []
