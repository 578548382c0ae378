"""`rollstream key`, `rate`, `conversations`, `promote`, `rollback` and `forget`."""

import json
import time

from rollstream.algorithms.roles import in_words
from rollstream.runs import online, promotion
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.forget import forget as forget_conversations
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say


def key(ref: RunRef, name: str | None, revoke: bool) -> None:
    if name is None and revoke:
        raise InputError("--revoke needs the key's name")
    if name is None:
        for each in ref.ask(online.list_keys):
            say(f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(each.time))}  {each.name}")
    elif revoke:
        ref.ask(lambda run: online.revoke_key(run, name))
        say(f"revoked the key {name}")
    else:
        print(ref.ask(lambda run: online.create_key(run, name)))
        note("this key is shown once: the run keeps only its hash")


def rate(ref: RunRef, rewards: list[str], role: str | None, **target: str | None) -> None:
    reward = read_rewards(rewards)
    rated = online.rate(ref, reward, role, **target)
    given = in_words(reward) if isinstance(reward, dict) else f"{role or ''} {reward:g}".lstrip()
    say(f"gave {given} to {rated['interaction_id']} of {rated['conversation_id']}")
    if notice := rated.get("notice"):
        say(f"warning: {notice}")


def read_rewards(words: list[str]) -> float | dict[str, float]:
    """One number, or `ROLE=NUMBER` for each role."""
    try:
        if len(words) == 1 and "=" not in words[0]:
            return float(words[0])
        by_role = {role: float(number) for role, number in (each.split("=") for each in words)}
    except ValueError:
        given = f"{' '.join(words)!r:.200}"
        raise InputError(f"REWARD is a number, or ROLE=NUMBER for each role, not {given}") from None
    if len(by_role) < len(words):
        raise InputError("a role is named twice")
    return by_role


def conversations(ref: RunRef, min_reward: float | None) -> None:
    async def show(run: AttachedRun) -> None:
        async for row in online.read_conversations(run, min_reward):
            print(json.dumps(row))

    ref.ask(show)


def promote(ref: RunRef, version: int | None) -> None:
    promoted = ref.ask(lambda run: promotion.promote(run, version))
    say(f"promoted version {promoted}")


def rollback(ref: RunRef, version: int | None) -> None:
    async def order(run: AttachedRun) -> None:
        chosen = await promotion.roll_back(run, version)
        served = "is served again, and " if promotion.serves_promoted(run.recipe) else ""
        say(f"version {chosen} {served}is where the trainer goes on from, under a new number")

    ref.ask(order)


def forget(ref: RunRef, conversation: str | None, user: str | None) -> None:
    ref.wait(forget_conversations(ref, conversation, user, say))
