"""Starts, limits and ends sessions: the conversations that have a key of their own.

Remote agents get theirs from a queue of the rollouts that wait for them.
"""

import asyncio
import itertools
import secrets
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

from rollstream.data.prompts import prompt_if_any
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.keys import digest_of, new_key_in
from rollstream.producers.gateway.routing import Route
from rollstream.producers.gateway.transport import count_in
from rollstream.producers.inbox import Claim, Inbox
from rollstream.schemas.base import ticket_number
from rollstream.schemas.conversations import (
    ATTEMPTS_HEADER,
    RUNAWAY_STATUS,
    Caller,
    Key,
    Session,
    Slot,
)

# Calls that were under way together, or a last try at a summary, do not make a runaway.
_GRACE_SECONDS, _GRACE_CALLS = 2, 3


async def start_session(
    gateway: GatewayContext,
    partition: int,
    task_id: str,
    wanted_key: str | None = None,
    slot: Slot | None = None,
) -> dict[str, str]:
    """Starts a session. A known key is used again, and its live session ended. Others are new."""
    store, digest = gateway.store, digest_of(wanted_key or "")
    before, stored = store.sessions.get(digest), store.keys.get(digest)
    known = not stored.revoked if stored else before is not None
    if known and before and not before.ended:
        await end_session(gateway, before)
    count = gateway.turn_log.partitions
    key = wanted_key if known and wanted_key else new_key_in(partition, count)
    if count > 1 and known and stored and not stored.has_sessions:
        await gateway.turn_log.write(
            Topic.KEYS, Key(digest=digest, name=stored.name, has_sessions=True)
        )

    # Each partition has numbers of its own, so no two gateways give out the same name.
    names = (f"{task_id}-{number}" for number in itertools.count(partition, count))
    name = next(n for n in names if n not in store.by_name and n not in gateway.starting)
    session = Session(
        conversation=f"conv-{secrets.token_hex(8)}",
        caller=Caller(owner=digest_of(key), name=name),
        slot=slot,
        timeout=_idle_timeout(gateway, slot),
    )
    gateway.starting.add(name)
    try:
        await gateway.turn_log.append(session, partition)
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
    attempts = max(1, count_in(headers, ATTEMPTS_HEADER))
    limit = agent.max_calls or gateway.default_max_calls * attempts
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


class TaskQueue:
    """Hands out the slots of tickets. Once a slot has a session, the finalizer sees to it."""

    def __init__(self, gateway: GatewayContext) -> None:
        self._gateway = gateway
        self._waiting: deque[tuple[Claim, int]] = deque()
        self._arrived = asyncio.Event()
        self._known_begun: dict[tuple[str, int], int] = {}
        """Each with its ticket's number. The store lacks those in other gateways' partitions."""

    async def follow(self, log: RunLog) -> NoReturn:
        self._waiting.clear()
        claims: list[Claim] = []
        floor = 0
        async with Inbox.open(log) as inbox:
            while True:
                for claim in sorted(await inbox.poll(), key=lambda claim: claim.ticket.number):
                    floor = max(floor, claim.ticket.floor)
                    claims.append(claim)
                    self._waiting += [(claim, slot) for slot in claim.slots]
                    self._arrived.set()
                self._waiting = deque(w for w in self._waiting if w[0].ticket.number >= floor)
                self._known_begun = {s: n for s, n in self._known_begun.items() if n >= floor}
                for claim in list(claims):
                    begun = all(self._begun(claim, slot) for slot in claim.slots)
                    if begun or claim.ticket.number < floor:
                        inbox.finish(claim)
                        claims.remove(claim)

    async def next_task(self, seconds: float, route: Route) -> dict[str, Any]:
        deadline, session = asyncio.get_running_loop().time() + seconds, None
        while session is None:
            try:
                async with asyncio.timeout_at(deadline):
                    claim, slot = await self._take()
            except TimeoutError:
                return {"task": None}
            try:
                session = await self._start(claim, slot, route)
            except BaseException:
                self._waiting.appendleft((claim, slot))
                self._arrived.set()
                raise
            self._known_begun[claim.ticket.group, slot] = claim.ticket.number
        messages = prompt_if_any(claim.ticket.task, self._gateway.recipe.data)
        return {"task": claim.ticket.task.row, "messages": messages, **session}

    async def _start(self, claim: Claim, slot: int, route: Route) -> dict[str, str] | None:
        """Starts the slot's session, unless another gateway has."""
        ticket = claim.ticket
        if await route.is_begun_elsewhere(ticket.group, slot):
            return None
        place = Slot(slot=slot, **ticket.model_dump(include={"group", "group_size", "floor"}))
        return await start_session(self._gateway, await route.stay(), ticket.group, slot=place)

    async def _take(self) -> tuple[Claim, int]:
        while True:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            elif self._begun(*self._waiting[0]):
                self._waiting.popleft()
            elif (needed := self._waiting[0][0].ticket.min_version) > self._gateway.version:
                await self._gateway.reach_version(needed)
            else:
                return self._waiting.popleft()

    def _begun(self, claim: Claim, slot: int) -> bool:
        place = claim.ticket.group, slot
        return place in self._gateway.store.slots or place in self._known_begun
