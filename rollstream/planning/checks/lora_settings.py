"""Filling in what a `lora` block leaves to the model and the data."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollstream.data import training_tasks
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.algorithm import LoraSettings
from rollstream.schemas.records import Task
from rollstream.store.run_folder import RunFolder
from rollstream.text.adapter_folder import ADAPTER_CONFIG, adapter_in
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.text.model_folder import (
    CHAT_TEMPLATE,
    TOKENIZER_CONFIG,
    read_file,
    read_json,
    read_tokenizer,
    what_is_missing,
)

_REPLY = "0123"


def complete_lora(
    recipe: Recipe, tasks: Sequence[Task] | None = None, *, fresh: bool = False
) -> Recipe:
    """Takes the rank of any adapter in `model.path`, and decides `lora.embeddings`."""
    if (lora := recipe.lora) is None:
        return recipe
    model, folder = fetch_model(recipe.model.path, weights=False), RunFolder(recipe.run.folder)
    if adapter := adapter_in(model):
        lora = _as_in_adapter(lora, adapter)
    if lora.embeddings is None and folder.exists and not fresh:
        begun = folder.recipe().lora  # its versions and checkpoints have a shape already
        lora = lora.model_copy(update={"embeddings": begun and begun.embeddings})
    elif lora.embeddings is None and recipe.algorithm != "reward_model":
        tasks = training_tasks(recipe) if tasks is None else tasks
        if new_tokens(recipe, model, tasks):
            lora = lora.model_copy(update={"embeddings": True})
    completed = recipe.model_copy(update={"lora": lora})
    if lora.embeddings and recipe.rollout.on_servers:
        from rollstream.planning.checks.models import require_adapters  # imports torch

        require_adapters(completed, model)
    return completed


def new_tokens(recipe: Recipe, model: Path, tasks: Sequence[Task]) -> list[str]:
    """The added tokens that the data or a reply's end needs, and that the model has not learned."""
    tokenizer, facts = read_tokenizer(model), read_facts(model)
    added = tokenizer.get_added_tokens_decoder()
    ids = {token.content: number for number, token in added.items() if token.content.strip()}
    any_added = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)")
    used = set(any_added.findall(f"{recipe.data.system or ''} {recipe.data.suffix}"))
    for task in tasks:
        used.update(any_added.findall(json.dumps(task.row, ensure_ascii=False, default=str)))
    closing = set(any_added.findall(_after_a_reply(recipe, model))[:1])

    known = _own_template_and_tokens(model)
    first_added = tokenizer.get_vocab_size(with_added_tokens=False)
    appended = {name for name in used if ids[name] >= first_added} | closing
    new = {name for name in appended if name not in known and ids[name] not in facts.end_tokens}
    doubtful = {ids[name] for name in appended - new}
    if doubtful and not what_is_missing(model, weights=True):
        from rollstream.model.token_rows import untrained_tokens  # torch takes seconds to import

        new |= {added[each].content for each in untrained_tokens(model, doubtful, added)}
    for name in sorted(name for name in new if ids[name] >= facts.vocab_size):
        raise InputError(
            f"the tokenizer has {name} as token {ids[name]}, but the model has only "
            f"{facts.vocab_size} embeddings: call resize_token_embeddings, and save it again"
        )
    return sorted(new)


def _after_a_reply(recipe: Recipe, model: Path) -> str:
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
    if recipe.data.chat or not recipe.offline:
        with suppress(InputError):  # a template that fails is reported with the row it fails on
            return Chat(model, recipe.model).render(turns, opening=False).rpartition(_REPLY)[2]
    return ""


def _own_template_and_tokens(model: Path) -> str:
    config, file = read_json(model / TOKENIZER_CONFIG), model / CHAT_TEMPLATE
    keys = ("chat_template", "bos_token", "eos_token", "pad_token", "unk_token")
    template = read_file(file).decode(errors="replace") if file.exists() else ""
    return template + str([config.get(key) for key in keys])


def _as_in_adapter(lora: LoraSettings, adapter: Path) -> LoraSettings:
    config = read_json(adapter / ADAPTER_CONFIG)
    layers = config.get("target_modules")
    names = {each.rpartition(".")[2] for each in layers} if isinstance(layers, list) else set()
    own = {"rank": config.get("r", 8), "alpha": config.get("lora_alpha", 8)}
    own["target_modules"] = sorted(names)
    stated = lora.model_dump(exclude_unset=True)
    if targets := stated.pop("target_modules", None):
        stated["target_modules"] = sorted(set(targets))
    for key in (key for key, value in own.items() if stated.get(key, value) != value):
        raise InputError(
            f"lora.{key} is {stated[key]}, but the adapter in model.path has {own[key] or layers}: "
            f"unset lora.{key} to go on with that adapter, or merge it to begin a new one"
        )
    return lora.model_copy(update=own)
