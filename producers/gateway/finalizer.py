"""Closes each conversation when its time comes, and publishes it as a trajectory or a failure.

The order is: the closing on `turns`, then the trajectory, then the mark that it was sent. A gateway
that dies in between leaves work that any other finds in its own store, and repeats are harmless.
"""

import asyncio
import hashlib
import heapq
import itertools
import time
from collections import Counter
from typing import Any, NoReturn

from rollstream.algorithms.admission import branch_limit
from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation import ClosedTurns, Conversation, Step
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.producers.gateway.untrained import NO_CALL, UNDELIVERED, UNRECORDED, why_untrained
from rollstream.producers.recorder.returns import (
    Returns,
    bounded,
    compute_returns,
    unrewarded_in_words,
)
from rollstream.producers.recorder.turn_tree import Node, newest_that_fit, stitch
from rollstream.schemas.base import MAX_SEGMENTS, Record
from rollstream.schemas.conversations import Milestone, Slot
from rollstream.schemas.recipe.agents import GatewaySettings
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import MAX_REWARD_PARTS, Failure, Trajectory

_TICK_SECONDS = 0.1
# The gateway that wrote a conversation's last record gets this long to act first.
_HEAD_START_SECONDS = 3
_AT_ONCE = 64
STAGE = "gateway"

Outputs = list[tuple[Topic, Record]]


class Finalizer:
    def __init__(self, turn_log: TurnLog, settings: GatewaySettings, context_length: int) -> None:
        self._turn_log, self._store = turn_log, turn_log.store
        self._settings = settings
        self._context_length = context_length
        self._schedule: list[tuple[float, int, str]] = []
        self._planned: dict[str, float] = {}
        self._order = itertools.count()
        self._busy: dict[Conversation, asyncio.Task[None]] = {}

    async def run(self) -> NoReturn:
        while True:
            if due := self._take_due():
                try:
                    await self._turn_log.sync()
                    await asyncio.gather(*map(self.attend, due))
                finally:
                    self._store.changed.update(due)
            await self._make_room()
            await asyncio.sleep(0 if len(due) == _AT_ONCE else _TICK_SECONDS)

    async def attend(self, conversation: Conversation) -> None:
        """Does all that is due. It goes on if the caller is cancelled."""
        while running := self._busy.get(conversation):
            await asyncio.wait([running])
        task = self._busy[conversation] = asyncio.create_task(self._work_through(conversation))
        await asyncio.shield(task)

    async def mark(self, conversation: Conversation, stage: str, **fields: Any) -> None:
        if stage != "released":  # that one stays when the conversation is erased
            fields |= conversation.labels
        fields |= {"conversation": conversation.id, "stage": stage}
        await self._turn_log.append(Milestone.model_validate(fields), conversation.partition)
        await self._turn_log.sync()

    def _take_due(self) -> list[Conversation]:
        """Takes those that are due. Each has one entry that counts: maybe early, never late."""
        now, due = time.time(), list[Conversation]()
        while self._store.changed:
            self._plan(self._store.changed.pop())
        while self._schedule and self._schedule[0][0] <= now and len(due) < _AT_ONCE:
            when, _, name = heapq.heappop(self._schedule)
            if self._planned.get(name) == when:
                del self._planned[name]
                if conversation := self._store.conversations.get(name):
                    if self._time_for(conversation) <= now:
                        due.append(conversation)
                    else:
                        self._plan(conversation)
        return due

    def _plan(self, conversation: Conversation) -> None:
        when = self._time_for(conversation)
        if when < self._planned.get(conversation.id, float("inf")):
            self._planned[conversation.id] = when
            heapq.heappush(self._schedule, (when, next(self._order), conversation.id))

    def _time_for(self, conversation: Conversation) -> float:
        own = conversation.writer == self._turn_log.writer
        return conversation.due(self._settings)[0] + (0 if own else _HEAD_START_SECONDS)

    async def _work_through(self, conversation: Conversation) -> None:
        try:
            while self._store.conversations.get(conversation.id) is conversation:
                when, step = conversation.due(self._settings)
                if step != "send" and when > time.time():
                    return
                await self._do(step, conversation)
        finally:
            del self._busy[conversation]

    async def _do(self, step: Step, conversation: Conversation) -> None:
        match step:
            case "end" if conversation.slot and not conversation.ratings:
                detail = "the agent went silent, and set no reward"
                await self.mark(conversation, "ended", reason="abandoned", detail=detail)
            case "end":
                await self.mark(conversation, "ended")
            case "close":
                await self.mark(conversation, "closed", turn=conversation.last_to_close())
            case "send":
                await self._send(conversation)
            case "release":
                waited = f"no rating came within {self._settings.rating_window:g} s"
                await self._release(conversation, "unrated", waited)

    async def _send(self, conversation: Conversation) -> None:
        turn, episode = next(iter(conversation.unsent.items()))
        outputs = await asyncio.to_thread(
            episode_records, conversation, episode, self._settings.discount, self._context_length
        )
        for id, why in episode.lost.items():
            outputs.append((Topic.DROPS, record_drop(id, "reply_lost", why)))
        for topic, record in outputs:
            await self._turn_log.write(topic, record)
        await self.mark(conversation, "sent", turn=turn, group=episode.group)

    async def _release(self, conversation: Conversation, reason: str, detail: str) -> None:
        for topic, record in release_records(conversation, reason, detail):
            await self._turn_log.write(topic, record)
        await self.mark(conversation, "released", reason=None if reason == "unrated" else reason)

    async def _make_room(self) -> None:
        """Releases the idlest conversations over `gateway.max_open_mb`, but none that is rated."""
        surplus = self._store.size - self._turn_log.newly_held - self._settings.max_open_mb * 1e6
        oldest: list[Conversation] = []
        for conversation in self._store.by_activity:
            if surplus <= 0 or len(oldest) == 16 * _AT_ONCE:
                break
            if not (conversation.ratings or conversation.unsent):
                oldest.append(conversation)
                surplus -= conversation.size
        detail = "open conversations take over gateway.max_open_mb, and it was idle longest"
        await asyncio.gather(*(self._release(each, "crowded_out", detail) for each in oldest))


