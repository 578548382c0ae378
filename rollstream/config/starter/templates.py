"""What `init` writes: the quickstart's task, and the settings and reward for the user's data.

They follow `examples/`, which a wheel does not bring along, in the memory of a laptop.
"""

import json
from typing import Any

from rollstream.config.starter.objective import Choice
from rollstream.model.accelerator import has_a_driver

MATHS_REWARD = "rollstream.producers.rewards.maths:reward"
_FEW_ROWS = 1000
_SMALL_PASSES: dict[str, Any] = {"micro_batch_tokens": 512}

QUICKSTART_RECIPE = """\
data:
  train: data.jsonl # one JSON object a line, each with a "prompt"
  fields: [answer] # what the reward reads; every row is checked for these

reward:
  function: reward.py:reward

rollout:
  group_size: 8 # replies to one prompt, which are compared with each other
  max_new_tokens: 10

staleness:
  run_ahead: 2 # steps that sampling may be ahead of training; 0 is synchronous

rejection_sampling: # KPop: masks tokens on which the sampler and the newest weights disagree
  metric: binary_kl
  upper: 2

train:
  steps: 14
  groups_per_step: 4
  lr: 1e-5
"""

QUICKSTART_REWARD = '''\
"""Scores one reply. Change it to suit your own task."""

import re

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    numbers = re.findall(r"\\d+", final_reply(transcript))
    return 1.0 if numbers and float(numbers[-1]) == float(task["answer"]) else 0.0
'''

_ANSWER_REWARD = '''\
"""Scores one reply. Change it to suit your own task."""

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """1 if the reply ends with the row's answer. `transcript` ends with the model's reply."""
    reply = " " + " ".join(final_reply(transcript).lower().split()).rstrip(".!")
    answer = " " + " ".join(str(task["answer"]).lower().split()).rstrip(".!")
    return float(reply.removesuffix(".0").endswith(answer.removesuffix(".0")))
'''

_BREVITY_REWARD = '''\
"""Scores one reply. This one only likes short replies: put your own measure in its place."""

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    words = final_reply(transcript).split()  # none if it was cut off while thinking
    return 1 / len(words) if words else 0.0
'''


def quickstart_rows() -> str:
    digits = range(1, 10)
    sums = ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a in digits for b in digits)
    return "".join(json.dumps(row) + "\n" for row in sums)


def reward_file(choice: Choice) -> str:
    """The reward.py for the user to change."""
    if choice.classes:
        return choice.classes.reward_file()
    return _ANSWER_REWARD if "answer" in choice.roles else _BREVITY_REWARD


def held_out(choice: Choice, rows: int) -> int:
    """How many rows to hold out: a tenth, but fewer in RL, where each costs a rollout."""
    return max(1, min(rows // 10, 100 if choice.algorithm == "grpo" else 300))


def reply_tokens(choice: Choice) -> int:
    return 32 if choice.own_reward else 256  # maths needs room for its working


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
