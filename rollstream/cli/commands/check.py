"""`rollstream check`: validates a recipe and its data, and prints the plan."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from rollstream.config.loading import load_recipe
from rollstream.data import evaluation_tasks
from rollstream.planning.checks.agents import describe_agents
from rollstream.planning.checks.calls import describe_calls
from rollstream.planning.checks.cluster import check_cluster
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.examples import describe_rows
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.preflight import (
    RunInputs,
    check_user_code,
    model_paths,
    read_inputs,
)
from rollstream.planning.checks.prompts import Prompts
from rollstream.planning.checks.synthesis import check_synthesis, describe_synthesis
from rollstream.planning.memory.fitting import fit, longest_rollout
from rollstream.planning.memory.machine import Machine
from rollstream.roles import local_roles, process_counts
from rollstream.runtime.launcher import Launcher
from rollstream.runtime.resume import with_begun_defaults
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import NO_LAG_LIMIT, Recipe
from rollstream.schemas.recipe.algorithm import RejectionSampling
from rollstream.terminal import clip, note, say
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model


def command(path: Path, overrides: list[str]) -> None:
    recipe = with_begun_defaults(load_recipe(path, overrides))
    if recipe.synth:
        check_synthesis(recipe)
        _show(describe_synthesis(recipe, recipe.synth).items())
    else:
        _check_training(recipe)
    check_cluster(recipe)
    say("the recipe is valid")


def _show(lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        say(f"{label:<10} {text}")


def _check_training(recipe: Recipe) -> None:
    inputs = read_inputs(recipe)
    recipe = complete_lora(recipe, inputs.tasks)
    check_user_code(recipe)
    for model in model_paths(recipe):
        if Path(model).is_dir():
            fetch_model(model)
    require_usable_gpus(recipe, local_roles(recipe))
    from rollstream.planning.checks.loadable import (
        require_loadable,  # torch takes seconds to import
    )

    require_loadable(recipe)
    device = _device(recipe)
    prompts, longest = _prompts(recipe, inputs)
    _show((_plan(recipe, inputs) | device | prompts).items())
    found = fit(recipe, longest_rollout(recipe, inputs, longest), Machine.here(recipe))
    _show(("memory", line) for line in found.lines)
    _show([("chosen", found.chosen)] if found.chosen else [])
    for warning in found.warnings:
        note(f"warning: {warning}")
    found.require_room()
    _show(("placement", line) for line in Launcher(found.recipe).placement())


def _plan(recipe: Recipe, inputs: RunInputs) -> dict[str, str]:
    train, rollout, staleness = recipe.train, recipe.rollout, recipe.staleness
    data = f"{len(inputs.tasks):,} tasks from {recipe.data.name}"
    tickets = (staleness.run_ahead + 1) * train.groups_per_step
    steps = train.planned_steps(len(inputs.tasks))
    longest_reply = min(rollout.max_new_tokens, inputs.facts.context_length)
    plan = {
        "run": f"{recipe.run.name} in {recipe.run.folder}, seed {recipe.run.seed}",
        "kafka": recipe.kafka.bootstrap
        or f"an embedded broker on {recipe.kafka.host or 'loopback'}",
        "weights": f"in {recipe.store.uri or 'the folder of the run'}",
        "algorithm": _describe_algorithm(recipe),
        "engine": rollout.engine,
        "processes": ", ".join(f"{n} {role}" for role, n in process_counts(recipe).items()),
        "model": f"{recipe.model.path}, with a context of {inputs.facts.context_length:,} tokens",
        "data": data if inputs.tasks else "none: the run waits for outside producers",
        "reward": _describe_rewards(recipe) or "given by the producers",
        "steps": f"{steps} of {train.groups_per_step} groups x {rollout.group_size} "
        f"rollouts, each up to {longest_reply} new tokens",
        "update": f"AdamW at {train.lr:g}, on {train.layout}",
        "staleness": f"at most {tickets} tickets open; "
        f"groups more than {recipe.lag_limit} versions old are dropped",
        "masks": _describe_masks(recipe.rejection_sampling),
    }
    if recipe.offline:
        plan = {
            k: v for k, v in plan.items() if k not in ("engine", "reward", "staleness", "masks")
        }
        plan["steps"] = f"{steps} of {train.groups_per_step} rows"
    return plan | _gateway(recipe)


def _describe_algorithm(recipe: Recipe) -> str:
    parts = {
        f"the reference {recipe.reference_path}": recipe.reference_path,
        f"the teacher {recipe.teacher and recipe.teacher.path}": recipe.teacher,
        "a critic": recipe.critic,
        f"LoRA of rank {recipe.lora and recipe.lora.rank}": recipe.lora,
        "the embeddings trained whole": recipe.lora and recipe.lora.embeddings,
    }
    used = ", ".join(text for text, setting in parts.items() if setting)
    return f"{recipe.algorithm}, with {used}" if used else recipe.algorithm


def _describe_rewards(recipe: Recipe) -> str:
    named = (recipe.reward.function, *recipe.data.own_rewards.values(), recipe.reward.model)
    judge = f"the judge {recipe.judge.name}" if recipe.judge and recipe.judge.rubric else None
    named += (recipe.reward.group, judge)
    only_taught = recipe.teacher and recipe.data.has_tasks and not recipe.agent
    return ", ".join(dict.fromkeys(filter(None, named))) or ("none" if only_taught else "")


def _gateway(recipe: Recipe) -> dict[str, str]:
    if (gateway := recipe.gateway) is None:
        return {}
    port = f"port {gateway.port}" if gateway.port else "a free port"
    plan = {"gateway": f"on {port} of {gateway.host}, serving the {gateway.serve} version"}
    if provider := gateway.forward:
        plan["forward"] = f"{1 - provider.policy_share:.0%} of conversations go to {provider.url}"
    if agent := recipe.agent:
        plan["agent"] = agent.command or agent.function or "remote: it asks the gateway for tasks"
        plan["reward"] = _describe_rewards(recipe) or "given by the agent"
        plan |= describe_agents(recipe)
    if recipe.online:
        train, limited = recipe.train, recipe.lag_limit < NO_LAG_LIMIT
        plan["data"] = "none: the run waits for agents"
        plan["reward"] = f"ratings, for up to {gateway.rating_window:g} s after the last turn"
        plan["steps"] = (
            f"{train.steps} of {train.groups_per_step} rated conversations, "
            f"or of fewer after {recipe.batch_wait:g} s"
        )
        plan["staleness"] = (
            f"max_lag is {recipe.lag_limit}" if limited else "no limit but the masks"
        )
    return plan


def _device(recipe: Recipe) -> dict[str, str]:
    if recipe.scheduler.type != "local":
        return {}  # this machine's are not the nodes'
    from rollstream.model.device import pick_device
    from rollstream.model.precision import choose_dtype, pick_dtype

    device = pick_device(
        recipe.model.device, local_rank=recipe.train.ranks // recipe.train.nodes - 1
    )
    dtype = str(pick_dtype(recipe, device)).removeprefix("torch.")
    text = f"{device.type}, in {dtype}"
    if device.type == "cpu" and recipe.model.device != "cpu" and recipe.gpus.memory_gb:
        planned = str(choose_dtype(recipe, on_cpu=False)).removeprefix("torch.")
        text += f"; the memory is planned for GPUs, in {planned}"
    return {"device": text}


def _describe_masks(settings: RejectionSampling | None) -> str:
    if settings is None:
        return "none"
    bounds = f"above {settings.upper:g}"
    if settings.lower is not None:
        bounds = f"below {settings.lower:g} or {bounds}"
    return f"{settings.action} each {settings.level} whose {settings.metric} is {bounds}"


def _prompts(recipe: Recipe, inputs: RunInputs) -> tuple[dict[str, str], int]:
    """Renders every task, so that a row which the template or the context refuses shows now.

    Also returns the longest prompt's length, or 0 if the tasks do not tell it.
    """
    if not (inputs.tasks or recipe.gateway):
        return {}, 0
    if recipe.offline:
        sets = {"training": inputs.tasks, "held-out": evaluation_tasks(recipe)}
        return describe_rows(recipe, inputs.model, {k: rows for k, rows in sets.items() if rows}), 0
    prompts, context = Prompts(recipe, inputs), inputs.facts.context_length
    held_out = evaluation_tasks(recipe)
    if recipe.agent or not (tasks := inputs.tasks or held_out):
        hello = clip(prompts.chat.render([{"role": "user", "content": "Hello"}]), 400)
        return {"template": hello, "tool calls": describe_calls(recipe, prompts.chat)}, 0
    longest = 0
    for task in chain(inputs.tasks, held_out):
        try:
            length = len(prompts.tokens_of(task))
        except InputError as error:
            raise InputError(f"{task.source}: {error}") from error
        if length >= context:
            raise InputError(f"{task.source}: {length:,} tokens fill the context of {context:,}")
        longest = max(longest, length)
    first = prompts.tokens_of(tasks[0])
    text = clip(Decoder(inputs.model).decode(first), 400)
    return {"prompts": f"up to {longest:,} tokens; the first is: {text}"}, longest
