"""The reward.py that `init --own-reward` writes, for the user to change."""

WITH_ANSWER = '''\
"""Scores one reply. Change it to suit your own task."""

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """1 if the reply ends with the row's answer. `transcript` ends with the model's reply."""
    reply = " " + " ".join(final_reply(transcript).lower().split()).rstrip(".!")
    answer = " " + " ".join(str(task["answer"]).lower().split()).rstrip(".!")
    return float(reply.removesuffix(".0").endswith(answer.removesuffix(".0")))
'''

WITHOUT_ANSWER = '''\
"""Scores one reply. This one only likes short replies: put your own measure in its place."""

from rollstream.producers.rewards.replies import final_reply


def reward(task: dict, transcript: list[dict]) -> float:
    """`task` is a row of the data, and `transcript` ends with the model's reply."""
    words = final_reply(transcript).split()  # none if it was cut off while thinking
    return 1 / len(words) if words else 0.0
'''
