"""Conversations that have a key of their own: AReaL's sessions, and the rollouts of tasks."""

import itertools
import secrets

from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.keys import digest_of, new_key
from rollstream.schemas.base import ticket_number
from rollstream.schemas.conversations import Caller, Session, Slot


async def start_session(
    desk: GatewayContext, task_id: str, wanted_key: str | None = None, slot: Slot | None = None
) -> dict[str, str]:
    """A known key is used again, after its live session is ended. Any other is replaced."""
    book, digest = desk.book, digest_of(wanted_key or "")
    before, stored = book.sessions.get(digest), book.keys.get(digest)
    known = not stored.revoked if stored else before is not None
    if known and before and not before.ended:
        await end_session(desk, before)
    key = wanted_key if known and wanted_key else new_key()

    names = (f"{task_id}-{number}" for number in itertools.count())
    name = next(each for each in names if each not in book.by_name and each not in desk.starting)
    session = Session(
        conversation=f"conv-{secrets.token_hex(8)}",
        caller=Caller(owner=digest_of(key), name=name),
        slot=slot,
        timeout=_idle_timeout(desk, slot),
    )
    desk.starting.add(name)
    try:
        await desk.journal.append(session)
        await desk.journal.sync()
    finally:
        desk.starting.discard(name)
    return {"session_id": name, "api_key": key}


async def end_session(
    desk: GatewayContext, conversation: Conversation, reason: str | None = None, detail: str = ""
) -> None:
    """Returns once a rated or failed session is on `trajectories`."""
    if not conversation.ended:
        await desk.clerk.mark(conversation, "ended", reason=reason, detail=detail)
    await desk.clerk.attend(conversation)


def _idle_timeout(desk: GatewayContext, slot: Slot | None) -> float:
    recipe = desk.recipe
    if not (recipe.agent and slot and ticket_number(slot.group) is not None):
        return desk.settings.session_timeout
    # These are silent while tools or tests run, or while the rest of their group does.
    waits = recipe.environment or recipe.swe or recipe.reviews
    return max(recipe.agent.idle_timeout, recipe.rollout.deadline if waits else 0)
