"""The quickstart's reward. Copy it for your own task."""

import re


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    numbers = re.findall(r"\d+", transcript[-1]["content"])
    return float(numbers[-1:] == [str(task["answer"])])
