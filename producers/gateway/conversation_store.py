"""The open conversations and the keys: a pure function of `turns` and `keys`.

A conversation lies in one partition of `turns`. Every gateway that reads it applies the same
records in the same order, so all agree, and one that starts later rebuilds what a dead one held.
"""

from collections import OrderedDict, defaultdict
from itertools import islice
from operator import attrgetter, itemgetter

from pydantic_core import to_json

from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.recorder.fingerprints import Fingerprints
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.conversations import (
    Caller,
    ConversationRecord,
    GatewayAddress,
    Key,
    Message,
    Milestone,
    Rating,
    Session,
    Turn,
    Unrecorded,
)

_DUPLICATES_TRIED = 16
_UNRECORDED_CALLERS = 100_000
_BYTES_A_RECORD, _BYTES_A_TOKEN = 6_000, 12


class ConversationStore:
    def __init__(self) -> None:
        self.keys: dict[str, Key] = {}
        self.gateways: dict[str, GatewayAddress] = {}
        """By id, those that may be alive."""
        self.conversations: dict[str, Conversation] = {}
        self.by_partition: dict[int, dict[str, Conversation]] = defaultdict(dict)
        """In the order in which they began."""
        self.by_activity: OrderedDict[Conversation, None] = OrderedDict()
        """The one that was idle longest comes first."""
        self.by_turn: dict[str, Conversation] = {}
        self.by_name: dict[str, list[Conversation]] = {}
        self.sessions: dict[str, Conversation] = {}
        """Each key's latest."""
        self.slots: dict[tuple[str, int | None], Conversation] = {}
        self.last_unrecorded: OrderedDict[tuple[str | None, str | None], float] = OrderedDict()
        """By key and user. None stands for any."""
        self.changed: set[Conversation] = set()
        self.runaways: set[Conversation] = set()
        """The sessions whose agents keep calling past their limit."""
        self.size = 0
        self.last_released: dict[int, str] = {}
        """By partition, the last conversation that was released before its time."""
        self._fingerprints: dict[str, OrderedDict[Node, None]] = {}
        self._positions: dict[int, int] = {}

    def reread_from(self, partition: int) -> int:
        oldest = next(iter(self.by_partition[partition].values()), None)
        return oldest.first_offset if oldest else self._positions.get(partition, 0)

    def apply(self, record: object, offset: int, partition: int = 0) -> None:
        """Applies a record, unless its conversation was released or began before this store did."""
        if not isinstance(record, ConversationRecord):
            self._apply_from_keys(record)
            return
        self._positions[partition] = offset
        if isinstance(record, Unrecorded):
            self.note_unrecorded(record)
        conversation = self.conversations.get(record.conversation)
        if conversation is None and isinstance(record, Session | Turn) and record.caller:
            conversation = self._open(record, record.caller, offset, partition)
        if conversation is None:
            return
        conversation.writer = record.writer or conversation.writer
        self.changed.add(conversation)
        match record:
            case Turn():
                self._add_turn(conversation, record)
            case Rating() if conversation.is_open(record.turn):
                rating = record.over(conversation.ratings.get(record.turn))
                conversation.ratings[record.turn] = conversation.all_ratings[record.turn] = rating
                newest = max(record.time, conversation.rated_at.get(record.turn, 0))
                conversation.active = conversation.rated_at[record.turn] = newest
            case Milestone(stage="ended") if not conversation.ended:
                conversation.active = record.time
                conversation.end(record)
            case Milestone(stage="closed") if record.turn:
                conversation.close(record)
            case Milestone(stage="limited"):
                conversation.limited_at = conversation.limited_at or record.time
            case Milestone(stage="overflowed"):
                conversation.overflowed = True
            case Milestone(stage="runaway"):
                self.runaways.add(conversation)
            case Milestone(stage="undelivered") if record.attempt:
                conversation.undelivered[record.attempt.id] = record.attempt
            case Milestone(stage="sent"):
                conversation.unsent.pop(record.turn, None)
            case Milestone(stage="released", reason=None | "crowded_out") if (
                conversation.ratings or conversation.unsent
            ):
                pass  # a rating got in before it
            case Milestone(stage="released"):
                conversation.forgotten = record.reason == "forgotten"
                self._release(conversation)
                if record.reason:
                    self.last_released[partition] = conversation.id

    def absorb(self, other: "ConversationStore") -> None:
        """Takes over the conversations of a store that has read other partitions."""
        self.conversations |= other.conversations
        self.by_partition |= other.by_partition
        self.by_activity |= other.by_activity
        self.by_turn |= other.by_turn
        self.sessions |= other.sessions
        self.slots |= other.slots
        self.changed |= other.changed
        self.runaways |= other.runaways
        self.size += other.size
        self.last_released |= other.last_released
        self._positions |= other._positions
        for name, conversations in other.by_name.items():
            self.by_name.setdefault(name, []).extend(conversations)
        for digest, nodes in other._fingerprints.items():
            self._fingerprints.setdefault(digest, OrderedDict()).update(nodes)
        notes = [*self.last_unrecorded.items(), *other.last_unrecorded.items()]
        self.last_unrecorded = OrderedDict(sorted(notes, key=itemgetter(1)))
        self.sort_by_activity()

    def sort_by_activity(self) -> None:
        """Restores that order after partitions were read one after another."""
        self.by_activity = OrderedDict.fromkeys(
            sorted(self.by_activity, key=attrgetter("last_used"))
        )

    def drop(self, partition: int) -> None:
        """Lets go of a partition's conversations, which stay open on the log."""
        for conversation in list(self.by_partition[partition].values()):
            self._release(conversation)
        self._positions.pop(partition, None)
        self.last_released.pop(partition, None)

    def note_unrecorded(self, record: Unrecorded) -> None:
        if session := self.sessions.get(record.owner):
            session.unrecorded = record.reason
        for caller in {(key, user) for key in (None, record.owner) for user in (None, record.user)}:
            self.last_unrecorded[caller] = max(record.time, self.last_unrecorded.get(caller, 0))
            self.last_unrecorded.move_to_end(caller)
        while len(self.last_unrecorded) > _UNRECORDED_CALLERS:
            self.last_unrecorded.popitem(last=False)

    def node(self, turn: str) -> Node:
        conversation = self.by_turn[turn]
        return conversation.nodes[conversation.places[turn]]

    def named(self, caller: Caller) -> Conversation | None:
        alike = reversed(self.by_name.get(caller.name or "", []))
        return next((each for each in alike if each.caller == caller and not each.session), None)

    def has_fingerprint(self, digest: str) -> bool:
        return digest in self._fingerprints

    def holder_of_fingerprint(self, digest: str) -> Conversation | None:
        nodes = self._fingerprints.get(digest)
        return self.by_turn[next(reversed(nodes)).turn.id] if nodes else None

    def recognise(self, fingerprints: Fingerprints) -> dict[Node, Message]:
        """The turns whose replies a history holds, the last first, each with that message.

        Conversations with the same words so far cannot be told apart. The newest is tried first,
        and goes to the back, so that those which go on at the same time take one each.
        """
        found: dict[Node, Message] = {}
        homes: set[Conversation] = set()
        for message, alternatives in fingerprints.of_history():
            if holders := next(filter(None, map(self._fingerprints.get, alternatives)), None):
                duplicates = list(islice(reversed(holders), _DUPLICATES_TRIED))
                if not found:
                    homes = {self.by_turn[node.turn.id] for node in duplicates}
                    holders.move_to_end(duplicates[0], last=False)
                for node in duplicates:
                    if self.by_turn[node.turn.id] in homes:
                        found.setdefault(node, message)
        return found

    def _apply_from_keys(self, record: object) -> None:
        match record:
            case Key() if not ((before := self.keys.get(record.digest)) and before.revoked):
                self.keys[record.digest] = record
            case GatewayAddress(url=None):
                self.gateways.pop(record.id, None)
            case GatewayAddress():
                self.gateways[record.id] = record

    def _open(
        self, record: Session | Turn, caller: Caller, offset: int, partition: int
    ) -> Conversation:
        conversation = Conversation(record.conversation, caller, offset, record.time, partition)
        self.conversations[conversation.id] = conversation
        self.by_partition[partition][conversation.id] = conversation
        if caller.name:
            self.by_name.setdefault(caller.name, []).append(conversation)
        if isinstance(record, Session):
            conversation.session = record
            self.sessions[caller.owner] = conversation
            if record.slot:
                self.slots[record.slot.group, record.slot.slot] = conversation
        self._grow(conversation, record.time, 0)
        return conversation

    def _add_turn(self, conversation: Conversation, turn: Turn) -> None:
        orphaned = turn.parent is not None and turn.parent not in conversation.places
        if orphaned or turn.id in self.by_turn:
            return
        node = Node(turn, self.node(turn.parent) if turn.parent else None)
        conversation.places[turn.id] = len(conversation.nodes)
        conversation.nodes.append(node)
        conversation.overflowed = False
        conversation.held.update(turn.holds)
        conversation.attempts.add(turn.attempt.id if turn.attempt else turn.id)
        self.by_turn[turn.id] = conversation
        for digest in turn.marks:
            self._fingerprints.setdefault(digest, OrderedDict())[node] = None
        tokens = node.length - turn.shared_tokens
        conversation.tokens += tokens
        routes = sum(each.experts.nbytes for each in turn.segments if each.experts is not None)
        text = len(to_json([turn.messages, turn.reply, turn.tools]))
        sets = sum(map(len, {each for segment in turn.segments for each in segment.allowed or ()}))
        self._grow(conversation, turn.time, _BYTES_A_TOKEN * tokens + 2 * text + routes + sets)

    def _grow(self, conversation: Conversation, time: float, size: int) -> None:
        conversation.active = time
        conversation.size += size + _BYTES_A_RECORD
        self.size += size + _BYTES_A_RECORD
        self.by_activity[conversation] = None
        self.by_activity.move_to_end(conversation)

    def _release(self, conversation: Conversation) -> None:
        del self.conversations[conversation.id], self.by_activity[conversation]
        del self.by_partition[conversation.partition][conversation.id]
        self.changed.discard(conversation)
        self.runaways.discard(conversation)
        self.size -= conversation.size
        for node in conversation.nodes:
            del self.by_turn[node.turn.id]
            for digest in set(node.turn.marks):
                del self._fingerprints[digest][node]
                if not self._fingerprints[digest]:
                    del self._fingerprints[digest]
        caller, slot = conversation.caller, conversation.slot
        if caller.name:
            self.by_name[caller.name].remove(conversation)
            if not self.by_name[caller.name]:
                del self.by_name[caller.name]
        if self.sessions.get(caller.owner) is conversation:
            del self.sessions[caller.owner]
        if slot and self.slots.get((slot.group, slot.slot)) is conversation:
            del self.slots[slot.group, slot.slot]
