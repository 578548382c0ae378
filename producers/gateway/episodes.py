"""What closed turns become: a trajectory, a failure, or nothing that can be trained on."""

from collections import Counter
from typing import Any

from rollstream.algorithms.admission import branch_limit
from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation import Conversation, Episode
from rollstream.producers.recorder.earnings import earnings, unrewarded_in_words
from rollstream.producers.recorder.nodes import Node
from rollstream.producers.recorder.trajectories import bounded, newest_that_fit, stitch
from rollstream.schemas.base import Record
from rollstream.schemas.conversations import Slot
from rollstream.schemas.events import Drop
from rollstream.schemas.rollouts import MAX_REWARD_PARTS, Failure, Trajectory

STAGE = "gateway"

Outputs = list[tuple[Topic, Record]]


def episode_records(
    conversation: Conversation, episode: Episode, discount: float, context_length: int
) -> Outputs:
    """Whichever gateway sends an episode, and however often, it gives the same ids."""
    slot = conversation.slot or Slot(group=episode.group, group_size=1)
    identity = _identity(conversation, slot)
    earned = earnings(episode.nodes, episode.ratings, discount)
    nodes = [node for node in earned.returns if node.turn.segments]
    if cause := _why_no_trajectory(episode, nodes):
        # Only a slot must be filled. A forwarded conversation stays on `turns`, as text.
        if conversation.slot or (nodes and episode.closing.reason):
            return [(Topic.TRAJECTORIES, Failure(**identity, reason=cause[0], detail=cause[1]))]
        return []

    kept = newest_that_fit(nodes, limit := branch_limit(context_length))
    parts: Counter[str] = Counter()
    for rating in episode.ratings.values():
        parts.update(rating.reward_parts)
    trajectory = Trajectory(
        **identity,
        reward=earned.total,
        role_rewards=earned.by_role or None,
        reward_parts={name: bounded(parts[name]) for name in list(parts)[:MAX_REWARD_PARTS]},
        finish="length" if nodes[-1].turn.finish == "length" else "stop",
        masked=any(rating.masked for rating in episode.ratings.values()) or None,
        segments=stitch({node: earned.own_return(node) for node in kept}),
    )
    outputs: Outputs = [(Topic.TRAJECTORIES, trajectory)]
    if left := len(nodes) - len(kept):
        detail = f"{left} of its {len(nodes)} turns lie on branches beyond {limit:,} tokens"
        outputs.append((Topic.DROPS, passed_over(conversation.id, "branches_left_out", detail)))
    if earned.unrewarded:
        detail = f"no reward reached {unrewarded_in_words(earned.unrewarded)}: not trained on"
        outputs.append((Topic.DROPS, passed_over(conversation.id, "role_unrated", detail)))
    return outputs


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


def _identity(conversation: Conversation, slot: Slot) -> dict[str, Any]:
    return slot.model_dump() | {"rollout": conversation.id}


def _why_no_trajectory(episode: Episode, nodes: list[Node]) -> tuple[str, str] | None:
    if episode.closing.reason:
        return episode.closing.reason, episode.closing.detail
    if not nodes:
        return "nothing_sampled", "the agent ended its session with no recorded call to the model"
    return None if episode.ratings else ("unrated", "the session ended, and no reward came")