def episode_records(
    conversation: Conversation, episode: ClosedTurns, discount: float, context_length: int
) -> Outputs:
    """What closed turns become, with the same ids whichever gateway sends them and how often."""
    slot = conversation.slot or Slot(group=episode.group, group_size=1)
    identity = _identity(conversation, slot)
    returns = compute_returns(episode.nodes, episode.ratings, discount)
    nodes = _with_tokens(episode, returns)
    if cause := _why_no_trajectory(conversation, episode, nodes):
        # Only a slot must be filled. A forwarded conversation stays on `turns`, as text.
        if conversation.slot or (nodes and episode.closing.reason):
            return [(Topic.TRAJECTORIES, Failure(**identity, reason=cause[0], detail=cause[1]))]
        return []

    kept = newest_that_fit(nodes, limit := branch_limit(context_length))
    segments = stitch({node: returns.own_return(node) for node in kept})
    if len(segments) > MAX_SEGMENTS:
        detail = f"its replies are cut into {len(segments):,} segments, over {MAX_SEGMENTS:,}"
        return [(Topic.TRAJECTORIES, Failure(**identity, reason="too_long", detail=detail))]
    parts: Counter[str] = Counter()
    for rating in episode.ratings.values():
        parts.update(rating.reward_parts)
    trajectory = Trajectory(
        **identity,
        reward=returns.total,
        role_rewards=returns.by_role or None,
        reward_parts={name: bounded(parts[name]) for name in list(parts)[:MAX_REWARD_PARTS]},
        rater=None if conversation.is_task else _rater(conversation),
        finish="length" if nodes[-1].turn.finish == "length" else "stop",
        masked=any(rating.masked for rating in episode.ratings.values()) or None,
        unscored=episode.unscored or None,
        untrained=None if any(n.sampled for n in kept) else why_untrained(nodes[-1].turn),
        segments=segments,
    )
    outputs: Outputs = [(Topic.TRAJECTORIES, trajectory)]
    if left := len(nodes) - len(kept):
        detail = f"{left} of its {len(nodes)} turns lie on branches beyond {limit:,} tokens"
        outputs.append((Topic.DROPS, record_drop(conversation.id, "branches_left_out", detail)))
    if returns.unrewarded:
        detail = f"no reward reached {unrewarded_in_words(returns.unrewarded)}: not trained on"
        outputs.append((Topic.DROPS, record_drop(conversation.id, "role_unrated", detail)))
    return outputs


