"""As a command, and as each kind of function. DSPy is imported late, as an agent may."""

import json
import os
import sys
from pathlib import Path


def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


def solve(task, **address):
    import dspy

    with dspy.context(lm=dspy.LM("openai/policy", **address)):
        return dspy.ReAct("question -> answer: int", tools=[read])(question=task["prompt"]).answer


def run(task, base_url, api_key):
    assert os.environ["OPENAI_API_KEY"] == "my own"  # a judge would need it
    return solve(task, api_base=base_url, api_key=api_key)


async def run_async(task, base_url, api_key):
    return run(task, base_url, api_key)


async def run_as_in_areal(data):
    return solve(data)


if __name__ == "__main__":
    print(solve(json.load(sys.stdin)))
