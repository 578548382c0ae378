"""What closed turns become: a trajectory, a failure, or nothing that can be trained on."""

import hashlib
from collections import Counter
from typing import Any

from rollstream.algorithms.admission import branch_limit
from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation import ClosedTurns, Conversation
from rollstream.producers.gateway.untrained import NO_CALL, UNRECORDED, why_untrained
from rollstream.producers.recorder.earnings import Earnings, earnings, unrewarded_in_words
from rollstream.producers.recorder.nodes import Node
from rollstream.producers.recorder.trajectories import bounded, newest_that_fit, stitch
from rollstream.schemas.base import MAX_SEGMENTS, Record
from rollstream.schemas.conversations import Slot
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import MAX_REWARD_PARTS, Failure, Trajectory

STAGE = "gateway"

Outputs = list[tuple[Topic, Record]]


def episode_records(
    conversation: Conversation, episode: ClosedTurns, discount: float, context_length: int
) -> Outputs:
    """Whichever gateway sends an episode, and however often, it gives the same ids."""
    slot = conversation.slot or Slot(group=episode.group, group_size=1)
    identity = _identity(conversation, slot)
    earned = earnings(episode.nodes, episode.ratings, discount)
    nodes = _with_tokens(episode, earned)
    if cause := _why_no_trajectory(conversation, episode, nodes):
        # Only a slot must be filled. A forwarded conversation stays on `turns`, as text.
        if conversation.slot or (nodes and episode.closing.reason):
            return [(Topic.TRAJECTORIES, Failure(**identity, reason=cause[0], detail=cause[1]))]
        return []

    kept = newest_that_fit(nodes, limit := branch_limit(context_length))
    segments = stitch({node: earned.own_return(node) for node in kept})
    if len(segments) > MAX_SEGMENTS:
        detail = f"its replies are cut into {len(segments):,} segments, over {MAX_SEGMENTS:,}"
        return [(Topic.TRAJECTORIES, Failure(**identity, reason="too_long", detail=detail))]
    parts: Counter[str] = Counter()
    for rating in episode.ratings.values():
        parts.update(rating.reward_parts)
    trajectory = Trajectory(
        **identity,
        reward=earned.total,
        role_rewards=earned.by_role or None,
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
        outputs.append((Topic.DROPS, passed_over(conversation.id, "branches_left_out", detail)))
    if earned.unrewarded:
        detail = f"no reward reached {unrewarded_in_words(earned.unrewarded)}: not trained on"
        outputs.append((Topic.DROPS, passed_over(conversation.id, "role_unrated", detail)))
    return outputs


def lost_records(episode: ClosedTurns) -> Outputs:
    return [(Topic.DROPS, passed_over(id, "reply_lost", why)) for id, why in episode.lost.items()]


def turn_fates(
    conversation: Conversation, discount: float, context_length: int
) -> list[str | None]:
    """For each turn of a session that is closed: None if it is trained, and otherwise why not."""
    episode = conversation.last_episode
    assert episode is not None
    earned = earnings(episode.nodes, episode.ratings, discount)
    kept = set(
        newest_that_fit(_with_tokens(episode, earned), limit := branch_limit(context_length))
    )
    masked = any(rating.masked for rating in episode.ratings.values())

    def fate(node: Node) -> str | None:
        if cause := episode.lost.get(node.turn.id) or why_untrained(node.turn):
            return cause
        if node.turn.role in earned.unrewarded:
            return f"nothing rated {unrewarded_in_words([node.turn.role])}"
        if node not in earned.returns:
            return "a rating names another reply to the same prompt by its id"
        if node not in kept:
            return f"it lies on a branch beyond {limit:,} tokens"
        return "its rollout is masked, as by environment.overflow=mask" if masked else None

    return list(map(fate, conversation.nodes))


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


def passed_over(name: str, reason: str, detail: str) -> Drop:
    return Drop(group=name, scope="record", stage=STAGE, reason=reason, detail=detail)


def _with_tokens(episode: ClosedTurns, earned: Earnings) -> list[Node]:
    return [n for n in earned.returns if n.turn.segments and n.turn.id not in episode.lost]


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
        causes.append(
            "no reply reached the agent: it hung up, as at a timeout, or the engine failed"
        )
    return next(filter(None, causes), None)
