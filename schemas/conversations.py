"""What gateways share: the records on `turns` and on `keys`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.schemas.base import Count, Detail, Finite, Id, Part, Record
from rollstream.schemas.rollouts import (
    GroupSize,
    RewardParts,
    RewardValue,
    RoleName,
    RoleRewards,
    Segment,
)

Message = dict[str, Any]
"""As chat templates take it: `role`, `content`, and perhaps `reasoning_content`, `tool_calls` or
`tool_call_id`."""
Tool = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`"""
UserId = Annotated[str, Field(min_length=1, max_length=1024)]
TurnFinish = Literal["stop", "stop_string", "length"]

RETRY_HEADER, IDEMPOTENCY_HEADER = "x-stainless-retry-count", "idempotency-key"
ATTEMPTS_HEADER = "x-rollstream-attempts"
"""How many attempts at the task a scaffold makes. Each has the default limit on calls."""
RUNAWAY_STATUS = 403
"""The gateway's answer to an agent that keeps calling past its limit."""


class Caller(Part):
    owner: Id
    """The digest of the key that was used."""
    name: Id | None = None
    """The caller's own id for the conversation, or a session's id."""
    user: UserId | None = None


class Slot(Part):
    """A session's place in a group."""

    group: Id
    group_size: GroupSize
    slot: Count | None = None
    floor: Count = 0


class Attempt(Part):
    """One arrival of a request for the policy."""

    id: Id
    """The response's."""
    request: str
    """A digest, which the request's retries and repeats share."""
    began: Finite
    retries: Count = 0
    """How often the client says that it has sent it before."""
    keyed: bool = False
    """`request` covers an idempotency key, so only retries share it."""
    gateway_began: Finite


class ConversationRecord(Record):
    conversation: Id
    writer: str = ""
    """The gateway that wrote it, which is the first to close the conversation when that is due."""
    reread_from: Count = 0
    """No open conversation of its partition began before this offset."""
    name: Id | None = None
    user: UserId | None = None
    """On every record, so that `forget` finds what is left after the first ones are deleted."""

    def key(self) -> str:
        return self.conversation


class Session(ConversationRecord):
    """Opens a conversation that has a key of its own, and lasts until it is ended."""

    type: Literal["session"] = "session"
    caller: Caller
    slot: Slot | None = None
    timeout: Finite
    """Idle seconds after which it is taken for ended."""


class Turn(ConversationRecord):
    """One request and its reply. It holds only what its parent does not."""

    type: Literal["turn"] = "turn"
    id: Id
    caller: Caller | None = None
    """Set on a turn that opens its conversation."""
    continues: Id | None = None
    """The conversation that grew too old or too long, and whose history this one begins with."""
    role: RoleName | None = None
    """Which of several agents made the call."""
    parent: Id | None = None
    shared_tokens: Count = 0
    """How many of the parent's tokens, prompt and reply, come before `segments`."""
    shared_messages: Count = 0
    """How many of the parent's messages, with its reply, come before `messages`."""
    messages: list[Message]
    tools: list[Tool] | None = None
    """Unset, they are the parent's."""
    reply: Message
    finish: TurnFinish
    segments: list[Segment] = []
    """The rest of the prompt, then the reply. A turn without any is recorded as text only."""
    prompt_tokens: Count = 0
    prompt_chars: Count = 0
    prompt_digest: str = ""
    """Of the prompt's text, to tell whether a later prompt begins with it."""
    prefilled: Count | None = None
    """How many of that text's last characters are the client's own beginning of the reply."""
    marks: list[str] = []
    """Digests by which a later history is seen to hold this reply."""
    forwarded: bool = False
    attempt: Attempt | None = None
    holds: list[Id] = []
    """The turns whose replies its history is the first to hold."""
    untrained: Detail | None = None
    """Why its reply has no token to train on."""


class Rating(ConversationRecord):
    """A reward for one turn. The last one before the turn is closed wins."""

    type: Literal["rating"] = "rating"
    turn: Id
    reward: RewardValue | None = None
    """For every role that `role_rewards` does not name."""
    reward_parts: RewardParts = {}
    role_rewards: RoleRewards | None = None
    by_id: bool = False
    """It names this response, and not the conversation."""
    masked: bool | None = None
    """Passed on to the trajectory."""

    def of(self, role: str | None) -> float | None:
        """What it gives that role, if anything."""
        return (self.role_rewards or {}).get(role or "", self.reward)

    def over(self, earlier: "Rating | None") -> "Rating":
        """What holds after both: a rating of some roles leaves the others' rewards as they were."""
        if earlier is None or self.reward is not None:
            return self
        kept = {
            "reward": earlier.reward,
            "role_rewards": (earlier.role_rewards or {}) | (self.role_rewards or {}),
            "reward_parts": earlier.reward_parts | self.reward_parts,
            "by_id": earlier.by_id or self.by_id,
            "masked": earlier.masked or self.masked,
        }
        return self.model_copy(update=kept)


class Milestone(ConversationRecord):
    """A conversation's next stage. Any gateway may write one, and repeats change nothing."""

    type: Literal["milestone"] = "milestone"
    stage: Literal[
        "ended", "closed", "sent", "released", "limited", "runaway", "overflowed", "undelivered"
    ]
    """A session takes no more turns; the turns up to `turn` take no more ratings; they are on
    `trajectories`; gateways hold the conversation no longer; a call was over `agent.max_calls`; the
    agent kept calling; its history outgrew the context; `attempt` did not get its reply."""
    attempt: Attempt | None = None
    turn: Id | None = None
    group: Id | None = None
    """What they were sent as."""
    reason: Id | None = None
    """Why a session failed, or why a conversation was released."""
    detail: Detail = ""

    def headers(self) -> dict[str, str]:
        return super().headers() | {"stage": self.stage}


class Unrecorded(ConversationRecord):
    """A turn was served and not kept, so a rating of the latest conversation must not be taken."""

    type: Literal["unrecorded"] = "unrecorded"
    owner: Id
    reason: Id | None = None


class Key(Record):
    """An agent's long-lived key. The newest record for a digest holds, until one revokes it."""

    type: Literal["key"] = "key"
    digest: Id
    name: Id
    revoked: bool = False
    has_sessions: bool | None = None
    """A session was started under it, so a request must look in that session's partition first."""

    def key(self) -> str:
        return self.digest


class GatewayAddress(Record):
    """Where other gateways reach one, if `turns` has several partitions. The newest one holds."""

    type: Literal["gateway"] = "gateway"
    id: Id
    url: Detail | None = None
    """Unset, it has ended, or has not answered for a long time."""

    def key(self) -> str:
        return self.id
