"""`rollstream rate`: gives a conversation or one of its responses a reward."""

import logging

from pydantic import ValidationError

from rollstream.algorithms.roles import in_words
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.producers.gateway.errors import invalid_field
from rollstream.producers.gateway.keys import ADMIN, Identity, live_keys
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.runs.attach import attach_journal
from rollstream.schemas.errors import InputError
from rollstream.terminal import say


def command(
    run: str,
    bootstrap: str | None,
    rewards: list[str],
    role: str | None,
    conversation: str | None,
    response: str | None,
    user: str | None,
    key: str | None,
) -> None:
    reward = read_rewards(rewards)
    try:
        body = RatingBody(
            reward=reward,
            role=role,
            conversation_id=conversation,
            interaction_id=response,
            user=user,
        )
    except ValidationError as error:
        raise invalid_field(error) from None

    async def give() -> dict[str, str]:
        async with attach_journal(run, bootstrap) as journal:
            named = live_keys(journal.store, key) if key else []
            if key and not named:
                raise InputError(f"no key is named {key!r:.200}")
            return await rate(journal, Identity(named[-1].digest) if named else ADMIN, body)

    logging.disable()
    rated = run_until_interrupted(give())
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
