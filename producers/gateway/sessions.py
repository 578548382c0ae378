"""Starts, limits and ends sessions: the conversations that have a key of their own."""

import itertools
import secrets
import time
from collections.abc import Mapping

from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.keys import digest_of, new_key
from rollstream.producers.gateway.transport import count_in
from rollstream.schemas.base import ticket_number
from rollstream.schemas.conversations import ATTEMPTS_HEADER, RUNAWAY_STATUS, Caller, Session, Slot

# Calls that were under way together, or a last try at a summary, do not make a runaway.
_GRACE_SECONDS, _GRACE_CALLS = 2, 3


async def start_session(
    gateway: GatewayContext, task_id: str, wanted_key: str | None = None, slot: Slot | None = None
) -> dict[str, str]:
    """Starts a session. A known key is used again, and its live session ended. Others are new."""
    store, digest = gateway.store, digest_of(wanted_key or "")
    before, stored = store.sessions.get(digest), store.keys.get(digest)
    known = not stored.revoked if stored else before is not None
    if known and before and not before.ended:
        await end_session(gateway, before)
    key = wanted_key if known and wanted_key else new_key()

    names = (f"{task_id}-{number}" for number in itertools.count())
    name = next(
        each for each in names if each not in store.by_name and each not in gateway.starting
    )
    session = Session(
        conversation=f"conv-{secrets.token_hex(8)}",
        caller=Caller(owner=digest_of(key), name=name),
        slot=slot,
        timeout=_idle_timeout(gateway, slot),
    )
    gateway.starting.add(name)
    try:
        await gateway.turn_log.append(session)
        await gateway.turn_log.sync()
    finally:
        gateway.starting.discard(name)
    return {"session_id": name, "api_key": key}


async def end_session(
    gateway: GatewayContext, conversation: Conversation, reason: str | None = None, detail: str = ""
) -> None:
    """Returns once a rated or failed session is on `trajectories`."""
    if not conversation.ended:
        await gateway.finalizer.mark(conversation, "ended", reason=reason, detail=detail)
    await gateway.finalizer.attend(conversation)


def _idle_timeout(gateway: GatewayContext, slot: Slot | None) -> float:
    recipe = gateway.recipe
    if not (recipe.agent and slot and ticket_number(slot.group) is not None):
        return gateway.settings.session_timeout
    # These are silent while tools or tests run, or while the rest of their group does.
    waits = recipe.environment or recipe.swe or recipe.reviews
    return max(recipe.agent.idle_timeout, recipe.rollout.deadline if waits else 0)


async def admit_call(
    gateway: GatewayContext, session: Conversation | None, headers: Mapping[str, str]
) -> None:
    """Counts a call of a task's rollout. Past the limit, says so on the log and raises ApiError."""
    agent = gateway.recipe.agent
    # An environment ends its own episodes, at environment.max_turns.
    if not (session and session.is_task and agent) or gateway.recipe.environment:
        return
    limit = agent.max_calls or gateway.default_max_calls * max(
        1, count_in(headers, ATTEMPTS_HEADER)
    )
    # The log lacks the calls that are under way, and this gateway those that others served.
    session.calls_seen = max(session.calls_seen, len(session.attempts)) + 1
    if session.calls_seen <= limit and session.limited_at is None:
        return
    reached = f"has reached agent.max_calls ({limit})"
    if (since := session.limited_at) is None:
        gateway.announce(f"a rollout {reached}, so its further calls are refused")
        await gateway.finalizer.mark(session, "limited")
    elif session.calls_seen > limit + _GRACE_CALLS and time.time() - since >= _GRACE_SECONDS:
        if session not in gateway.store.runaways:
            gateway.announce("an agent kept calling past agent.max_calls, and is ended")
            await gateway.finalizer.mark(session, "runaway")
        if agent.remote:  # no worker will
            await end_session(gateway, session, "agent_error", f"the agent {reached}")
        raise ApiError(RUNAWAY_STATUS, f"this rollout {reached}, and is ended", code="max_calls")
    raise ApiError(400, f"this rollout {reached}: make no further call", code="max_calls")


async def note_overflow(gateway: GatewayContext, session: Conversation | None) -> None:
    """Marks a rollout that outgrew the context. Unless it compacts and goes on, it is a loop."""
    if not (session and session.is_task and session.nodes) or gateway.recipe.environment:
        return
    tokens = gateway.context_length
    gateway.announce(f"a rollout has outgrown the model's context of {tokens:,} tokens")
    if not session.overflowed:
        await gateway.finalizer.mark(session, "overflowed")
