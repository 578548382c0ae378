"""The checks that cost little, so that a bad input stops a command before anything starts."""

import asyncio
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from rollstream.data import Tasks, evaluation_tasks, prompt_messages, training_tasks
from rollstream.data.examples import UnfitRow
from rollstream.data.prompts import marked_openings, refuse_templated
from rollstream.images.vision import vision_for
from rollstream.log.ports import free_ports
from rollstream.planning.checks.agents import check_agents, require_what_rows_need
from rollstream.producers.environments.sandbox.sandbox import export_settings
from rollstream.producers.gateway.errors import cannot_listen
from rollstream.producers.gateway.forwarding import provider_key
from rollstream.producers.offline.examples import Examples
from rollstream.producers.policy.own_engine import ENGINE
from rollstream.producers.rewards.interface import RewardRunner
from rollstream.producers.rewards.recipe_reward import reward_runner
from rollstream.producers.user_code.functions import REDACTION
from rollstream.producers.user_code.pool import CallPool
from rollstream.producers.user_code.process import UserFunction
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.user_functions import Contract
from rollstream.store import require_usable
from rollstream.terminal import note
from rollstream.text.adapter_folder import adapter_in
from rollstream.text.chat import Chat
from rollstream.text.model_files import (
    ModelFacts,
    fetch_model,
    read_facts,
    read_template,
    stored_quantization,
    vocabulary_digest,
)
from rollstream.text.model_folder import CONFIG, has_chat_template, read_json
from rollstream.text.own_code import require_trust
from rollstream.trainer.plugins import named_in


@dataclass(frozen=True)
class RunInputs:
    tasks: Tasks
    model: Path
    facts: ModelFacts


def read_inputs(recipe: Recipe, *, trains: bool = True) -> RunInputs:
    """Downloads the model's small files, but not its weights."""
    if recipe.synth:
        raise InputError("a recipe with a synth block writes tasks: run it with `rollstream synth`")
    for warning in recipe.warnings():
        note(f"warning: {warning}")
    if trains:
        require_usable(recipe)
    tasks = training_tasks(recipe)
    held_out = evaluation_tasks(recipe)
    for remark in dict.fromkeys(tasks.notes + held_out.notes):
        note(f"warning: {remark}")
    require_what_rows_need(recipe, chain(tasks, held_out))
    model = fetch_model(recipe.model.path, weights=False)
    _check_formats(recipe, model, trains)
    if recipe.model.chat_template:
        read_template(recipe.model.chat_template)
    elif (tasks or recipe.gateway) and recipe.data.chat and not has_chat_template(model):
        note(f"{recipe.model.path} has no chat template, so it gets `User:` and `Assistant:` lines")
    _check_other_models(recipe, model)
    _check_images(recipe, model)
    if not (recipe.offline or recipe.agent):
        _refuse_templated(recipe, model, tasks)
    if trains and recipe.constrains_architecture:
        from rollstream.planning.checks.layout import (
            require_layout,  # torch takes seconds to import
        )

        require_layout(recipe)
    if trains and recipe.lora and (recipe.lora.quantize or recipe.rollout.engine == "sglang"):
        from rollstream.planning.checks.lora import require_adapters

        require_adapters(recipe, model)
    if recipe.offline and tasks:
        with suppress(UnfitRow):
            Examples(recipe).group(tasks[0])
    return RunInputs(tasks, model, read_facts(model))


def model_paths(recipe: Recipe) -> list[str]:
    """Of every model that the run loads."""
    others = (recipe.critic.path if recipe.critic else None, recipe.reward.model)
    frozen = [p for field, p in recipe.frozen_paths.items() if field not in recipe.frozen_urls]
    speakers = [each.path for each in recipe.chat_models.values()]
    return list(dict.fromkeys([recipe.model.path, *frozen, *filter(None, [*others, *speakers])]))


