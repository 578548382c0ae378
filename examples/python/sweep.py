"""Trains with three learning rates, one after another, and compares them on held-out tasks.

Each is a run of its own in runs/, so running this again resumes where it was stopped.
"""

import re

import rollstream

rows = [
    {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
    for a in range(1, 10)
    for b in range(1, 10)
]


def reward(task, transcript):
    numbers = re.findall(r"\d+", transcript[-1]["content"])
    return float(numbers[-1:] == [task["answer"]])


recipe = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {"train": rows, "holdout": 20},
    "reward": {"function": reward},
    "rollout": {"max_new_tokens": 10},
    "train": {"steps": 6, "groups_per_step": 4},
}

for lr in (1e-6, 3e-6, 1e-5):
    run = rollstream.train(recipe, {"train.lr": lr}, on_event=None)
    first, *_, last = (row["eval/reward"] for row in run.metrics() if "eval/reward" in row)
    print(f"lr {lr:g}: held-out reward {first:.2f} -> {last:.2f}, in {run.folder}")
