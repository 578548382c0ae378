"""The quickstart's reward. Copy it for your own task."""

import re

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    numbers = re.findall(r"\d+", final_reply(transcript))
    return 1.0 if numbers and float(numbers[-1]) == float(task["answer"]) else 0.0
