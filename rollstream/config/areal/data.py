"""Carries over the data and the evaluation, and fills in what AReaL keeps in Python."""

import os
import re
from pathlib import Path

from rollstream.config.areal.draft import RecipeDraft
from rollstream.data.splits import Split, files_of
from rollstream.schemas.errors import InputError

_GSM8K = {
    "data.fields": ["answer"],
    "data.suffix": r" Work step by step, and end with the answer in \boxed{}.",
    "reward.function": "rollstream.producers.rewards.maths:reward",
}
_WITH_IMAGES = ("clevr_count", "geometry3k", "virl39k")
_TRAINING_ROWS = {"openai/gsm8k": 7473, "Anthropic/hh-rlhf": 160_800}


def carry_data(draft: RecipeDraft, kind: str) -> None:
    config = draft.config
    if kind == "rl" and config["rollout.agent.mode"] not in ("inline", "subproc", "online"):
        raise config.error("rollout.agent.mode must be inline, subproc or online")
    if kind == "rl" and config["rollout.agent.mode"] == "online":
        _online(draft)
        return
    draft.carry("train.epochs", "total_train_epochs")
    if kind != "rl":
        draft.carry("data.max_tokens", "train_dataset.max_length")
    elif config["train_dataset.max_length"]:
        draft.lost["train_dataset.max_length"] = "in RL only the model's context limits a prompt"
    if path := config["train_dataset.path"] or "":
        draft.carry("data.train", "train_dataset.path")
        _split(draft, "data.split", "train_dataset.split", usual="train")
    else:
        draft.stand_ins["data.train"] = "rows.jsonl"
        draft.to_do.append("data.train: the config names no data")
    if "gsm8k" in path and kind in ("rl", "sft"):
        _gsm8k(draft, kind)
    elif kind == "rl":
        _unknown_task(draft)
    elif "hh-rlhf" not in path:
        draft.notes.append(
            "AReaL reads this data in Python: see with rollstream check that it fits"
        )
    if any(name in path.lower() for name in _WITH_IMAGES):
        draft.to_do.append("data.train: this set has images, so set model.images=true")
    if kind == "rl":
        _agent(draft)
    _evaluation(draft, kind)


def training_rows(draft: RecipeDraft) -> int | None:
    """How many rows the data has, if it is a set that AReaL's own examples use."""
    settings = draft.settings
    return None if "data.split" in settings else _TRAINING_ROWS.get(settings.get("data.train", ""))


def _split(draft: RecipeDraft, ours: str, theirs: str, usual: str | None) -> None:
    name = draft.config[theirs]
    if name and not re.fullmatch(r"[\w.-]+", name):
        draft.lost[theirs] = f"{ours} takes a whole split, by its name"
    elif name and name != usual:
        draft.carry(ours, theirs)


def _online(draft: RecipeDraft) -> None:
    draft.settings["gateway"] = {}
    draft.carry("gateway.discount", "rollout.agent.turn_discount")
    draft.carry("gateway.session_timeout", "rollout.agent.session_timeout_seconds")
    draft.idle |= {"total_train_epochs", "valid_dataset", "evaluator"}
    rows = {".".join(key) for key in draft.config.keys if key[0] == "train_dataset"}
    draft.idle |= rows - {"train_dataset.batch_size"}
    if "train.steps" not in draft.settings:
        draft.to_do.append("train.steps: an online run has no epochs, so say when it ends")


def _gsm8k(draft: RecipeDraft, kind: str) -> None:
    draft.settings["data.prompt_field"] = "question"
    if not os.path.exists(draft.settings["data.train"]):
        draft.settings["data.subset"] = "main"
    if kind == "sft":
        draft.settings["data.columns"] = {"completion": "answer"}
        draft.notes.append(
            "the data's name has gsm8k in it, so its columns are question and answer"
        )
    else:
        draft.settings |= _GSM8K
        draft.notes.append(
            "AReaL's prompt and reward are in Python: the recipe has Rollstream's own for GSM8K, "
            "with one reply to each question"
        )


