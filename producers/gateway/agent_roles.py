"""How a call names its role among several agents: in a header, in metadata or in the model."""

import re
from collections.abc import Mapping
from typing import Any

from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.rollouts import MAX_ROLES, ROLE_PATTERN

HEADER, METADATA_KEY, MODEL_MARK = "x-rollstream-role", "rollstream_role", "@role="


def take_role(
    body: dict[str, Any], headers: Mapping[str, str]
) -> tuple[str | None, dict[str, Any]]:
    """Returns the role, and the body without it, as a provider can take it."""
    named, body = {HEADER: headers.get(HEADER)}, dict(body)
    if isinstance(metadata := body.get("metadata"), dict) and METADATA_KEY in metadata:
        body["metadata"] = rest = dict(metadata)
        named[f"metadata.{METADATA_KEY}"] = rest.pop(METADATA_KEY)
        if not rest:
            del body["metadata"]
    if isinstance(model := body.get("model"), str) and MODEL_MARK in model:
        body["model"], _, named["model"] = model.partition(MODEL_MARK)
    roles = {place: _checked(role, place) for place, role in named.items() if role is not None}
    if len(set(roles.values())) > 1:
        both = " and ".join(f"{role!r} in {place}" for place, role in roles.items())
        raise ApiError(400, f"a call has one role, and this one names {both}", code="invalid_role")
    return next(iter(roles.values()), None), body


def require_room_for(role: str | None, conversation: Conversation | None) -> None:
    if role and conversation:
        others = {node.turn.role for node in conversation.nodes} - {None, role}
        if len(others) >= MAX_ROLES:
            problem = f"a conversation has at most {MAX_ROLES} roles, and {role!r} is one more"
            raise ApiError(400, problem, code="invalid_role")


def _checked(role: object, place: str) -> str:
    if not isinstance(role, str) or not re.fullmatch(ROLE_PATTERN, role):
        problem = "a role's name is 1 to 64 ASCII letters, digits or _, with . or - after the first"
    elif role == "reward":
        problem = "in a map of rewards that name means the total"
    else:
        return role
    raise ApiError(
        400, f"{place}: {role!r:.80} cannot be a role: {problem}", code="invalid_role", param=place
    )
