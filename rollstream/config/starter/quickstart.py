"""The quickstart's task, which a wheel must bring along without `examples/`."""

import json

RECIPE = """\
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

REWARD = '''\
"""Scores one reply. Change it to suit your own task."""

import re

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    numbers = re.findall(r"\\d+", final_reply(transcript))
    return 1.0 if numbers and float(numbers[-1]) == float(task["answer"]) else 0.0
'''


def rows() -> str:
    digits = range(1, 10)
    sums = ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a in digits for b in digits)
    return "".join(json.dumps(row) + "\n" for row in sums)
