"""Workflows for the quickstart's sums. Any of them is an `agent.function`."""

import re

from rollstream.agents import BestOf, Retry, Vote


def last_number(task: dict, transcript: list[dict]) -> str | None:
    return next(reversed(re.findall(r"\d+", transcript[-1]["content"])), None)


def ask_for_a_number(task: dict, transcript: list[dict]) -> str | None:
    return None if last_number(task, transcript) else "Give the sum as a number."


def brevity(task: dict, transcript: list[dict]) -> float:
    return -len(transcript[-1]["content"])


vote = Vote(3, last_number, Retry(2, ask_for_a_number))
shortest = BestOf(3, brevity)
