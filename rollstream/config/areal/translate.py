"""Turns an AReaL config into a valid recipe, step by step, and writes it."""

from pathlib import Path

from rollstream.config.areal.config import ArealConfig
from rollstream.config.areal.data import carry_data, training_rows
from rollstream.config.areal.draft import RecipeDraft, report_on
from rollstream.config.areal.reinforcement import carry_reinforcement
from rollstream.config.areal.training import (
    carry_reference,
    carry_sinks,
    carry_training,
    carry_warmup,
)
from rollstream.config.resolving import resolve_paths
from rollstream.config.syntax import Place, Setting
from rollstream.config.writing import WrittenRecipe, as_comments, as_yaml
from rollstream.schemas.errors import InputError

_PREFERENCE_LOSSES = {"sigmoid": "dpo", "ipo": "ipo"}
_MAX_COMMENTS = 500  # so that no report outgrows what a recipe may hold


def import_config(config: Path, output: Path | None = None) -> WrittenRecipe:
    """Writes the matching recipe to a new file, by default in the working folder."""
    output = output or Path(f"{config.stem}.rollstream.yaml")
    draft = _translate(ArealConfig(config), output.parent)
    report = list(report_on(draft))
    header = as_comments([f"Imported from {config.name}.", *report[:_MAX_COMMENTS]])
    text = f"{header}\n{as_yaml(draft.tree())}"
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{output} exists already: name a new file with --output") from None
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    name, algorithm = draft.settings["run.name"], draft.settings["algorithm"]
    return WrittenRecipe(output, name, algorithm, [output.name], report)


def _translate(config: ArealConfig, recipe_folder: Path) -> RecipeDraft:
    if not (config.has("actor") and config["actor.path"]):
        raise config.error("it has no actor.path, so it is not a config for AReaL's trainers")
    draft, kind = RecipeDraft(config), _kind(config)
    if (given := config["train_dataset.type"]) and given.lower() != kind:
        draft.lost["train_dataset.type"] = "not rl, sft, rw or dpo: the config is taken for RL"
    carry_training(draft)
    if kind == "rl":
        carry_reinforcement(draft)
    elif kind == "dpo":
        _preferences(draft)
    else:
        draft.settings["algorithm"] = "sft" if kind == "sft" else "reward_model"
    carry_data(draft, kind)
    carry_warmup(draft, training_rows(draft))
    carry_sinks(draft)
    draft.validate()
    _check_paths(draft, recipe_folder)
    return draft


def _kind(config: ArealConfig) -> str:
    """Guesses what is trained. In AReaL the training script decides, not the config."""
    kind = (config["train_dataset.type"] or "").lower()
    if kind in ("rl", "sft", "rw", "dpo"):
        return str(kind)
    if config.has("gconfig") or config.has("rollout"):
        return "rl"
    raise config.error("train_dataset.type must be rl, sft, rw or dpo, to tell what is trained")


def _preferences(draft: RecipeDraft) -> None:
    algorithm = _PREFERENCE_LOSSES.get(draft.config["actor.loss_type"])
    if algorithm is None:
        raise draft.config.error("actor.loss_type must be sigmoid or ipo")
    draft.settings["algorithm"] = algorithm
    draft.carry("loss.beta", "actor.beta")
    carry_reference(draft)


def _check_paths(draft: RecipeDraft, recipe_folder: Path) -> None:
    """Lists missing files as things to do, since a config is often imported off its cluster."""
    for key, value in draft.settings.items():
        try:
            resolve_paths({key: Setting(value, Place(key, in_file=True))}, recipe_folder)
        except InputError:
            draft.to_do.append(f"{key}: {value} is neither a path on this machine nor a hub name")
