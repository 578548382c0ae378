"""Turns an AReaL config into a valid recipe, step by step, and writes it."""

import math
import unicodedata
from pathlib import Path

from rollstream.config.areal.config import ArealConfig
from rollstream.config.areal.data import carry_data, training_rows
from rollstream.config.areal.draft import RecipeDraft, report_on
from rollstream.config.areal.reinforcement import carry_reinforcement
from rollstream.config.loading import as_run_name
from rollstream.config.resolving import resolve_paths
from rollstream.config.syntax import Place, Setting
from rollstream.config.writing import WrittenRecipe, as_comments, as_yaml
from rollstream.schemas.errors import InputError

_OPTIMIZER = {
    "train.lr": "lr",
    "train.eps": "eps",
    "train.weight_decay": "weight_decay",
    "train.lr_schedule": "lr_scheduler_type",
    "train.min_lr_ratio": "min_lr_ratio",
    "train.warmup": "warmup_steps_proportion",
}
_WANDB = "stats_logger.wandb"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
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
    _training(draft)
    if kind == "rl":
        carry_reinforcement(draft)
    elif kind == "dpo":
        _preferences(draft)
    else:
        draft.settings["algorithm"] = "sft" if kind == "sft" else "reward_model"
    carry_data(draft, kind)
    _warmup(draft, training_rows(draft))
    _sinks(draft)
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
    draft.carry_model("reference.path", "ref.path")


def _training(draft: RecipeDraft) -> None:
    """Carries over what every objective has: the run, the model, the optimiser and LoRA."""
    config = draft.config
    _name(draft)
    draft.carry("run.seed", "seed")
    _model(draft)
    _optimizer(draft)
    _lora(draft)
    draft.carry("train.groups_per_step", "train_dataset.batch_size")
    draft.carry("train.gradient_checkpointing", "actor.gradient_checkpointing")
    for ours, theirs in {
        "train.steps": "total_train_steps",
        "train.micro_batch_tokens": "actor.mb_spec.max_tokens_per_mb",
        "train.checkpoint_every": "recover.freq_steps",
    }.items():
        if config[theirs] is not None:
            draft.carry(ours, theirs)


def _warmup(draft: RecipeDraft, rows: int | None) -> None:
    """Turns warm-up steps into a share of the run, whose length may hang on the number of rows."""
    settings, warmup = draft.settings, draft.config["actor.optimizer.warmup_steps"]
    if warmup is None:
        return
    steps, epochs = settings.get("train.steps"), settings.get("train.epochs")
    if epochs and rows:
        by_epochs = math.ceil(epochs * rows / max(1, settings["train.groups_per_step"]))
        steps = min(steps or by_epochs, by_epochs)
    if not (steps and 0 <= warmup <= steps):
        draft.lost["actor.optimizer.warmup_steps"] = "set train.warmup, as a share of the run"
        return
    settings["train.warmup"] = warmup / steps
    if epochs and not rows:
        draft.to_do.append(f"train.warmup: it is too short if the epochs end before step {steps}")


def _name(draft: RecipeDraft) -> None:
    config = draft.config
    given = "-".join(filter(None, (config["experiment_name"], config["trial_name"])))
    letters = unicodedata.normalize("NFKD", given or config.path.stem)
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    name = as_run_name(plain)
    draft.settings["run.name"] = name
    if given and name != given:
        draft.notes.append(f"run.name is {name}, since it names topics: letters, digits, - and _")


def _model(draft: RecipeDraft) -> None:
    config, path = draft.config, draft.carry("model.path", "actor.path")
    if config["tokenizer_path"] not in ("", path):
        draft.lost["tokenizer_path"] = "the tokenizer is always the model's own"
    dtype = _DTYPES.get(config["actor.dtype"], config["actor.dtype"])
    if dtype in _DTYPES.values():
        draft.settings["model.dtype"] = dtype
    else:
        draft.lost["actor.dtype"] = "model.dtype has no such type, and is left at auto"


def _optimizer(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    for ours, theirs in _OPTIMIZER.items():
        draft.carry(ours, f"actor.optimizer.{theirs}")
    betas = [config[f"actor.optimizer.beta{n}"] for n in (1, 2)]
    draft.derive("train.betas", "actor.optimizer.beta1 and beta2", betas)
    if not config.has("actor.optimizer"):
        draft.to_do.append("train.lr: the config has no actor.optimizer, so this is only a default")
    if draft.carry("train.max_grad_norm", "actor.optimizer.gradient_clipping") == 0:
        settings["train.max_grad_norm"] = None


def _lora(draft: RecipeDraft) -> None:
    if not draft.config["actor.use_lora"]:
        draft.idle |= {"actor.lora_rank", "actor.lora_alpha", "actor.target_modules"}
        return
    draft.carry("lora.rank", "actor.lora_rank")
    draft.carry("lora.alpha", "actor.lora_alpha")
    names = draft.config["actor.target_modules"] or []
    layers = [layer for name in names for layer in _MEGATRON_LAYERS.get(name, [name])]
    if layers != names:
        draft.notes.append(
            "Megatron's fused layers became Llama's and Qwen's in lora.target_modules"
        )
    draft.settings |= {"lora": {}, "lora.target_modules": [] if "all-linear" in names else layers}


def _sinks(draft: RecipeDraft) -> None:
    config = draft.config
    # Its value is never needed, and often refers to what only the cluster has.
    if config.raw(path := ("stats_logger", "tensorboard", "path")) is not None:
        config.taken.add(path)
        draft.settings["sinks.tensorboard"] = True
        draft.notes.append("TensorBoard's files are in sinks/tensorboard in the run's folder")
    if config.raw(("stats_logger", "wandb", "mode")) in (None, "disabled"):
        return
    if config.raw(("stats_logger", "wandb", "wandb_base_url")):
        # Or the run would be sent to W&B's public server.
        draft.to_do.append("sinks.wandb.project: first point WANDB_BASE_URL at your own server")
        return
    project = config[f"{_WANDB}.project"] or config["experiment_name"]
    draft.derive("sinks.wandb.project", f"{_WANDB}.project", project or draft.settings["run.name"])
    draft.derive("sinks.wandb.entity", f"{_WANDB}.entity", config[f"{_WANDB}.entity"] or None)
    mode = config[f"{_WANDB}.mode"]
    draft.derive("sinks.wandb.mode", f"{_WANDB}.mode", "online" if mode == "shared" else mode)


def _check_paths(draft: RecipeDraft, recipe_folder: Path) -> None:
    """Lists missing files as things to do, since a config is often imported off its cluster."""
    for key, value in draft.settings.items():
        try:
            resolve_paths({key: Setting(value, Place(key, in_file=True))}, recipe_folder)
        except InputError:
            draft.to_do.append(f"{key}: {value} is neither a path on this machine nor a hub name")
