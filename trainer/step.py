"""One training step, from a batch of samples to a published version. Read it from the top.

    run_step        on rank 0: the three parts below
      schedule        the learning rate, and the baseline for lone rollouts, which have no group
      train           on every rank:
                        1. targets       log-probs of frozen models, values, advantages
                        2. minibatches   whole groups, with their proximal log-probs
                        and for each minibatch, in as many passes (micro-batches) as memory needs:
                        3. forward       log-probs over a prefix tree
                        4. loss          masks and surrogate (for a new one, see objective.py)
                        5. backward      the passes' gradients add up
                        6. optimizer     clipping and AdamW
      publish         the files and the commit, beside the next step's passes (publisher.py)

`train` needs no broker. Recovery and replay call it with the `Step` that a `weights` event records.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from rollstream.algorithms.admission import lag_of
from rollstream.algorithms.masks import m2po_survivors
from rollstream.algorithms.roles import role_means, updated_baselines
from rollstream.algorithms.schedule import lr_scale
from rollstream.model.tree import packed_size
from rollstream.schemas.errors import BadBatch, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline, Progress, TrainerState
from rollstream.schemas.rollouts import Sample
from rollstream.trainer import loss_scale
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch, MinibatchPlan, divide
from rollstream.trainer.learner import Learner
from rollstream.trainer.metrics import Metrics, add_up
from rollstream.trainer.objective import Model, Objective, Update, objective_of, value
from rollstream.trainer.passes import room_for, shortage_metrics, shortage_notices
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued
from rollstream.trainer.sharded_model import ShardedModel
from rollstream.trainer.worker_group import WorkerGroup

Minibatch = tuple[Batch, MinibatchPlan]
"""One update's rollouts, and how they are cut into passes."""


@dataclass(frozen=True)
class Step:
    """All that decides a step's result, beside the weights and the optimizer's state."""

    recipe: Recipe
    samples: list[Sample]
    version: int = 0
    """The one that is trained. The step makes the next."""
    baseline: Baseline | None = None
    lr_scale: float = 1.0
    trial: bool = False
    """If set, every gradient is computed and checked, and none is applied."""


async def run_step(
    recipe: Recipe,
    workers: WorkerGroup,
    publisher: Publisher,
    batch: Sequence[Queued],
    state: TrainerState,
    progress: Progress | None = None,
    *,
    checkpoint: bool = False,
) -> None:
    """Trains on the batch, and starts to publish the result. By default, progress is by steps."""
    waited, version = publisher.seconds_since_last, publisher.version
    progress = progress or Progress(done=version, total=recipe.train.steps)
    step = schedule(recipe, [each.sample for each in batch], version, publisher.baseline, progress)

    metrics = await workers.execute(train, step)

    metrics |= _batch_metrics(step, progress) | {"waited_seconds": waited}
    for subject, notice in shortage_notices(metrics):
        await publisher.notify_once(subject, notice)
    publisher.baseline = step.baseline
    await publisher.publish(
        version + 1,
        state,
        checkpoint=checkpoint or (version + 1) % recipe.train.checkpoint_every == 0,
        batch=batch,
        metrics=metrics,
        lr_scale=step.lr_scale,
        progress=progress,
    )


def schedule(
    recipe: Recipe,
    samples: list[Sample],
    version: int,
    baseline: Baseline | None,
    progress: Progress,
) -> Step:
    """Sets the step's learning rate, and moves the running baseline on by its lone rollouts."""
    if not recipe.offline:
        baseline = updated_baselines(baseline, [each.trajectories for each in samples], recipe)
    scale = lr_scale(progress.done, progress.total, recipe.train)
    return Step(recipe, samples, version, baseline, scale)


def train(learner: Learner, step: Step) -> dict[str, float]:
    """Updates the weights. Every rank calls it, and all get the same finite metrics.

    If the batch itself may be at fault, as for a loss that is not finite, all raise `BadBatch`.
    """
    return learner.attempt(partial(_train, learner, step), trial=step.trial)


def _train(learner: Learner, step: Step) -> dict[str, float]:
    recipe, settings = step.recipe, step.recipe.train
    learner.policy.replay_routes(recipe.moe.routing_replay)
    plans = divide(
        step.samples,
        minibatches=settings.minibatches,
        budget=settings.micro_batch_tokens,
        ranks=learner.data_parallel_size,
        unit=2 if recipe.on_pairs else 1,
    )

    # 1. Targets, over the whole batch.
    batch = _with_frozen_logprobs(learner, Batch.of(step.samples), plans, recipe)
    if not recipe.offline:
        batch = _with_values_and_advantages(learner, batch, plans, step)

    # 2. Minibatches. All get their proximal log-probs before the first update changes the weights.
    minibatches = [(batch[plan.rollouts], plan) for plan in plans]
    with_prox = [(_with_prox(learner, *each, recipe), each[1]) for each in minibatches]

    # 3 to 6. One update for each minibatch: of the policy, and then of any critic.
    metrics = _update_on_each(learner.policy, objective_of(recipe), with_prox, settings.lr, step)
    if learner.critic and recipe.critic:
        lr = settings.lr if recipe.critic.lr is None else recipe.critic.lr
        own = _update_on_each(learner.critic, value, minibatches, lr, step)
        metrics |= {f"critic_{name}": own[name] for name in ("loss", "grad_norm", "value_mean")}
    return metrics | shortage_metrics([model.passes for model in learner.models])


