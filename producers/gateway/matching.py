"""Finds the conversation that a request belongs to."""

import secrets
import time
from hashlib import blake2b
from typing import Any

from rollstream.producers.gateway.chat_request import INSTRUCTIONS, ChatRequest
from rollstream.producers.gateway.conversation import MAX_TURNS, Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.conversations import Caller, Message, Turn
from rollstream.schemas.rollouts import MAX_ROLES

# A turn must be on the log before its conversation can expire.
_SHARE_OF_WINDOW = 0.9
_RACE_SECONDS = 60


class ConversationMatch:
    """A request's conversation: by the key's session, or the caller's own id, or the history."""

    def __init__(
        self, store: ConversationStore, identity: Identity, request: ChatRequest, window: float
    ) -> None:
        if identity.owner is None:
            hint = "make an agent's key with `rollstream key RUN NAME`, or start a session"
            raise ApiError(401, f"the admin key cannot generate: {hint}", code="invalid_api_key")
        self.session = session = identity.session
        if session and session.ended:
            raise ApiError(401, "the API key's session has ended", code="invalid_api_key")
        if session and session.full:
            raise ApiError(400, f"a session takes at most {MAX_TURNS:,} turns and 4 million tokens")
        self._store, self._window = store, window
        self._source = _holder_of_previous(store, identity, request)
        """Where the history comes from, if not from the client."""
        inherited = self._source.caller if self._source and not self._source.session else None
        self.caller = Caller(
            owner=identity.owner,
            name=request.name or (inherited.name if inherited else None),
            user=request.user or (inherited.user if inherited else None),
        )
        self.home = session or store.named(self.caller)

    @property
    def scope(self) -> str:
        return self.session.id if self.session else self.caller.model_dump_json()

    @property
    def forgotten(self) -> bool:
        """Whether its history was erased while the reply was being sampled."""
        return any(each and each.forgotten for each in (self.home, self._source))

    def kept_history(self, request: ChatRequest) -> list[Message]:
        """What the Responses API expects the server to remember. Instructions do not carry over."""
        kept: list[Message] = []
        if request.resumes and self.session:
            request.notice("a session has one history, whichever conversation a request names")
        if request.previous:
            kept = self._store.node(request.previous).messages()
        elif request.resumes and self.home and self.home.nodes:
            kept = self.home.nodes[-1].messages()
        elif request.resumes:
            request.notice("a conversation that is new or has expired starts with no history")
        return [message for message in kept if message.get("name") != INSTRUCTIONS]

    def follow(self, recognised: Node | None) -> None:
        if recognised and not (self.session or self.caller.name):
            self.home = self._store.by_turn.get(recognised.turn.id, self.home)

    def require_room_for_role(self, role: str | None) -> None:
        if role and self.home:
            others = {node.turn.role for node in self.home.nodes} - {None, role}
            if len(others) >= MAX_ROLES:
                problem = f"a conversation has at most {MAX_ROLES} roles, and {role!r} is one more"
                raise ApiError(400, problem, code="invalid_role")

    def open_home(self) -> Conversation | None:
        """The conversation to add to, unless it is too old or too long: none is held for ever."""
        if self.session:
            return self.session
        if (home := self._store.named(self.caller) or self.home) is None:
            return None
        held = self._store.conversations.get(home.id) is home
        young = time.time() - home.began < _SHARE_OF_WINDOW * self._window
        return home if held and young and not home.full else None

    def new_conversation(self, partition: int) -> dict[str, Any]:
        """The fields of the turn that opens it."""
        before = self.home or self._source
        continues, suffix = before.id if before else None, secrets.token_hex(8)
        if self.caller.name:
            # First turns that race, perhaps on two gateways, then open the same conversation.
            moment = time.time() // min(_RACE_SECONDS, self._window / 2)
            released = self._store.last_released.get(partition, "")
            origin = repr((self.caller, continues, moment, released))
            suffix = blake2b(origin.encode(), digest_size=8).hexdigest()
        return {"conversation": f"conv-{suffix}", "caller": self.caller, "continues": continues}


def stored_reply(
    store: ConversationStore, identity: Identity, body: dict[str, Any], id: str
) -> Message | None:
    """The reply of a recorded turn, if it was given to the key and the user of this request."""

    def own(turn: object) -> Turn | None:
        home = store.by_turn.get(turn) if isinstance(turn, str) else None
        return store.node(str(turn)).turn if home and home.caller.owner == identity.owner else None

    previous = own(body.get("previous_response_id"))
    user = body.get("user") or body.get("safety_identifier") or (previous and previous.user)
    return turn.reply if (turn := own(id)) and turn.user == user else None


def _holder_of_previous(
    store: ConversationStore, identity: Identity, request: ChatRequest
) -> Conversation | None:
    if request.previous is None:
        return None
    home = store.by_turn.get(id := request.previous)
    # A request that names no user goes on as the response's.
    if home and identity.may_see(home) and request.user in (None, store.node(id).turn.user):
        return home
    problem = f"no response has the id {id!r} under this key and user: it may have expired"
    raise ApiError(400, problem, code="previous_response_not_found", param="previous_response_id")
