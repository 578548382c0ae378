"""One training step, from a batch of samples to a published version. Read it from the top.

    run_step        on rank 0: the three parts below
      schedule        the learning rate, and the baseline for lone rollouts, which have no group
      train           on every rank, with only its own share of the rollouts (own_share.py):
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
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from rollstream.algorithms.admission import lag_of
from rollstream.algorithms.masks import m2po_survivors, m2po_survivors_of_share
from rollstream.algorithms.roles import updated_baselines
from rollstream.algorithms.schedule import lr_scale
from rollstream.model.tree import packed_size
from rollstream.schemas.errors import BadBatch
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline, Progress, TrainerState
from rollstream.schemas.rollouts import MAX_ROLES, Sample
from rollstream.trainer import loss_scale
from rollstream.trainer.advantages import with_credit
from rollstream.trainer.batch import Batch, MinibatchPlan, divide, minibatch_groups
from rollstream.trainer.learner import Learner
from rollstream.trainer.metrics import Metrics, add_up
from rollstream.trainer.objective import Model, Objective, Update, objective_of, value
from rollstream.trainer.outline import SampleOutline, outline_of
from rollstream.trainer.own_share import own_share
from rollstream.trainer.passes import room_for, shortage_metrics, shortage_notices
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued
from rollstream.trainer.sharded_model import ShardedModel
from rollstream.trainer.worker_group import WorkerGroup

Minibatch = tuple[Batch, MinibatchPlan]
"""This share's rollouts of one update, and how they are cut into passes."""


@dataclass(frozen=True)
class Step:
    """All that decides a step's result, beside the weights and the optimizer's state."""

    recipe: Recipe
    samples: Sequence[Sample | SampleOutline]
    """An outline stands for a sample that one of the ranks has read."""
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
    outlines = [outline_of(each.sample, recipe) for each in batch]
    step = schedule(recipe, outlines, version, publisher.baseline, progress)
    batch = _by_holder(batch, outlines, recipe)

    metrics = await workers.execute(train, replace(step, samples=[each.sample for each in batch]))

    metrics |= _batch_metrics(step, outlines, progress) | {"waited_seconds": waited}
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
    samples: Sequence[Sample | SampleOutline],
    version: int,
    baseline: Baseline | None,
    progress: Progress,
) -> Step:
    """Sets the step's learning rate, and moves the running baseline on by its lone rollouts.

    Those count in the order of their age, since the batch's own order depends on the layout.
    """
    if not recipe.offline:
        by_age = sorted(samples, key=lambda each: (each.versions[0], each.time, each.group))
        lone = [outline_of(each, recipe).lone for each in by_age]
        baseline = updated_baselines(baseline, lone, recipe)
    scale = lr_scale(progress.done, progress.total, recipe.train)
    return Step(recipe, samples, version, baseline, scale)


def _by_holder(
    batch: Sequence[Queued], outlines: list[SampleOutline], recipe: Recipe
) -> list[Queued]:
    """Orders each minibatch so that most samples fall to the share of the rank that has them."""
    return [
        batch[place]
        for groups in minibatch_groups(len(batch), recipe.train.minibatches)
        for place in sorted(range(len(batch))[groups], key=lambda at: outlines[at].share)
    ]


def train(learner: Learner, step: Step) -> dict[str, float]:
    """Updates the weights. Every rank calls it, and all get the same finite metrics.

    If the batch itself may be at fault, as for a loss that is not finite, all raise `BadBatch`.
    """
    return learner.attempt(partial(_train, learner, step), trial=step.trial)


def _train(learner: Learner, step: Step) -> dict[str, float]:
    recipe, settings = step.recipe, step.recipe.train
    learner.policy.replay_routes(recipe.moe.routing_replay)
    shares, unit = learner.policy.shares, 2 if recipe.on_pairs else 1
    batch, places, groups, roles = own_share(shares, step.samples, recipe, step.baseline)
    plans = divide(batch, places, shares.own, budget=settings.micro_batch_tokens, unit=unit)

    # 1. Targets, for all minibatches.
    batch, final_values = _with_frozen_logprobs(learner, batch, plans, recipe), None
    if not recipe.offline:
        if learner.critic:
            values, final_values = _infer(learner.critic, batch, plans)
            batch = replace(batch, values=values)
        count = len(step.samples)
        batch = with_credit(batch, groups, count, roles, recipe, final_values, shares.total)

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


def _infer(model: ShardedModel, batch: Batch, plans: list[MinibatchPlan]) -> list[Any]:
    """Each of the model's outputs over this share of the batch, without gradients."""
    outputs = [model.infer(batch[plan.rollouts], plan) for plan in plans]
    return [np.concatenate(column) for column in zip(*outputs, strict=True)]


def _with_prox(learner: Learner, minibatch: Batch, plan: MinibatchPlan, recipe: Recipe) -> Batch:
    """Adds the log-probs under the weights that the step began with, if the loss needs them.

    The first minibatch gets them from its own forward pass, unless M2PO must choose tokens first.
    """
    is_first, threshold = plan.whole.start == 0, recipe.loss.m2_threshold
    if recipe.offline or not recipe.loss.recomputes_prox or (is_first and not threshold):
        return minibatch
    (prox,) = learner.policy.infer(minibatch, plan)
    counted, shares = None, learner.policy.shares
    if threshold and shares.count > 1:
        place = shares.total, shares.own, shares.count
        counted = m2po_survivors_of_share(prox, minibatch.behaviour, threshold, *place)
    elif threshold:
        counted = m2po_survivors(prox, minibatch.behaviour, threshold)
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
    (tokens,) = model.shares.total(np.array([minibatch.counted_tokens])).tolist()
    update = Update(step.recipe, step.version, tokens, plan.whole.stop - plan.whole.start)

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


def _batch_metrics(
    step: Step, samples: list[SampleOutline], progress: Progress
) -> dict[str, float]:
    metrics = {
        "rollouts": float(sum(len(sample.sizes) for sample in samples)),
        "tokens": float(sum(sample.token_count for sample in samples)),
        "lr": step.recipe.train.lr * step.lr_scale,
        "planned_steps": float(step.version + progress.total - progress.done),
    }
    if step.recipe.offline:
        return metrics
    lags = [max(0, lag_of(sample, step.version)) for sample in samples]
    roles = sorted({role for sample in samples for role in sample.role_rewards})[:MAX_ROLES]
    for role in roles:
        rewards = chain.from_iterable(sample.role_rewards.get(role, ()) for sample in samples)
        metrics[f"trained_reward/role/{role}"] = fmean(rewards)
    return metrics | {
        "lag_mean": fmean(lags),
        "lag_max": float(max(lags)),
        "trained_reward": fmean(reward for sample in samples for reward in sample.rewards),
    }