def turn_fates(
    conversation: Conversation, discount: float, context_length: int
) -> list[str | None]:
    """For each turn of a session that is closed: None if it is trained, and otherwise why not."""
    episode = conversation.last_episode
    assert episode is not None
    returns = compute_returns(episode.nodes, episode.ratings, discount)
    limit = branch_limit(context_length)
    kept = set(newest_that_fit(_with_tokens(episode, returns), limit))

    def fate(node: Node) -> str | None:
        beyond = None if node in kept else f"it lies on a branch beyond {limit:,} tokens"
        return why_left_out(node, episode, returns) or beyond

    return list(map(fate, conversation.nodes))


def why_left_out(node: Node, episode: ClosedTurns, returns: Returns) -> str | None:
    """Why a closed turn is not trained, whatever its length."""
    if cause := episode.lost.get(node.turn.id) or why_untrained(node.turn):
        return cause
    if node.turn.role in returns.unrewarded:
        return f"nothing rated {unrewarded_in_words([node.turn.role])}"
    if node not in returns.by_turn:
        return "a rating names another reply to the same prompt by its id"
    masked = any(rating.masked for rating in episode.ratings.values())
    return "its rollout is masked, as by environment.overflow=mask" if masked else None


def release_records(conversation: Conversation, reason: str, detail: str) -> Outputs:
    """Accounts for the sampled turns that were never closed."""
    unclosed = conversation.nodes[conversation.closed_turns :]
    if conversation.slot:
        if conversation.episodes:
            return []
        identity = _identity(conversation, conversation.slot)
        return [(Topic.TRAJECTORIES, Failure(**identity, reason=reason, detail=detail))]
    if not any(node.turn.segments for node in unclosed):
        return []
    drop = Drop(group=conversation.next_group, stage=STAGE, reason=reason, detail=detail)
    return [(Topic.DROPS, drop)]


def record_drop(name: str, reason: str, detail: str) -> Drop:
    return Drop(group=name, scope="record", stage=STAGE, reason=reason, detail=detail)


def _with_tokens(episode: ClosedTurns, returns: Returns) -> list[Node]:
    return [n for n in returns.by_turn if n.turn.segments and n.turn.id not in episode.lost]


def _rater(conversation: Conversation) -> str:
    """The user, or else the key. Not both, since each of a user's sessions has a new key."""
    who = conversation.labels["user"] or conversation.caller.owner
    return hashlib.sha256(who.encode(errors="replace")).hexdigest()[:8]


def _identity(conversation: Conversation, slot: Slot) -> dict[str, Any]:
    return slot.model_dump() | {"rollout": conversation.id}


def _why_no_trajectory(
    conversation: Conversation, episode: ClosedTurns, nodes: list[Node]
) -> tuple[str, str] | None:
    reason, detail = episode.closing.reason, episode.closing.detail
    # A worker knows only that no turn was recorded. The log may know why.
    if not nodes and reason in (None, "nothing_sampled"):
        return "nothing_sampled", _why_no_tokens(conversation, episode) or detail or NO_CALL
    if reason:
        return reason, detail
    return None if episode.ratings else ("unrated", "the session ended, and no reward came")


def _why_no_tokens(conversation: Conversation, episode: ClosedTurns) -> str | None:
    causes = [*(why_untrained(node.turn) for node in episode.nodes), *episode.lost.values()]
    causes.append(UNRECORDED.get(conversation.unrecorded or ""))
    if conversation.undelivered:
        causes.append(UNDELIVERED)
    return next(filter(None, causes), None)
