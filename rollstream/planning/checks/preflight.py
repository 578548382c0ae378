"""The checks that cost little, so that a bad input stops a command before anything starts."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from rollstream.concurrency import run_blocking
from rollstream.data import Tasks, evaluation_tasks, prompt_messages, training_tasks
from rollstream.data.examples import UnfitRow
from rollstream.data.prompts import marked_openings, refuse_templated
from rollstream.events import Notify
from rollstream.images.vision import vision_for
from rollstream.log.ports import free_ports
from rollstream.planning.checks.code_tasks import check_code_tasks
from rollstream.planning.checks.user_code import check_agents, require_what_rows_need
from rollstream.producers.gateway.errors import cannot_listen
from rollstream.producers.offline.examples import Examples
from rollstream.producers.sandbox.sandbox import Sandbox, export_settings
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.client import require_usable
from rollstream.store.run_folder import RunFolder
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
from rollstream.text.model_folder import CONFIG, has_chat_template, read_json, require_trust


@dataclass(frozen=True)
class RunInputs:
    tasks: Tasks
    model: Path
    facts: ModelFacts


def read_inputs(recipe: Recipe, notify: Notify, *, trains: bool = True) -> RunInputs:
    """Reads and checks the data and the models' small files. It downloads no weights."""
    if recipe.synth:
        raise InputError("a recipe with a synth block writes tasks: run it with `rollstream synth`")
    for warning in recipe.warnings():
        notify(f"warning: {warning}")
    if trains:
        require_usable(recipe)
    tasks = training_tasks(recipe)
    held_out = evaluation_tasks(recipe)
    for remark in dict.fromkeys(tasks.notes + held_out.notes):
        notify(f"warning: {remark}")
    require_what_rows_need(recipe, chain(tasks, held_out))
    check_code_tasks(recipe, chain(tasks, held_out), notify)
    model = fetch_model(recipe.model.path, weights=False)
    _check_formats(recipe, model, trains)
    if recipe.model.chat_template:
        read_template(recipe.model.chat_template)
    elif (tasks or recipe.gateway) and recipe.data.chat and not has_chat_template(model):
        notify(
            f"{recipe.model.path} has no chat template, so it gets `User:` and `Assistant:` lines"
        )
    _check_other_models(recipe, model)
    _check_images(recipe, model)
    if not (recipe.offline or recipe.agent):
        _refuse_templated(recipe, model, tasks)
    if trains and recipe.constrains_architecture:
        from rollstream.planning.checks.models import require_layout  # imports torch

        require_layout(recipe)
    if trains and recipe.lora and (recipe.lora.quantize or recipe.rollout.on_servers):
        from rollstream.planning.checks.models import require_adapters

        require_adapters(recipe, model)
    if recipe.offline and tasks:
        with suppress(UnfitRow):
            Examples(recipe).group(tasks[0])
    return RunInputs(tasks, model, read_facts(model))


def _check_formats(recipe: Recipe, model: Path, trains: bool) -> None:
    """Refuses a folder's own code, quantised weights or adapter where the run cannot use them."""
    for path in recipe.model_paths:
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
    """Refuses prompts that hold the chat template already, among the first tasks.

    `check` looks at all, and the run drops any other such task.
    """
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


def check_synthesis(recipe: Recipe, notify: Notify) -> None:
    """Checks a recipe that writes tasks. It downloads no weights, and asks no model."""
    if recipe.synth is None:
        raise InputError("the recipe has no synth block: set synth.writer.url, path or script")
    for warning in recipe.warnings():
        notify(f"warning: {warning}")
    if not recipe.data.has_eval:
        notify("warning: without data.eval, no task is removed for being like a held-out one")
    if recipe.synth.checker == "code":
        Sandbox(recipe.sandbox).require()
    if recipe.synth.steer:
        RunFolder(Path(recipe.synth.steer)).recipe()
    for chat_model in recipe.chat_models.values():
        if chat_model.path:
            fetch_model(chat_model.path, weights=False)
    evaluation_tasks(recipe)
    export_settings(recipe.sandbox)
    run_blocking(check_agents(recipe))
