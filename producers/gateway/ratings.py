"""Which turn a rating means, and putting it on the log."""

from collections.abc import Collection
from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationInfo, field_validator

from rollstream.events import Notify
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.producers.gateway.untrained import why_untrained
from rollstream.producers.recorder.returns import (
    compute_returns,
    require_every_role,
    unrewarded_in_words,
)
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.base import Id
from rollstream.schemas.conversations import Rating, UserId
from rollstream.schemas.rollouts import (
    MAX_REWARD_PARTS,
    MAX_ROLES,
    RewardParts,
    RewardValue,
    RoleName,
)

_OR_GONE = "it has expired, was not recorded, or is another key's"
_NUMBER, _MAP = TypeAdapter[float](RewardValue), TypeAdapter[dict[str, float]](RewardParts)


class Target(BaseModel):
    """Which turn is meant. With no id, the latest of the key, or of the key's `user`."""

    # A misspelt id would otherwise rate the latest conversation.
    model_config = ConfigDict(extra="forbid")

    interaction_id: Id | None = None
    conversation_id: Id | None = None
    user: UserId | None = None
    role: RoleName | None = None
    """Only conversations in which this role made a call."""


class RatingBody(Target):
    reward: RewardValue | RewardParts
    """A number, or one for each role."""
    reward_parts: RewardParts = {}
    masked: bool = False

    @field_validator("reward", mode="plain")
    @classmethod
    def _a_number_or_a_map(cls, value: object, info: ValidationInfo) -> Any:
        """Validates each form apart, since a union would report each fault twice."""
        if not isinstance(value, dict):
            return _NUMBER.validate_python(value)
        if info.data.get("role"):
            raise ValueError("with `role` it is one number")
        return _MAP.validate_python(value)


def conversations_meant(
    store: ConversationStore, identity: Identity, target: Target
) -> list[Conversation]:
    """Those in the store that the target may mean, the likeliest last."""

    def fits(conversation: Conversation) -> bool:
        return (
            identity.may_see(conversation)
            and target.user in (None, conversation.caller.user)
            and target.conversation_id in (None, conversation.id, conversation.caller.name)
        )

    if turn := target.interaction_id:
        holder = store.by_turn.get(turn)
        return [holder] if holder and fits(holder) else []
    if name := target.conversation_id:
        by_id = store.conversations.get(name)
        return list(filter(fits, [by_id] if by_id else store.by_name.get(name, [])))
    latest = filter(fits, reversed(store.by_activity))
    if target.role:
        latest = filter(lambda each: target.role in _roles_of(each.nodes), latest)
    return [identity.session] if identity.session else list(islice(latest, 1))


def require_one_caller(name: str, callers: Collection[object]) -> None:
    if len(callers) > 1:
        raise ApiError(400, f"several keys or users have a conversation {name!r}: name one")


def require_recorded(latest: float, unrecorded_at: float) -> None:
    if unrecorded_at > latest:
        problem = "the latest turn was not recorded, as with store: false: name an earlier one's id"
        raise ApiError(400, problem, code="not_recorded")


def find_turn(store: ConversationStore, identity: Identity, target: Target) -> Node:
    """The turn that is meant. Another key's is refused in the same words as an unknown one."""
    found = conversations_meant(store, identity, target)
    if turn := target.interaction_id:
        if not found:
            raise ApiError(400, f"no response has the id {turn!r}: {_OR_GONE}", code="unknown_id")
        return store.node(turn)
    if name := target.conversation_id:
        if not found:
            problem = f"no conversation has the id {name!r}: {_OR_GONE}"
            raise ApiError(400, problem, code="unknown_id")
        require_one_caller(name, {each.caller for each in found})
    if not (found and found[-1].nodes):
        whose = f" of the role {target.role!r}" if target.role else ""
        problem = f"there is no recorded interaction{whose} to rate"
        raise ApiError(400, problem, code="no_interactions")
    if not (name or identity.session):
        unrecorded_at = store.last_unrecorded.get((identity.owner, target.user), 0)
        require_recorded(found[-1].last_used, unrecorded_at)
    return found[-1].latest


