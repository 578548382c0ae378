"""The limits that end an agent's loop: its calls in one rollout, and the model's context."""

import time
from collections.abc import Mapping

from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.sessions import end_session
from rollstream.producers.gateway.transport import count_in
from rollstream.schemas.conversations import ATTEMPTS_HEADER, RUNAWAY_STATUS

# Calls that were under way together, or a last try at a summary, do not make a runaway.
_GRACE_SECONDS, _GRACE_CALLS = 2, 3


async def admit_call(
    desk: GatewayContext, session: Conversation | None, headers: Mapping[str, str]
) -> None:
    """Counts a call of a task's rollout. Past the limit, says so on the log and raises ApiError."""
    agent = desk.recipe.agent
    # An environment ends its own episodes, at environment.max_turns.
    if not (session and session.is_task and agent) or desk.recipe.environment:
        return
    limit = agent.max_calls or desk.default_max_calls * max(1, count_in(headers, ATTEMPTS_HEADER))
    # The log lacks the calls that are under way, and this gateway those that others served.
    session.calls_seen = max(session.calls_seen, len(session.attempts)) + 1
    if session.calls_seen <= limit and session.limited_at is None:
        return
    reached = f"has reached agent.max_calls ({limit})"
    if (since := session.limited_at) is None:
        desk.announce(f"a rollout {reached}, so its further calls are refused")
        await desk.clerk.mark(session, "limited")
    elif session.calls_seen > limit + _GRACE_CALLS and time.time() - since >= _GRACE_SECONDS:
        if session not in desk.book.runaways:
            desk.announce("an agent kept calling past agent.max_calls, and is ended")
            await desk.clerk.mark(session, "runaway")
        if agent.remote:  # no worker will
            await end_session(desk, session, "agent_error", f"the agent {reached}")
        raise ApiError(RUNAWAY_STATUS, f"this rollout {reached}, and is ended", code="max_calls")
    raise ApiError(400, f"this rollout {reached}: make no further call", code="max_calls")


async def note_overflow(desk: GatewayContext, session: Conversation | None) -> None:
    """Unless the agent compacts its history and goes on, its rollout counts as a loop."""
    if not (session and session.is_task and session.nodes) or desk.recipe.environment:
        return
    desk.announce(f"a rollout has outgrown the model's context of {desk.context_length:,} tokens")
    if not session.overflowed:
        await desk.clerk.mark(session, "overflowed")