def _with_frozen_logprobs(
    learner: Learner, batch: Batch, plans: list[MinibatchPlan], recipe: Recipe
) -> Batch:
    """Adds the log-probs of a reference and a teacher, where the masker has not done so."""
    paths = {f.removesuffix("_logprobs"): path for f, path in recipe.frozen_in_trainer.items()}
    scored = {p: _infer(learner.frozen(p), batch, plans)[0] for p in dict.fromkeys(paths.values())}
    return replace(batch, **{column: scored[path] for column, path in paths.items()})


def _with_values_and_advantages(
    learner: Learner, batch: Batch, plans: list[MinibatchPlan], step: Step
) -> Batch:
    final_values = None
    if learner.critic:
        values, final_values = _infer(learner.critic, batch, plans)
        batch = replace(batch, values=values)
    try:
        return with_advantages(batch, step.samples, step.recipe, step.baseline, final_values)
    except RunFailed as error:  # of the user's function, which every rank calls on all groups
        raise BadBatch(str(error)) from error


def _infer(model: ShardedModel, batch: Batch, plans: list[MinibatchPlan]) -> list[Any]:
    """Each of the model's outputs over the whole batch, without gradients."""
    outputs = [model.infer(batch[plan.rollouts], plan) for plan in plans]
    return [np.concatenate(column) for column in zip(*outputs, strict=True)]


def _with_prox(learner: Learner, minibatch: Batch, plan: MinibatchPlan, recipe: Recipe) -> Batch:
    """Adds the log-probs under the weights that the step began with, if the loss needs them.

    The first minibatch gets them from its own forward pass, unless M2PO must choose tokens first.
    """
    is_first, threshold = plan.rollouts.start == 0, recipe.loss.m2_threshold
    if recipe.offline or not recipe.loss.recomputes_prox or (is_first and not threshold):
        return minibatch
    (prox,) = learner.policy.infer(minibatch, plan)
    counted = m2po_survivors(prox, minibatch.behaviour, threshold) if threshold else None
    return replace(minibatch, prox=prox, counted=counted)


def _update_on_each(
    model: ShardedModel, objective: Objective, minibatches: list[Minibatch], lr: float, step: Step
) -> dict[str, float]:
    model.backend.configure(step.recipe.train.model_copy(update={"lr": lr * step.lr_scale}))
    return add_up(_update(model, objective, *each, step) for each in minibatches).metrics()


def _update(
    model: ShardedModel, objective: Objective, minibatch: Batch, plan: MinibatchPlan, step: Step
) -> Metrics:
    """Takes one optimizer step on the whole minibatch's gradient."""
    update = Update(
        step.recipe, step.version, minibatch.counted_tokens, len(minibatch.trajectories)
    )

    def forward_and_loss(scorer: Model, part: Batch) -> tuple[Tensor, Metrics]:
        # 3 and 4. The objective calls the scorer on one pass's rollouts, and makes their loss.
        loss, metrics = objective(scorer, part, update)
        metrics.counts |= {
            "loss": loss.detach(),
            "sampled_tokens": len(part.keep),
            "packed_tokens": packed_size(part.trajectories),
        }
        return loss, metrics

    # Once, unless float16 overflows: then again, with a smaller loss scale.
    for scale in loss_scale.attempts(model.loss_scale):
        # 5. Backward, from the loss of each pass.
        metrics = model.accumulate_gradient(minibatch, plan, forward_and_loss, step.recipe, scale)
        if not math.isfinite(metrics.means["loss"][0]):
            model.backend.discard()
            raise _diverged(model, "loss")

        # 6. Optimizer. Momentum and weight decay would move the weights even with no kept token.
        applies = bool(metrics.counts["kept_tokens"]) and not step.trial
        with room_for("the optimizer's update"):
            norm = model.backend.update() if applies else model.backend.discard()
        if math.isfinite(norm):
            break
    else:
        raise _diverged(model, "gradient")

    if applies:
        model.count_update(scale)
    metrics.means["grad_norm"] = norm, 1
    if scale:
        metrics.means["loss_scale"] = scale.value, 1
    return metrics


def _diverged(model: ShardedModel, what: str) -> BadBatch:
    advice = "check the rewards and the model's weights, or lower train.lr"
    if model.loss_scale:
        advice += ". If the model overflows in float16, set model.dtype=bfloat16 (or float32)"
    message = f"the {what} is not finite, so the step was not applied: {advice}"
    return BadBatch(message, "not_finite")


def _batch_metrics(step: Step, progress: Progress) -> dict[str, float]:
    samples = step.samples
    rollouts = [each for sample in samples for each in sample.trajectories]
    metrics = {
        "rollouts": float(len(rollouts)),
        "tokens": float(sum(sample.token_count for sample in samples)),
        "lr": step.recipe.train.lr * step.lr_scale,
        "planned_steps": float(step.version + progress.total - progress.done),
    }
    if step.recipe.offline:
        return metrics
    lags = [max(0, lag_of(sample, step.version)) for sample in samples]
    return metrics | {
        "lag_mean": fmean(lags),
        "lag_max": float(max(lags)),
        "trained_reward": fmean(reward for sample in samples for reward in sample.rewards),
        **{f"trained_reward/role/{role}": mean for role, mean in role_means(rollouts).items()},
    }
