"""Every conversation that `turns` still holds, with its text, to be searched and read."""

import asyncio
import json
import sqlite3
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollstream.dashboard.conversation_text import readable, searchable
from rollstream.producers.gateway.conversation import ClosedTurns, Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.finalizer import why_left_out
from rollstream.producers.gateway.untrained import why_untrained
from rollstream.producers.recorder.returns import compute_returns
from rollstream.schemas.base import Count
from rollstream.schemas.conversations import ConversationRecord, Milestone, Rating, Turn

_SEARCHED_AT_ONCE = 2000
_FORGOTTEN = ("released", "forgotten")
_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY, name TEXT, user TEXT, owner TEXT, continues TEXT,
    part INTEGER, first INTEGER, began REAL, active INTEGER, turns INTEGER
);
CREATE INDEX by_first ON conversations (part, first);
CREATE INDEX by_began ON conversations (began);
CREATE INDEX by_active ON conversations (active);
CREATE TABLE turns (
    conversation TEXT REFERENCES conversations ON DELETE CASCADE, number INTEGER, user TEXT,
    open INTEGER, reward REAL, sent_as TEXT, why_not TEXT, PRIMARY KEY (conversation, number)
);
CREATE TABLE texts (
    conversation TEXT REFERENCES conversations ON DELETE CASCADE, number INTEGER,
    searchable TEXT, readable TEXT, PRIMARY KEY (conversation, number)
);
CREATE TABLE forgotten (id TEXT PRIMARY KEY, part INTEGER, first INTEGER);
"""
_FIND = """
SELECT id, active FROM conversations AS c WHERE active >= :low AND active < :high
AND (:user = '' OR user = :user
    OR EXISTS (SELECT 1 FROM turns WHERE conversation = c.id AND user = :user))
AND (:rated != 'yes'
    OR EXISTS (SELECT 1 FROM turns WHERE conversation = c.id AND reward IS NOT NULL))
AND (:rated != 'waiting' OR EXISTS (SELECT 1 FROM turns
    WHERE conversation = c.id AND number = c.turns - 1 AND open AND reward IS NULL))
AND (:text = ''
    OR EXISTS (SELECT 1 FROM texts WHERE conversation = c.id AND instr(searchable, :text)))
ORDER BY active DESC LIMIT :limit
"""
_NEXT_WINDOW = """
SELECT min(active) FROM (
    SELECT active FROM conversations WHERE active >= ? AND active < ? ORDER BY active DESC LIMIT ?
)
"""
_RELEASED = {
    None: "no rating came within gateway.rating_window",
    "crowded_out": "open conversations took over gateway.max_open_mb, and it was idle longest",
    "discarded": "its session was discarded",
}


class ConversationSearch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user: str = Field("", max_length=1024)
    """Exactly, as `rate` and `forget` take it."""
    text: str = Field("", max_length=2000)
    """Part of an id, of a user's name or of what was said, in any case."""
    rated: Literal["", "yes", "waiting"] = ""
    before: Count | None = None
    """Only those whose last turn comes before this place in the index's order."""


