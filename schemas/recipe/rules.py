"""The rules that span several sections of a recipe: what is refused, and what is unwise."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollstream.schemas.recipe.generators import generators_in, names_generators
from rollstream.schemas.recipe.hosts import VLLM_TEMPERATURES

if TYPE_CHECKING:
    from rollstream.schemas.recipe.recipe import Recipe

_A_REWARD = "reward.function, such as reward.py:reward, or reward.model"


def conflicts(recipe: "Recipe") -> Iterator[str]:
    data = recipe.data
    for key, value in (("train.epochs", recipe.train.epochs), ("data.holdout", data.holdout)):
        if value and not data.has_tasks:
            yield f"{key} needs data.train"
    if data.eval and data.holdout:
        yield "data.eval and data.holdout both say what to evaluate on: set data.holdout=null"
    yield from _generators(recipe)
    yield from _layout(recipe)
    yield from _images(recipe)
    yield from _scoring_servers(recipe)
    yield from _vllm(recipe)
    if (recipe.gpus.evaluator or 0) > 1 and (recipe.offline or not recipe.rollout.on_servers):
        yield "gpus.evaluator is above 1, but only an evaluator that samples on a server spans GPUs"
    yield from _quantization(recipe)
    if recipe.offline:
        yield from _offline(recipe)
    else:
        yield from _environments(recipe)
        yield from _rewards(recipe)
        yield from _groups(recipe)


def quantizes(recipe: "Recipe", path: str | None) -> bool:
    """Whether that model is the base that QLoRA holds in 4 bits, in whatever job it is loaded."""
    if not (path and recipe.lora and recipe.lora.quantize):
        return False
    return os.path.realpath(path) == os.path.realpath(recipe.model.path)


def _generators(recipe: "Recipe") -> Iterator[str]:
    data = recipe.data
    if recipe.offline and data.generators:
        yield f"algorithm {recipe.algorithm} needs replies, and generators have none: use grpo"
    trained = [data.train, *(each.path for each in data.mix.values())]
    if recipe.train.epochs and any(
        each.endless for line in trained for each in generators_in(line)
    ):
        yield "a generator is endless: set train.steps in place of train.epochs, or give it a size"


def _layout(recipe: "Recipe") -> Iterator[str]:
    train, parallel = recipe.train, recipe.train.parallel
    if train.ranks % parallel.ranks_per_copy:
        yield (
            f"train.ranks ({train.ranks}) must be a multiple of train.parallel's tensor x context "
            f"x pipeline ({parallel.ranks_per_copy})"
        )
    if (of_a_stage := train.ranks // parallel.pipeline) % parallel.expert:
        yield (
            f"train.parallel.expert ({parallel.expert}) must divide the {of_a_stage} rank(s) that "
            "hold each layer, which is train.ranks / train.parallel.pipeline"
        )
    if train.offload == "optimizer" and parallel.in_use:
        yield (
            "train.parallel runs on PyTorch's FSDP, which offloads the optimizer only together "
            "with the parameters: set train.offload=all"
        )
    if train.offload == "all" and train.zero_stage < 3:
        yield "train.offload=all fetches each layer as it is used, which needs train.zero_stage=3"
    if train.offload == "optimizer" and train.zero_stage == 0:
        yield "train.offload=optimizer needs train.zero_stage 1, 2 or 3"


def _scoring_servers(recipe: "Recipe") -> Iterator[str]:
    keys = []
    if (engine := recipe.masker.engine) != "local":
        keys.append(f"masker.engine={engine}")
        if recipe.rollout.engine != engine:
            yield f"masker.engine={engine} scores on the run's servers: set rollout.engine={engine}"
        if recipe.moe.routing_replay:
            yield (
                "a server would not replay the routes of moe.routing_replay as it scores: "
                "set masker.engine=local, or masker.score=false without masker.engine"
            )
    for name, block in (("reference", recipe.reference), ("teacher", recipe.teacher)):
        if block and block.url:
            keys.append(f"{name}.url")
            if block.sharded:
                yield f"{name}.url and {name}.sharded both say where that model runs: unset one"
            if block.url.rstrip("/") in {url.rstrip("/") for url in recipe.sglang.urls}:
                yield (
                    f"{name}.url is among sglang.urls, which follow the run's versions: "
                    "a frozen model needs a server of its own"
                )
    for key, temperature in _temperatures(recipe).items():
        if keys and temperature not in (None, 1):
            server = "vLLM" if engine == "vllm" else "SGLang"
            yield f"{keys[0]} needs {key}=1, not {temperature:g}: {server} scores at no other"


def _vllm(recipe: "Recipe") -> Iterator[str]:
    if recipe.rollout.engine != "vllm":
        return
    least, most = VLLM_TEMPERATURES
    temperatures = _temperatures(recipe) | {"eval.temperature": recipe.eval.temperature}
    for key, temperature in temperatures.items():
        if temperature and not least <= temperature <= most:
            yield f"{key} is {temperature:g}, and vLLM samples only from {least:g} to {most:g}"


def _temperatures(recipe: "Recipe") -> dict[str, float | None]:
    return {
        "rollout.temperature": recipe.rollout.temperature,
        "gateway.temperature": recipe.gateway.temperature if recipe.gateway else None,
    }


def _quantization(recipe: "Recipe") -> Iterator[str]:
    if not (recipe.lora and recipe.lora.quantize):
        return
    whole = "lora.quantize keeps the whole 4-bit model on each rank"
    if recipe.train.parallel.in_use:
        yield f"{whole}, so it excludes train.parallel"
    if recipe.train.zero_stage == 3:
        yield f"{whole}, which stage 3 cannot share out: set train.zero_stage to 0, 1 or 2"
    if recipe.rollout.engine != "local":
        yield (
            f"rollout.engine={recipe.rollout.engine} would sample from the unquantised model, "
            "while lora.quantize trains on the 4-bit one: set rollout.engine=local"
        )
    reference = recipe.reference
    if quantizes(recipe, recipe.reference_path) and (reference.url or reference.sharded):
        key = "reference.url" if reference.url else "reference.sharded"
        yield (
            f"with {key} the reference would be the unquantised model, and so differ from "
            f"version 0 under lora.quantize: unset {key}"
        )


def _images(recipe: "Recipe") -> Iterator[str]:
    if not recipe.model.images:
        if recipe.model.image_options:
            yield "model.image_options needs model.images=true"
        return
    if recipe.algorithm == "reward_model":
        yield "a reward model reads text only, so it excludes model.images"
    if recipe.critic:
        yield "a critic reads text only, so it excludes model.images"


def _offline(recipe: "Recipe") -> Iterator[str]:
    advantage, loss = recipe.advantage, recipe.loss
    for_rl = {
        "environment": recipe.environment,
        "agent": recipe.agent,
        "user": recipe.user,
        "judge": recipe.judge,
        "swe": recipe.swe,
        "synth": recipe.synth,
        "reward.group": recipe.reward.group,
        "gateway": recipe.gateway,
        "critic": recipe.critic,
        "teacher": recipe.teacher,
        "rejection_sampling": recipe.rejection_sampling,
        "reward.function": recipe.reward.function or any(recipe.data.own_rewards.values()),
        "reward.model": recipe.reward.model,
        "advantage.kl_ctl": advantage.kl_ctl,
        "advantage.function": advantage.function,
        "moe.routing_replay": recipe.moe.routing_replay,
    }
    for key in ("kl_weight", "entropy_bonus", "m2_threshold", "function", "mask_function"):
        for_rl[f"loss.{key}"] = getattr(loss, key)
    for key in (key for key, value in for_rl.items() if value):
        yield (
            f"algorithm {recipe.algorithm} trains on the data's own replies: unset {key}, or for "
            "RL set algorithm=grpo and a train.lr to suit"
        )
    if recipe.rollout.group_size != 1 + recipe.on_pairs:
        yield f"algorithm {recipe.algorithm} samples nothing: unset rollout.group_size"
    if recipe.rollout.engine != "local":
        yield f"algorithm {recipe.algorithm} samples nothing: unset rollout.engine"


def _environments(recipe: "Recipe") -> Iterator[str]:
    agent, environment, judge = recipe.agent, recipe.environment, recipe.judge
    if agent and not (agent.ways or environment):
        yield "in agent, set exactly one of command, function and remote"
    if agent and agent.ways and environment:
        yield "an environment takes the agent's place: unset agent.command, function and remote"
    if agent and agent.max_calls and environment:
        yield "an environment has its own limit on calls: use environment.max_turns"
    for key in ("user", "synth"):
        if getattr(recipe, key) and not environment:
            yield f"{key} needs an environment: set environment.function, mcp or tau2"
    if recipe.tau2 and not recipe.user:
        yield "environment.tau2 needs a simulated user: set user.url and user.model, or user.path"
    if recipe.synth and not recipe.user:
        yield "synth needs a simulated user: set user.url and user.model, user.path or user.script"
    if recipe.synth and recipe.tau2 and not recipe.tau2.domain:
        yield "synth needs environment.tau2.domain"
    if recipe.swe and not (agent and agent.command):
        yield "swe needs agent.command, the coding agent"
    if recipe.plays_seeds and recipe.train.epochs:
        yield "an environment's seeds are endless: set train.steps in place of train.epochs"
    if recipe.synth and environment and environment.library:
        yield f"synth writes tasks for tools: unset environment.{environment.library}"
    if environment and not (environment.self_play or recipe.user):
        yield "environment.self_play=false needs an opponent: set user.url, path or script"
    if judge and not (judge.rubric or (environment and environment.asks_a_judge)):
        yield "judge needs judge.rubric, which says what is good"
    if recipe.reviews and not recipe.data.has_tasks:
        yield "a judge or a group reward needs data.train, the tasks that it scores"
    if recipe.reviews and agent and agent.remote:
        yield "a remote agent sets its own rewards: unset judge and reward.group"


def _rewards(recipe: "Recipe") -> Iterator[str]:
    data, agent, scored = recipe.data, recipe.agent, recipe.scores_replies
    rated = scored or agent or recipe.reviews
    taught = recipe.teacher is not None and not recipe.teacher.rl_loss_weight
    if recipe.algorithm == "distill" and recipe.teacher is None:
        yield "algorithm distill needs teacher.path"
    if agent and not (data.has_tasks or recipe.synth):
        key = "environment" if recipe.environment else "agent"
        yield f"{key} needs data.train, the tasks that it is given"
    if agent and agent.remote and scored:
        yield "a remote agent sets its own rewards: unset reward.function and reward.model"
    if agent and agent.remote and data.has_eval:
        yield "a remote agent comes only for training tasks: unset data.eval and data.holdout"
    if not scored and (recipe.library_reward or any(data.own_rewards.values())):
        name, source = data.without_a_reward[0]
        if name in data.mix:
            yield f"the set {name} of data.mix needs a reward of its own, or {_A_REWARD}"
        elif names_generators(data.train):
            yield f"{source} has no scorer: give it a reward, as the eval of a set in data.mix"
        elif not (rated or taught):
            yield f"{source} needs {_A_REWARD}"
    if data.has_tasks and not (rated or taught):
        yield f"data.train needs {_A_REWARD}"
    if data.has_eval and not rated:
        yield f"{'data.eval' if data.eval else 'data.holdout'} needs {_A_REWARD}"
    if scored and not (data.has_tasks or data.has_eval):
        key = "reward.function" if recipe.reward.function else "reward.model"
        yield f"{key} needs data.train, the tasks that it scores"
    if taught and not rated and recipe.advantage.drop_no_signal and data.has_tasks:
        yield "without a reward every group would be dropped: set advantage.drop_no_signal=false"
    if recipe.promotes and data.has_tasks:
        yield (
            "gateway.serve=promoted is for online runs: the tasks of data.train are always "
            "sampled from the newest version"
        )


def _groups(recipe: "Recipe") -> Iterator[str]:
    advantage = recipe.advantage
    if recipe.online and advantage.adv_norm and advantage.adv_norm.mean_level == "group":
        yield (
            "an online conversation is a group of one, so advantage.adv_norm.mean_level=group "
            "would centre it on itself: set it to batch, or null"
        )
    lone = recipe.rollout.group_size == 1 and not recipe.online
    if lone and (advantage.group_relative or advantage.drop_no_signal):
        yield (
            "rollout.group_size 1 learns nothing, because a lone reward equals its group's "
            "mean: set rollout.group_size to 2 or more, or compare across the batch with "
            "advantage.reward_norm.mean_level=batch, advantage.reward_norm.std_level=batch "
            "and advantage.drop_no_signal=false"
        )
    if (advantage.overlong_tokens or 0) > recipe.rollout.max_new_tokens:
        yield "advantage.overlong_tokens is above rollout.max_new_tokens, whose last part it is"


def unwise_settings(recipe: "Recipe") -> Iterator[str]:
    """Warns of each setting that is allowed, but probably a mistake."""
    run_ahead, max_lag = recipe.staleness.least_ahead, recipe.lag_limit
    spread = recipe.scheduler.type != "local"
    if max_lag < 2 * run_ahead:
        yield (
            f"staleness.max_lag ({max_lag}) is below twice run_ahead ({run_ahead}): slow "
            "rollouts will be dropped, and training will favour short ones"
        )
    if recipe.data.max_tokens and not recipe.offline:
        yield "data.max_tokens has no effect in RL: it is for SFT and pairs"
    for key in ("path", "sharded") if not recipe.reference_path else ():
        if getattr(recipe.reference, key):
            yield f"reference.{key} has no effect without advantage.kl_ctl or loss.kl_weight"
    for block in (recipe.sglang, recipe.vllm):
        if block.urls and recipe.rollout.engine != block.engine:
            yield f"{block.engine}.urls has no effect without rollout.engine={block.engine}"
    if recipe.sandbox.type == "unsafe":
        yield "sandbox.type is unsafe: code that a model writes runs with your rights"
    if spread and recipe.store.uri is None:
        yield f"without store.uri, every node must share {recipe.run.folder}"
    if spread and recipe.agent and recipe.gateway and "//127.0.0.1:" in recipe.gateway.address:
        yield "workers on other nodes need an address in gateway.host or gateway.url"
