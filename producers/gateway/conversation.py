"""One conversation as the log has it so far, and what is next due for it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rollstream.producers.recorder.lost_replies import lost_replies
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.base import MAX_TRAJECTORY_TOKENS, ticket_number
from rollstream.schemas.conversations import Attempt, Caller, Milestone, Rating, Session, Slot
from rollstream.schemas.recipe.agents import GatewaySettings

MAX_TURNS = 4096
# A task's session is held this long after it is sent, to tell a late rating why it is refused.
_TASK_MEMORY_SECONDS = 60
# What an agent that was refused further calls may come to.
_ENDS_OF_A_LOOP = (None, "agent_error", "abandoned", "expired")

Step = Literal["end", "close", "send", "release"]


@dataclass(frozen=True)
class ClosedTurns:
    """Turns that were closed together, and so make one trajectory."""

    group: str
    nodes: list[Node]
    ratings: dict[str, Rating]
    closing: Milestone
    lost: dict[str, str] = field(default_factory=dict)
    """By turn, why its reply is taken for lost. `nodes` has such a turn only for its rating."""
    unscored: bool = False
    """It ran into the limit on calls, and its rating of 0 only stands in for one."""


@dataclass(eq=False)
class Conversation:
    id: str
    caller: Caller
    first_offset: int
    began: float
    partition: int = 0
    """Of `turns`. All of its records lie there."""
    session: Session | None = None
    nodes: list[Node] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)
    """Each turn's index, by its id."""
    ratings: dict[str, Rating] = field(default_factory=dict)
    """Of the turns that are still open."""
    all_ratings: dict[str, Rating] = field(default_factory=dict)
    rated_at: dict[str, float] = field(default_factory=dict)
    """By turn, the time of the newest rating that counted."""
    held: set[str] = field(default_factory=set)
    """The turns whose replies came back in a history."""
    attempts: set[str] = field(default_factory=set)
    """The ids of the calls that were recorded."""
    undelivered: dict[str, Attempt] = field(default_factory=dict)
    limited_at: float | None = None
    """When a call was first over `agent.max_calls`."""
    overflowed: bool = False
    """Its newest call did not fit the context."""
    calls_seen: int = 0
    """With those under way or refused. Only this gateway knows it."""
    unrecorded: str | None = None
    """Why the session's latest unrecorded turn was not recorded."""
    last_episode: ClosedTurns | None = None
    closed_turns: int = 0
    episodes: int = 0
    unsent: dict[str | None, ClosedTurns] = field(default_factory=dict)
    """By the turn that their closing names."""
    ended: bool = False
    forgotten: bool = False
    active: float = 0.0
    writer: str = ""
    tokens: int = 0
    size: int = 0
    """An estimate of the bytes that it takes in memory."""

    @property
    def slot(self) -> Slot | None:
        return self.session.slot if self.session else None

    @property
    def last_used(self) -> float:
        return self.nodes[-1].turn.time if self.nodes else self.began

    @property
    def labels(self) -> dict[str, Any]:
        newest = self.nodes[-1].turn.user if self.nodes else None
        return {"name": self.caller.name, "user": self.caller.user or newest}

    @property
    def is_task(self) -> bool:
        return self.slot is not None and ticket_number(self.slot.group) is not None

    @property
    def next_group(self) -> str:
        if self.slot:
            return self.slot.group
        return f"{self.id}-{self.episodes + 1}" if self.episodes else self.id

    @property
    def full(self) -> bool:
        return len(self.nodes) >= MAX_TURNS or self.tokens >= MAX_TRAJECTORY_TOKENS

    @property
    def latest(self) -> Node:
        """The last open turn that reached the agent: a lost reply may end after its retry."""
        lost = self.lost_replies()
        received = (n for n in reversed(self.nodes[self.closed_turns :]) if n.turn.id not in lost)
        return next(received, self.nodes[-1])

    def lost_replies(self) -> dict[str, str]:
        """By turn, why its reply is taken for lost."""
        turns = (node.turn for node in self.nodes)
        return lost_replies(turns, self.undelivered.values(), self.held, self.all_ratings)

    @property
    def reached_a_limit(self) -> bool:
        return self.limited_at is not None or self.overflowed

    def is_open(self, turn: str) -> bool:
        """Whether a rating of this turn still counts."""
        over = self.session is not None and self.episodes > 0
        return self.places.get(turn, -1) >= self.closed_turns and not over

    def last_to_close(self) -> str | None:
        """The turn up to which the conversation closes."""
        # A session closes whole. Otherwise, turns after the last rated one await their own.
        if self.session:
            return self.nodes[-1].turn.id if self.nodes else None
        return max(self.ratings, key=self.places.__getitem__)

    def end(self, ending: Milestone) -> None:
        if self.session and not self.ended:
            self.ended = True
            if self.ratings or ending.reason or not self.nodes:
                self.close(ending.model_copy(update={"turn": self.last_to_close()}))

    def close(self, closing: Milestone) -> None:
        if closing.turn is not None and not self.is_open(closing.turn):
            return
        end = 0 if closing.turn is None else self.places[closing.turn] + 1
        nodes = self.nodes[self.closed_turns : end]
        rated = [node.turn.id for node in nodes if node.turn.id in self.ratings]
        ratings = {turn: self.ratings.pop(turn) for turn in rated}
        all_lost, unscored = self.lost_replies(), False
        lost = {n.turn.id: all_lost[n.turn.id] for n in nodes if n.turn.id in all_lost}
        nodes = [node for node in nodes if node.turn.id not in lost or node.turn.id in ratings]
        if self.reached_a_limit and nodes and closing.reason in _ENDS_OF_A_LOOP:
            # The loop is the policy's doing, so it is trained, and is no failure.
            closing, unscored = closing.model_copy(update={"reason": None}), not ratings
            last = nodes[-1].turn.id
            ratings = ratings or {last: Rating(conversation=self.id, turn=last, reward=0.0)}
        episode = ClosedTurns(self.next_group, nodes, ratings, closing, lost, unscored)
        self.unsent[closing.turn] = self.last_episode = episode
        self.closed_turns, self.episodes = end, self.episodes + 1

    def due(self, settings: GatewaySettings) -> tuple[float, Step]:
        if self.unsent:
            return min(episode.closing.time for episode in self.unsent.values()), "send"
        session = self.session
        if session and not self.ended:
            return self.active + session.timeout, "end"
        if session and self.episodes:
            memory = _TASK_MEMORY_SECONDS if self.is_task else settings.rating_window
            return self.active + memory, "release"
        if self.ratings:
            return max(rating.time for rating in self.ratings.values()) + settings.settle, "close"
        if session and self.slot:  # its group must not wait for a whole window
            return self.active + session.timeout, "close"
        return self.active + settings.rating_window, "release"
