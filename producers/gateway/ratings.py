"""Which turn a rating means, and putting it on the log."""

from pydantic import BaseModel, ConfigDict

from rollstream.producers.gateway.book import Book
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.journal import Journal
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.recorder.nodes import Node
from rollstream.schemas.base import Id
from rollstream.schemas.conversations import Rating, UserId
from rollstream.schemas.rollouts import RewardParts, RewardValue

_OR_GONE = "it has expired, was not recorded, or is another key's"


class Target(BaseModel):
    """With no id, it is the latest conversation of the key, or of the key's `user`."""

    # A misspelt id would otherwise rate the latest conversation.
    model_config = ConfigDict(extra="forbid")

    interaction_id: Id | None = None
    conversation_id: Id | None = None
    user: UserId | None = None


class RatingBody(Target):
    reward: RewardValue
    reward_parts: RewardParts = {}
    masked: bool = False


def find_turn(book: Book, identity: Identity, target: Target) -> Node:
    """Another key's turn is refused in the same words as one that does not exist."""

    def fits(conversation: Conversation) -> bool:
        return (
            identity.may_see(conversation)
            and target.user in (None, conversation.caller.user)
            and target.conversation_id in (None, conversation.id, conversation.caller.name)
        )

    if turn := target.interaction_id:
        if turn not in book.by_turn or not fits(book.by_turn[turn]):
            raise ApiError(400, f"no response has the id {turn!r}: {_OR_GONE}", code="unknown_id")
        return book.node(turn)
    if name := target.conversation_id:
        named = [book.conversations[name]] if name in book.conversations else book.by_name.get(name)
        if not (found := list(filter(fits, named or []))):
            raise ApiError(
                400, f"no conversation has the id {name!r}: {_OR_GONE}", code="unknown_id"
            )
        if len({each.caller for each in found}) > 1:
            raise ApiError(400, f"several keys or users have a conversation {name!r}: name one")
        conversation: Conversation | None = found[-1]
    else:
        conversation = identity.session or next(filter(fits, reversed(book.by_activity)), None)
    if conversation is None or not conversation.nodes:
        raise ApiError(400, "there is no recorded interaction to rate", code="no_interactions")
    unrecorded_at = book.last_unrecorded.get((identity.owner, target.user), 0)
    if not (name or identity.session) and unrecorded_at > conversation.nodes[-1].turn.time:
        problem = "the latest turn was not recorded, as with store: false: name an earlier one's id"
        raise ApiError(400, problem, code="not_recorded")
    return conversation.nodes[-1]


async def rate(journal: Journal, identity: Identity, body: RatingBody) -> dict[str, str]:
    """Returns once the rating is on the log and sure to count."""
    node = find_turn(journal.book, identity, body)
    turn, conversation = node.turn.id, journal.book.by_turn[node.turn.id]
    late = ApiError(
        409, f"the rating comes too late: {turn} was closed and handed to training", code="closed"
    )
    if not conversation.is_open(turn):
        raise late
    rating = Rating(
        conversation=conversation.id,
        turn=turn,
        reward=body.reward,
        reward_parts=body.reward_parts,
        masked=body.masked or None,
        by_id=body.interaction_id is not None,
        **conversation.labels,
    )
    await journal.append(rating)
    await journal.sync()
    # Another gateway may have closed it in the meantime.
    if conversation.rated_at.get(turn, 0) < rating.time:
        raise late
    answer = {"message": "success", "conversation_id": conversation.id, "interaction_id": turn}
    if not any(each.sampled for each in conversation.nodes) and not node.turn.forwarded:
        answer["notice"] = (
            "it teaches nothing: replies at temperature 0 or under a schema are not trained on"
        )
    return answer