async def rate(
    turn_log: TurnLog, identity: Identity, body: RatingBody, announce: Notify = lambda _: None
) -> dict[str, str]:
    """Returns once the rating is on the log and sure to count."""
    node = find_turn(turn_log.store, identity, body)
    turn, conversation = node.turn.id, turn_log.store.by_turn[node.turn.id]
    problem = f"the rating comes too late: {turn} was closed and handed to training"
    late = ApiError(409, problem, code="closed")
    if not conversation.is_open(turn):
        raise late
    open_nodes = conversation.nodes[conversation.closed_turns :]
    nodes = open_nodes[: conversation.places[turn] + 1 - conversation.closed_turns]
    rating = Rating(
        conversation=conversation.id,
        turn=turn,
        **_rewards(body, nodes),
        masked=body.masked or None,
        by_id=body.interaction_id is not None,
        **conversation.labels,
    )
    await turn_log.append(rating, conversation.partition)
    await turn_log.sync()
    # Another gateway may have closed it in the meantime.
    if conversation.rated_at.get(turn, 0) < rating.time:
        raise late
    answer = {"message": "success", "conversation_id": conversation.id, "interaction_id": turn}
    if notice := _only_reported(body, nodes):
        announce(notice)
    if notice := notice or _still_unrated(conversation, nodes):
        answer["notice"] = notice
    if not any(each.sampled for each in open_nodes) and not node.turn.forwarded:
        answer["notice"] = why_untrained(node.turn) or ""
    return answer


def _roles_of(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(node.turn.role for node in nodes if node.turn.role))


def _only_reported(body: RatingBody, nodes: list[Node]) -> str | None:
    """Tells of the keys in a map by role that are the names of no role in these turns."""
    if isinstance(body.reward, dict) and (others := sorted(body.reward.keys() - _roles_of(nodes))):
        return (
            f"a map of rewards names {others[0]!r:.80}, which made no call there, so that number "
            "is only reported. If it is a role with a history of its own, rate it by `role`, or "
            "give all calls one conversation id. If it is a part, add it to the roles' rewards"
        )
    return None


def _rewards(body: RatingBody, nodes: list[Node]) -> dict[str, Any]:
    """The fields of the rating of the last of `nodes`, which are the open turns up to it."""
    roles, reward, parts = _roles_of(nodes), body.reward, body.reward_parts
    if len(roles) > MAX_ROLES:
        raise ApiError(400, f"a conversation has at most {MAX_ROLES} roles", code="invalid_role")
    if isinstance(reward, dict):
        if not roles:
            problem = "reward is a map by role, and no call of this conversation named one"
            raise ApiError(400, problem, code="unknown_role")
        try:
            require_every_role(reward, roles)
        except ValueError as error:
            raise ApiError(400, f"the rating has {error}", code="unknown_role") from None
        parts = {name: each for name, each in reward.items() if name not in roles} | parts
        if len(parts) > MAX_REWARD_PARTS:
            raise ApiError(400, f"a rating has at most {MAX_REWARD_PARTS} parts")
        return {"role_rewards": {role: reward[role] for role in roles}, "reward_parts": parts}
    role = body.role or (nodes[-1].turn.role if body.interaction_id else None)
    if role is None:
        return {"reward": reward, "reward_parts": parts}
    if role not in roles:
        problem = f"no open turn has the role {role!r}: the roles are {', '.join(roles) or 'none'}"
        raise ApiError(400, problem, code="unknown_role")
    return {"role_rewards": {role: reward}, "reward_parts": parts}


def _still_unrated(conversation: Conversation, nodes: list[Node]) -> str | None:
    if not _roles_of(nodes):
        return None
    if waiting := compute_returns(nodes, conversation.all_ratings, 1).unrewarded:
        return f"nothing has rated {unrewarded_in_words(waiting)} yet: unrated, it is not trained"
    return None
