"""A conversation of 4 turns under a system prompt of 1,000 of SmolLM2's tokens."""

import zlib

TURNS = 4
SYSTEM = "You keep the books of a small shop, and you check every sum. " + " ".join(
    f"Rule {n}: a bill over {7 * n} coins needs a second look." for n in range(1, 57)
)


def opening(task: dict) -> list[dict]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task["prompt"]}]


def observation(reply: str) -> dict:
    """It depends on the reply, as a tool's result does."""
    return {"role": "user", "content": f"Entry {zlib.crc32(reply.encode()) % 100}. Go on."}


def score(task: dict, replies: list[str]) -> float:
    return sum(str(task["answer"]) in reply for reply in replies) / TURNS