def _check_formats(recipe: Recipe, model: Path, trains: bool) -> None:
    """Of what a model's folder may hold besides plain weights."""
    for path in model_paths(recipe):
        require_trust(folder := fetch_model(path, weights=False), recipe.model.trust_remote_code)
        stored_quantization(folder)
    stored, engine = stored_quantization(model), recipe.rollout.engine
    if engine != "local" and (stored or adapter_in(model)):
        kind, remedy = (
            ("quantised", "its original") if stored else ("an adapter", "a merged export")
        )
        raise InputError(
            f"model.path is {kind}, so rollout.engine={engine} would not hold the trainer's "
            f"model: set rollout.engine=local, or name {remedy}"
        )
    if trains and stored == "4-bit" and (not recipe.lora or recipe.train.zero_stage == 3):
        raise InputError(
            "model.path is quantised to 4 bits, which can be neither trained nor shared out: "
            "train adapters over it, with lora.rank=16 and train.zero_stage 0, 1 or 2"
        )


def _check_images(recipe: Recipe, model: Path) -> None:
    if vision_for(recipe, model):
        return
    if "vision_config" in read_json(model / CONFIG):
        from rollstream.model.loading import loading, model_class  # torch takes seconds to import

        with loading(model):
            model_class(model, "tokens", images=False, trusted=recipe.model.trust_remote_code)


def _refuse_templated(recipe: Recipe, model: Path, tasks: Tasks) -> None:
    """Of the first tasks. `check` looks at all, and the run drops any other such task."""
    chat = None
    for task in islice(tasks, 1000):
        if marked_openings(messages := prompt_messages(task, recipe.data)):
            chat = chat or Chat(model, recipe.model)
            try:
                refuse_templated(messages, chat.render)
            except InputError as error:
                raise InputError(f"{task.source}: {error}") from None


def _check_other_models(recipe: Recipe, own: Path) -> None:
    readers = {
        "reference.path": recipe.reference_path,
        "teacher.path": recipe.teacher and recipe.teacher.path,
        "critic.path": recipe.critic and recipe.critic.path,
    }
    for key, path in readers.items():
        if not path or (other := fetch_model(path, weights=False)) == own:
            continue
        too_small = read_facts(other).vocab_size < read_facts(own).vocab_size
        if too_small or vocabulary_digest(other) != vocabulary_digest(own):
            raise InputError(f"{key} reads the policy's token ids, but has another vocabulary")
    if recipe.reward.model:
        folder = fetch_model(recipe.reward.model, weights=False)
        if not has_chat_template(folder):
            raise InputError(f"reward.model {recipe.reward.model} has no chat template")
        if "SequenceClassification" not in str(read_json(folder / CONFIG).get("architectures")):
            raise InputError(
                f"reward.model {recipe.reward.model} is no reward model: train one with "
                "`algorithm: reward_model`, and export it"
            )


def check_user_code(recipe: Recipe) -> None:
    async def load(pool: CallPool | RewardRunner) -> None:
        try:
            await pool.start()
        finally:
            await pool.close()

    def load_as_a_role_would(name: str, contract: Contract) -> None:
        """These run inside a role's process, and so with all of its variables."""
        asyncio.run(load(CallPool(UserFunction(name, contract, 1, 1, dict(os.environ)))))

    export_settings(recipe.sandbox)
    gateway = recipe.gateway
    without_model = recipe.reward.model_copy(update={"model": None})
    asyncio.run(load(reward_runner(recipe.model_copy(update={"reward": without_model}))))
    for name, contract in named_in(recipe):
        load_as_a_role_would(name, contract)
    asyncio.run(check_agents(recipe))
    if gateway and gateway.redact:
        load_as_a_role_would(gateway.redact, REDACTION)
    if ":" in (engine := recipe.rollout.engine):
        load_as_a_role_would(engine, ENGINE)
    if gateway and gateway.forward:
        provider_key(gateway.forward)


def with_gateway_port(recipe: Recipe) -> Recipe:
    """Sees that the port is free. For 0 it picks one, which a restarted gateway then keeps."""
    if (gateway := recipe.gateway) is None:
        return recipe
    try:
        family = socket.getaddrinfo(gateway.host, gateway.port, type=socket.SOCK_STREAM)[0][0]
        port = gateway.port or free_ports(1, gateway.host, family)[0]
        socket.create_server((gateway.host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise cannot_listen(gateway.host, gateway.port, error) from None
    return recipe.model_copy(update={"gateway": gateway.model_copy(update={"port": port})})
