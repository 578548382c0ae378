"""The recipe's settings for a choice. They follow the recipes in `examples/`."""

from typing import Any

from rollstream.cli.starter.choice import Choice

MATHS_REWARD = "rollstream.producers.rewards.maths:reward"
_FEW_ROWS = 1000


def held_out(choice: Choice, rows: int) -> int:
    """A tenth. In RL each costs a rollout at every evaluation, so there are fewer."""
    return max(1, min(rows // 10, 100 if choice.algorithm == "grpo" else 300))


def settings_for(choice: Choice, path: str, rows: int) -> dict[str, Any]:
    data: dict[str, Any] = {"train": path, "holdout": held_out(choice, rows)}
    if columns := {ours: theirs for ours, theirs in choice.roles.items() if ours != theirs}:
        data["columns"] = columns
    if choice.algorithm == "grpo":
        return {
            "algorithm": "grpo",
            "data": data | {"fields": ["answer"], "suffix": r" End with the answer in \boxed{}."},
            "reward": {"function": MATHS_REWARD},
            "rollout": {"group_size": 8, "max_new_tokens": 256},
            "rejection_sampling": {"metric": "binary_kl", "upper": 2},
            "train": {"steps": 100, "groups_per_step": 4, "lr": 1e-5},
            "eval": {"every": 20},
        }
    train = {
        "epochs": 3 if rows < _FEW_ROWS else 1,
        "groups_per_step": max(1, min(rows // 8, 16)),
        "lr": 1e-4 if choice.algorithm == "sft" else 1e-5,
        "lr_schedule": "cosine",
        "warmup": 0.1,
        "min_lr_ratio": 0.1,
    }
    every = 10 if rows < _FEW_ROWS else 100
    return {"algorithm": choice.algorithm, "data": data, "train": train, "eval": {"every": every}}