def _unknown_task(draft: RecipeDraft) -> None:
    draft.to_do.append("data.prompt_field: the field with the prompt, unless it is called prompt")
    if draft.settings["algorithm"] != "distill":
        draft.stand_ins["reward.function"] = "reward:reward"
        draft.to_do.append(
            "reward.function or agent.function: AReaL's training script names these. "
            "Its reward function or agent class works unchanged, as file.py:name"
        )


def _agent(draft: RecipeDraft) -> None:
    config = draft.config
    if config["rollout.agent.turn_discount"] != 1:
        draft.lost["rollout.agent.turn_discount"] = "with an agent, set it as gateway.discount"
    if workflow := config["workflow"]:
        module, _, name = workflow.rpartition(".")
        draft.lost["workflow"] = (
            f"if it is a class with run(data, **kwargs), set agent.function={module}:{name} and "
            "unset reward.function; a RolloutWorkflow has to be rewritten as such an agent"
        )


def _evaluation(draft: RecipeDraft, kind: str) -> None:
    config, settings = draft.config, draft.settings
    if not config.has("valid_dataset") or not config["valid_dataset.path"]:
        draft.idle |= {"valid_dataset", "evaluator", "eval_gconfig"}
        return
    if not any(config[f"evaluator.freq_{unit}"] for unit in ("steps", "epochs", "secs")):
        draft.idle |= {"valid_dataset", "eval_gconfig"}
        return
    if reason := _why_no_evaluation(draft, kind):
        draft.lost |= dict.fromkeys(("valid_dataset", "evaluator", "eval_gconfig"), reason)
        return
    draft.carry("data.eval", "valid_dataset.path")
    _split(draft, "data.eval_split", "valid_dataset.split", usual=None)
    if config["valid_dataset.max_length"] not in (None, settings.get("data.max_tokens")):
        draft.lost["valid_dataset.max_length"] = "held-out rows have the limit of training rows"
    _interval(draft)
    if kind == "rl":
        block = "eval_gconfig" if config.has("eval_gconfig") else "gconfig"
        draft.carry("eval.samples", f"{block}.n_samples")
        draft.carry("eval.temperature", f"{block}.temperature")
        if block == "eval_gconfig" and config["eval_gconfig.greedy"]:
            settings["eval.temperature"] = 0.0


def _why_no_evaluation(draft: RecipeDraft, kind: str) -> str | None:
    path = draft.config["valid_dataset.path"]
    if path == draft.settings.get("data.train") and not _has_held_out_rows(draft, path):
        return "it names the training data: set data.eval to other rows, or data.holdout"
    if kind == "rl" and "reward.function" not in draft.settings | draft.stand_ins:
        return "evaluation needs reward.function: set that and data.eval"
    return None


def _has_held_out_rows(draft: RecipeDraft, path: str) -> bool:
    split = draft.config.peek("valid_dataset.split")
    if not os.path.isdir(path):
        is_on_the_hub = not (os.path.exists(path) or os.path.isabs(path))
        return is_on_the_hub and split != draft.settings.get("data.split", "train")
    try:
        trained = files_of(Path(path), Split(draft.settings.get("data.split"), held_out=False))
        return not {*trained} & {*files_of(Path(path), Split(split, held_out=True))}
    except InputError:
        return False


def _interval(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    epochs, rows = config["evaluator.freq_epochs"], training_rows(draft)
    if config["evaluator.freq_steps"]:
        draft.carry("eval.every", "evaluator.freq_steps")
    elif epochs and rows:
        settings["eval.every"] = epochs * max(1, rows // max(1, settings["train.groups_per_step"]))
        epochs = None
    for unit, given in (("epochs", epochs), ("secs", config["evaluator.freq_secs"])):
        if given:
            draft.lost[f"evaluator.freq_{unit}"] = "eval.every counts steps: set it"