class ConversationIndex(ConversationStore):
    """A gateway's store that keeps texts and released conversations in a temporary file.

    In memory it has only the open conversations, without their messages and tokens. That is enough
    to take a rating, and to say by the gateway's own rules what became of each turn.
    """

    def __init__(self, partitions: int = 1) -> None:
        super().__init__()
        self._partitions = partitions
        # Without a name SQLite keeps it in a file that no folder lists, and 2 MB of it in memory.
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.row_factory = sqlite3.Row
        self._db.executescript(_TABLES)
        self.end = 0
        """The place after the newest turn: an offset, or a time if there are several partitions."""

    def close(self) -> None:
        self._db.close()

    def apply(self, record: object, offset: int, partition: int = 0) -> None:
        if not isinstance(record, ConversationRecord):
            super().apply(record, offset)
            return
        name = record.conversation
        if isinstance(record, Turn) and self._one("SELECT 1 FROM forgotten WHERE id = ?", name):
            return  # a gateway was just writing it
        held = self.conversations.get(name)
        count, closed = (len(held.nodes), held.closed_turns) if held else (0, 0)
        episode = held and held.last_episode
        super().apply(
            _without_content(record) if isinstance(record, Turn) else record, offset, partition
        )
        self.changed.clear()
        if isinstance(record, Milestone) and (record.stage, record.reason) == _FORGOTTEN:
            self._db.execute(
                "INSERT OR IGNORE INTO forgotten VALUES (?, ?, ?)", (name, partition, offset)
            )
            self._db.execute("DELETE FROM conversations WHERE id = ?", (name,))
            return
        if not (conversation := held or self.conversations.get(name)):
            return
        if isinstance(record, Turn) and len(conversation.nodes) > count:
            place = offset if self._partitions == 1 else int(record.time * 1e6)
            self._add_turn_rows(conversation, record, place)
        elif isinstance(record, Rating) and conversation.is_open(record.turn):
            number = conversation.places[record.turn]
            reward = conversation.ratings[record.turn].of(conversation.nodes[number].turn.role)
            self._update(name, number, "reward = ?", reward)
        elif conversation.last_episode and conversation.last_episode is not episode:
            self._note_closing(conversation, conversation.last_episode, closed)
        elif isinstance(record, Milestone) and name not in self.conversations:
            self._db.execute(
                "UPDATE turns SET open = 0, why_not = coalesce(why_not, ?) "
                "WHERE conversation = ? AND open",
                (_RELEASED.get(record.reason, record.reason), name),
            )

    def drop_older(self, offset: int = 0, time: float = 0, partition: int = 0) -> None:
        """Drops each conversation that began before the time, or the partition's offset, whole."""
        below, place = "part = ? AND first < ?", (partition, offset)
        self._db.execute(f"DELETE FROM forgotten WHERE {below}", place)
        self._db.execute(f"DELETE FROM conversations WHERE ({below}) OR began < ?", (*place, time))
        while oldest := next(iter(self.by_partition[partition].values()), None):
            if oldest.first_offset >= offset:
                break
            self._release(oldest)

    async def find(
        self, search: ConversationSearch, limit: int, since: int = 0
    ) -> list[tuple[str, int]]:
        """The id and the last turn's place of those that fit, the most recently active first."""
        wanted = dict(search) | {"text": search.text.strip().casefold()}
        high = self.end if search.before is None else search.before
        found: list[tuple[str, int]] = []
        while len(found) < limit:
            (low,) = self._one(_NEXT_WINDOW, since, high, _SEARCHED_AT_ONCE)
            if low is None:
                break
            window = {"low": low, "high": high, "limit": limit - len(found)}
            found += map(tuple, self._db.execute(_FIND, wanted | window))
            high = low
            await asyncio.sleep(0)  # a search of a long log must not hold up the run's `up`
        return found

    def about(self, name: str) -> dict[str, Any] | None:
        columns = "id, name, user, owner, continues, began"
        if not (row := self._one(f"SELECT {columns} FROM conversations WHERE id = ?", name)):
            return None
        about = dict(row)
        key = self.keys.get(about.pop("owner"))
        return about | {"key": key and key.name}

    def read(self, name: str, start: int, characters: int) -> list[dict[str, Any]]:
        """The whole turns from `start` on that fit in so many characters, and at least one."""
        turns: list[dict[str, Any]] = []
        query = "SELECT readable FROM texts WHERE conversation = ? AND number >= ? ORDER BY number"
        for (text,) in self._db.execute(query, (name, start)):
            if (characters := characters - len(text)) < 0 and turns:
                break
            turns.append(json.loads(text))
        return turns

    def states(self, name: str) -> list[dict[str, Any]]:
        """For each turn: whether it takes a rating, its rating, its group, and why it is unused."""
        query = "SELECT open, reward, sent_as, why_not FROM turns WHERE conversation = ?"
        rows = self._db.execute(f"{query} ORDER BY number", (name,))
        return [dict(row) | {"open": bool(row["open"])} for row in rows]

    def _add_turn_rows(self, conversation: Conversation, turn: Turn, place: int) -> None:
        name, number, caller = conversation.id, conversation.places[turn.id], conversation.caller
        user = conversation.labels["user"]
        if not number:
            self._db.execute("DELETE FROM conversations WHERE id = ?", (name,))
            start = (
                turn.continues,
                conversation.partition,
                conversation.first_offset,
                conversation.began,
            )
            self._db.execute(
                "INSERT INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, 0)",
                (name, caller.name, user, caller.owner, *start),
            )
        update = "UPDATE conversations SET user = coalesce(?, user), active = ?, turns = ?"
        if not self._db.execute(f"{update} WHERE id = ?", (user, place, number + 1, name)).rowcount:
            return  # it is past its age
        self.end, parent = max(self.end, place + 1), None
        if node := conversation.nodes[number].parent:
            # The first turn that has all the shared messages is where a reader sees the branch.
            while node.parent and node.turn.shared_messages >= turn.shared_messages:
                node = node.parent
            (parent,) = self.read(name, conversation.places[node.turn.id], 0)
        shown = readable(turn, number, parent)
        ids = "\n".join(filter(None, [name, caller.name, turn.id, turn.user or user])).casefold()
        texts = f"{ids}\n{searchable(shown)}", json.dumps(shown, ensure_ascii=False)
        self._db.execute("INSERT INTO texts VALUES (?, ?, ?, ?)", (name, number, *texts))
        is_open = conversation.is_open(turn.id)
        why_not = why_untrained(turn) if is_open else "its session had ended"
        row = name, number, turn.user, is_open, why_not
        self._db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, NULL, NULL, ?)", row)

    def _note_closing(self, conversation: Conversation, episode: ClosedTurns, first: int) -> None:
        returns, closing = compute_returns(episode.nodes, episode.ratings, 1), episode.closing
        failure = None if episode.ratings else "the session ended, and no reward came"
        if closing.reason:
            failure = ": ".join(filter(None, [closing.reason, closing.detail]))
        for number in range(first, conversation.closed_turns):
            why_not = failure or why_left_out(conversation.nodes[number], episode, returns)
            changes = "open = 0, sent_as = ?, why_not = ?"
            self._update(conversation.id, number, changes, episode.group, why_not)

    def _update(self, name: str, number: int, changes: str, *values: object) -> None:
        query = f"UPDATE turns SET {changes} WHERE conversation = ? AND number = ?"
        self._db.execute(query, (*values, name, number))

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()


def _without_content(turn: Turn) -> Turn:
    """Keeps one token of a reply, by which the store's users tell whether it was sampled."""
    kept = [each for each in turn.segments if each.sampled][:1] or turn.segments[:1]
    segments = [each.part(0, 1).model_copy(deep=True) for each in kept]
    return turn.model_copy(
        update={"messages": [], "reply": {}, "tools": None, "segments": segments}
    )
