"""The recipe's settings for a choice. They follow `examples/`, in the memory of a laptop."""

from typing import Any

from rollstream.config.starter.objective import Choice
from rollstream.model.accelerator import has_a_driver

MATHS_REWARD = "rollstream.producers.rewards.maths:reward"
_FEW_ROWS = 1000
_SMALL_PASSES: dict[str, Any] = {"micro_batch_tokens": 512}


def held_out(choice: Choice, rows: int) -> int:
    """A tenth. In RL each costs a rollout at every evaluation, so there are fewer."""
    return max(1, min(rows // 10, 100 if choice.algorithm == "grpo" else 300))


def reply_tokens(choice: Choice) -> int:
    """Maths needs room for its working."""
    return 32 if choice.own_reward else 256


def settings_for(choice: Choice, path: str, rows: int) -> dict[str, Any]:
    # On a GPU the memory plan chooses these, unless the recipe states them.
    small_passes = {} if has_a_driver() else _SMALL_PASSES
    small_batch = {} if has_a_driver() else {"max_batch": 32}
    data: dict[str, Any] = {"train": path, "holdout": held_out(choice, rows)}
    if columns := {ours: theirs for ours, theirs in choice.roles.items() if ours != theirs}:
        data["columns"] = columns
    if choice.algorithm == "grpo":
        if fields := [name for name in ("answer", "label") if name in choice.roles]:
            data["fields"] = fields
        if choice.classes:
            data["suffix"] = choice.classes.suffix()
        elif not choice.own_reward:
            data["suffix"] = r" End with the answer in \boxed{}."
        return {
            "algorithm": "grpo",
            "data": data,
            "reward": {"function": "reward.py:reward" if choice.own_reward else MATHS_REWARD},
            "rollout": {"group_size": 8, "max_new_tokens": reply_tokens(choice)} | small_batch,
            "rejection_sampling": {"metric": "binary_kl", "upper": 2},
            "masker": {"score": False},
            "train": {"steps": 100, "groups_per_step": 4, "lr": 1e-5} | small_passes,
            "eval": {"every": 20},
        }
    train = small_passes | {
        "epochs": 3 if rows < _FEW_ROWS else 1,
        "groups_per_step": max(1, min(rows // 8, 16)),
        "lr": 1e-4 if choice.algorithm == "sft" else 1e-5,
        "lr_schedule": "cosine",
        "warmup": 0.1,
        "min_lr_ratio": 0.1,
    }
    every = 10 if rows < _FEW_ROWS else 100
    return {"algorithm": choice.algorithm, "data": data, "train": train, "eval": {"every": every}}
