"""One model on the ranks: the policy, the critic or a frozen one. Every method is collective."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.model.adapters import head_of, load_policy
from rollstream.model.loading import fitted, trained_parameters
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer
from rollstream.model.skeleton import is_quantised, open_model
from rollstream.model.tree import packed_size
from rollstream.model.values import ValueScorer
from rollstream.model.weight_names import is_published_under_file_names, twin_of
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.trainer.balance import Balance
from rollstream.trainer.batch import Batch, Numbers
from rollstream.trainer.engine import Engine
from rollstream.trainer.objective import Model, Objective, Update
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.tally import Tally, add_up
from rollstream.trainer.zero import ZeroEngine

Role = Literal["policy", "critic", "frozen"]


class Trainee:
    def __init__(self, recipe: Recipe, folder: Path, ranks: Ranks, role: Role = "policy") -> None:
        train, frozen = recipe.train, role == "frozen"
        dtype = pick_dtype(recipe, ranks.device)
        head = "tokens" if frozen else head_of(recipe, role == "critic")
        on_mesh, values = frozen or bool(train.parallel.in_use), None
        if on_mesh or (train.zero_stage == 3 and not is_quantised(folder)):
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
        self.twin = twin_of(model) if is_published_under_file_names(model) else None
        self._scorer = (Scorer if head == "tokens" else ValueScorer)(model)
        self._replays = role == "policy"
        self._ranks = ranks
        if frozen:
            model.requires_grad_(False)
            # Nothing else is kept for it, so its weights are shared out at any stage.
            train = train.model_copy(update={"zero_stage": 3})
        elif train.gradient_checkpointing:
            _recompute_layers(model)
        _require_layout(model, recipe, role)
        self.engine: Engine
        if on_mesh and values is not None:
            from rollstream.trainer.parallel.engine import MeshEngine  # slow to import

            self.engine = MeshEngine(self._scorer, values, train, ranks)
        else:
            self.engine = ZeroEngine(self._scorer, values, train, ranks)
        self.notice = self.engine.self_check(trains=not frozen)
        self.configure(recipe)

    def configure(self, recipe: Recipe) -> None:
        self._scorer.replay_routes(self._replays and recipe.moe.routing_replay)

    def assign(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.engine.assign(fitted(tensors, self.plan, self.twin))

    def infer(self, parts: Sequence[Batch]) -> list[Numbers]:
        """Each of the model's outputs, over this rank's parts and all the other ranks'."""
        own = self.engine.run(parts, _outputs, trains=False)
        passes = [each for of_rank in self._ranks.gather(own) for each in of_rank]
        return [np.concatenate(column, dtype=np.float64) for column in zip(*passes, strict=True)]

    def update(self, objective: Objective, parts: Sequence[Batch], update: Update) -> Tally:
        """One optimizer step on the gradient of all ranks' parts."""

        def work(model: Model, part: Batch) -> tuple[torch.Tensor, Tally]:
            loss, tally = objective(model, part, update)
            tally.counts |= {
                "loss": loss.item(),
                "sampled_tokens": len(part.keep),
                "packed_tokens": packed_size(part.trajectories),
            }
            return loss, tally

        balance = Balance(self._scorer, self.engine, self._ranks)
        with balance.watching(update.recipe.moe.aux_loss_weight, partial(self.infer, parts)):
            tallies = self.engine.run(parts, work, trains=True)
        whole = add_up(each for of_rank in self._ranks.gather(tallies) for each in of_rank)
        if not math.isfinite(total := whole.counts.pop("loss")):
            self.engine.discard()
            raise _diverged("loss")
        # Momentum and weight decay would move the weights even with a gradient of zero.
        norm = self.engine.update() if whole.counts["kept_tokens"] else self.engine.discard()
        if not math.isfinite(norm):
            raise _diverged("gradient")
        metrics = {"loss": total, "grad_norm": norm} | balance.metrics
        whole.means |= {name: (value, 1) for name, value in metrics.items()}
        return whole


def _require_layout(model: Any, recipe: Recipe, role: Role) -> None:
    if recipe.constrains_architecture:
        from rollstream.trainer.parallel.rules import layout_faults, routing_faults

        routing = routing_faults(model, recipe) if role == "policy" else ()
        for fault in (*layout_faults(model, recipe.train.parallel), *routing):
            raise InputError(fault)


def _outputs(model: Model, part: Batch) -> tuple[torch.Tensor, list[Any]]:
    found = model(part.trajectories)
    tensors = found if isinstance(found, tuple) else [found]
    return torch.zeros(()), [tensor.cpu().numpy() for tensor in tensors]


def _recompute_layers(model: torch.nn.Module) -> None:
    """transformers' own switch acts only in training mode, which would bring dropout with it."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{type(model).__name__} cannot take train.gradient_checkpointing")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)


def _diverged(what: str) -> RunFailed:
    return RunFailed(
        f"the {what} is not finite, so the step was not applied: check the rewards and the "
        "model's weights, or lower train.lr"
    )
