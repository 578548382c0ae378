"""The reward.py that `init --own-reward` writes, for the user to change."""

WITH_ANSWER = '''\
"""Scores one reply. Change it to suit your own task."""


def reward(task: dict, transcript: list[dict]) -> float:
    """1 if the reply ends with the row's answer. `transcript` ends with the model's reply."""
    reply = " " + " ".join(transcript[-1]["content"].lower().split()).rstrip(".!")
    answer = " " + " ".join(str(task["answer"]).lower().split()).rstrip(".!")
    return float(reply.removesuffix(".0").endswith(answer.removesuffix(".0")))
'''

WITHOUT_ANSWER = '''\
"""Scores one reply. This one only likes short replies: put your own measure in its place."""


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    return 1 / (1 + len(transcript[-1]["content"].split()))
'''
