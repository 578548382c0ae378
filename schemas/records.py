"""The records of `tasks`, `weights`, `drops`, `metrics` and `control`. None holds tokens."""

from typing import Any, Literal

from pydantic import Field

from rollstream.schemas.base import Count, Finite, GroupRecord, Id, Part, Record, Shortened
from rollstream.schemas.rollouts import GroupSize, RoleName

LOST = "lost"
"""The reason of a group that is dropped because the log has lost its tail."""
_SETS_IN_A_SUMMARY = 32


class Task(Part):
    """One row of the user's data."""

    row: dict[str, Any]
    source: str
    """Where the row came from, such as `train.jsonl:12`, for messages."""
    dataset: str | None = None
    """Its set's name in `data.mix` or `data.eval`."""


class TaskChoice(Part):
    """Which task was selected for a ticket."""

    draw: Count
    """Its place in the data's order."""
    pool: int
    """In an endless set its level. For a row, its last groups in a row without signal: so many
    solved ones, or if it is negative, unsolved ones."""
    chance: Finite
    """That it would be taken."""


class PassedOver(Part):
    """Draws that got no ticket."""

    count: Count
    reward: Finite
    """The mean that they would have earned, judging by those like them that were taken."""


class HistoryPage(Part):
    """A ticket's share of the numbers that task selection remembers."""

    since: Count
    """The tickets whose `next_number` is at least this hold them all."""
    round_began: Count
    """The `next_number` of the latest ticket with page 0."""
    page: Count
    cells: str
    """Base64 of zlib of the page's little-endian float32."""
    changed: list[Count]
    """The cells, of any page, that have changed since the ticket before."""
    values: list[Finite]


class SelectionState(Part):
    setup: str
    """A digest of the data and the settings, with which the history begins anew."""
    first: Count
    """The ticket with which it began."""
    next_draw: Count
    history: HistoryPage


class OpenTicket(Part):
    number: Count
    partition: Count
    deadline: Finite
    choice: TaskChoice | None = None
    """Unset, its task is the draw with the ticket's number."""


class DispatcherState(Part):
    """All that a new dispatcher needs, as it stood when a ticket was issued."""

    clock: Finite
    """Seconds that a dispatcher has been up in this run. Deadlines are on this clock."""
    open: list[OpenTicket]
    weights_offset: Count
    drops_offsets: list[Count]
    issued: Count | None = None
    """How many tickets there have been. Unset, this one is the latest."""
    closed_ahead: list[Count] | None = None
    """Numbers still to come that are closed already, since `tasks` has lost their tickets."""
    selection: SelectionState | None = None


class Ticket(GroupRecord):
    type: Literal["ticket"] = "ticket"
    number: Count
    task: Task
    group_size: GroupSize
    min_version: Count
    deadline: Finite
    trajectories_offset: Count
    """No rollout of this ticket lies before this offset of the group's partition."""
    passed_over: PassedOver | None = None
    """Those between the ticket before and this one."""
    dispatcher: DispatcherState

    @property
    def next_number(self) -> int:
        return self.dispatcher.issued or self.number + 1


class Span(Part):
    """Where a record lies. One that travels in parts covers several offsets."""

    partition: Count
    first: Count
    last: Count


class Checkpoint(Part):
    version: Count
    uri: str


class TrainerState(Part):
    """Where a new trainer goes on reading `samples`, and what it must not train again."""

    offsets: list[Count]
    """Each partition's lowest offset that is neither trained nor dropped."""
    read_to: list[Count]
    """How far each partition had been read. Trained groups may lie anywhere below."""
    floor: Count
    trained: list[Id]


class LoneReward(Part):
    """One of the ratings that a baseline is made of."""

    number: Count
    value: Finite
    rater: Count | None = None
    """A 16-bit hash."""


class Baseline(Part):
    """A running mean of the rewards of rollouts that have no group to be compared with."""

    weight: Finite = 0.0
    mean: Finite = 0.0
    variance: Finite = 0.0
    recent: list[LoneReward] | None = None
    """The ratings that it is made of. The first release stored the moments alone."""
    roles: "dict[RoleName, Baseline] | None" = None
    """Each named role's own."""


class Progress(Part):
    """How far a run is, in steps."""

    done: Count
    total: Count


class VersionRange(Part):
    first: Count
    last: Count

    def __contains__(self, version: int) -> bool:
        return self.first <= version <= self.last

    def __str__(self) -> str:
        one = self.first == self.last
        return f"version {self.first}" if one else f"versions {self.first} to {self.last}"


class StoredVersion(Record):
    version: Count
    uri: str
    checksum: str

    def headers(self) -> dict[str, str]:
        return super().headers() | {"version": str(self.version)}


class ShareSource(Part):
    """Where a trainer rank serves its share of a version."""

    host: Id
    port: Count
    size: Count
    """Of the share, in bytes."""


class Offer(Part):
    """How to get a version from the trainer's memory, until the next but one is written."""

    key: Id = Field(repr=False)
    """It is of use only while that trainer lives."""
    ranks: list[ShareSource]


class Weights(StoredVersion):
    """The commit of one step."""

    type: Literal["weights"] = "weights"
    groups: list[Id]
    rewards: list[Finite] | None = None
    """Each group's mean."""
    spans: list[Span]
    """Each group's place on `samples`, from which the step can be trained again."""
    checkpoint: Checkpoint | None = None
    """The newest optimizer checkpoint at or below this version."""
    recipe_offset: Count
    """Where on `control` the recipe lies that this step was trained with."""
    trainer: TrainerState
    metrics: dict[str, Finite]
    baseline: Baseline | None = None
    """What this step's lone rollouts were compared with."""
    restores: Count | None = None
    """Set if this is no step, but a rollback to that version's bytes."""
    rollbacks: Count
    """How many of the rollbacks on `control` have been carried out."""
    lr_share: Finite
    """What the schedule made of `train.lr` in this step."""
    course: Progress | None = None
    """This step's place in the schedule."""
    lost: list[VersionRange] | None = None
    """The numbers that the run has passed over, because the log lost their events."""
    offer: Offer | None = None

    @property
    def follows_loss(self) -> bool:
        """Whether this is no step, but the state from which the run went on after a loss."""
        return any(self.version - 1 in each for each in self.lost or ())


class SavedCheckpoint(Record):
    """A checkpoint that was saved at a stop, after its version's commit."""

    type: Literal["checkpoint"] = "checkpoint"
    checkpoint: Checkpoint
    weights: str
    """The URI of that version."""


class Promotion(StoredVersion):
    """From now on, gateways that serve only promoted versions serve this one."""

    type: Literal["promotion"] = "promotion"
    reward: Finite | None = None
    """On `data.eval`. Unset for a version that was promoted by hand."""


class Rollback(StoredVersion):
    """Promotes an earlier version, and has the trainer go on from its bytes."""

    type: Literal["rollback"] = "rollback"


class Estimate(Part):
    """A mean, and its 95% interval."""

    mean: Finite
    low: Finite
    high: Finite

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"


Figure = Literal["reward", "loss"]


def gain(figure: Figure, change: float) -> float:
    """The change of a figure, signed so that more is better."""
    return change if figure == "reward" else -change


class Comparison(Part):
    """A version against an earlier one, on the rows that both have scored."""

    rows: Count
    fixed: Count
    """Rows that pass now, and did not before. `broken` is the reverse."""
    broken: Count
    better: Count
    """Rows whose figure improved without that. `worse` is the reverse."""
    worse: Count
    unchanged: Count
    difference: Estimate
    """The change of the mean, with a paired interval."""
    sets: "dict[str, Comparison] | None" = None

    def summary(self, figure: Figure) -> str:
        counts = f"{self.fixed:,} fixed, {self.broken:,} broken"
        if self.better or self.worse:
            counts += f", {self.better:,} better, {self.worse:,} worse"
        change = self.difference
        return f"{counts}, {figure} {change.mean:+.3f} ({change.low:+.3f} to {change.high:+.3f})"


class LoggedRows(Part):
    """Where an evaluation's records lie on `held_out`."""

    id: str
    rows: Span
    scores: Span


class RepeatedReply(Part):
    """The reply that most held-out rows got."""

    rows: Count
    passed: Count
    text: str | None = None
    """Its beginning. Unset online, where a model may repeat what users have said."""


class Evaluation(Record):
    """How a version did on the held-out data."""

    type: Literal["evaluation"] = "evaluation"
    version: Count
    metrics: dict[str, Estimate]
    """Over all rows, and as `NAME/SET` over each set's."""
    rows: Count
    left_out: dict[str, Count] = {}
    """By reason, the rows that are not among `rows`."""
    sets: dict[str, Count] = {}
    """How many of `rows` each named set has."""
    setup: str = ""
    """A digest of the data and the settings. Evaluations are comparable only if it is equal."""
    against_base: Comparison | None = None
    best_version: Count | None = None
    """The best one up to this evaluation, counting version 0."""
    commonest_reply: RepeatedReply | None = None
    logged: LoggedRows | None = None
    uri: str | None = None
    checksum: str | None = None
    """Set for the best of the trained versions so far, which is kept there."""
    caveat: str | None = None
    """Why the figures cannot be set beside a benchmark's published ones."""

    @property
    def figure(self) -> Figure:
        """The metric by which versions are ranked and compared."""
        return "reward" if "reward" in self.metrics else "loss"

    @property
    def score(self) -> Estimate:
        return self.metrics[self.figure]

    def overall(self) -> dict[str, Estimate]:
        """The figures that belong to no set."""
        return {key: e for key, e in self.metrics.items() if key.partition("/")[2] not in self.sets}

    def of_set(self, name: str) -> dict[str, Estimate]:
        parts = ((key.partition("/"), each) for key, each in self.metrics.items())
        return {metric: each for (metric, _, rest), each in parts if rest == name}

    def headline(self) -> str:
        left_out = ", ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())
        rows = f"{self.rows:,} held-out rows" + (f" (left out: {left_out})" if left_out else "")
        return f"version {self.version} on {rows}" + (f" ({self.caveat})" if self.caveat else "")

    def summary(self) -> str:
        """A line for all rows, and one for each set."""
        line = f"{self.headline()}: {self._figures(self.overall(), self.against_base)}"
        if self.best_version == self.version:
            line += ", the best so far"
        elif self.best_version is not None:
            line += f"; the best is version {self.best_version}"
        lines, paired = [line], (self.against_base and self.against_base.sets) or {}
        for name, rows in list(self.sets.items())[:_SETS_IN_A_SUMMARY]:
            figures = self._figures(self.of_set(name), paired.get(name))
            size = f"{rows:,} row{'s' * (rows != 1)}"
            lines.append(f"  {name}, {size}: {figures or 'all were left out'}")
        if (more := len(self.sets) - _SETS_IN_A_SUMMARY) > 0:
            lines.append(f"  and {more} more sets")
        return "\n".join(lines)

    def _figures(self, metrics: dict[str, Estimate], paired: Comparison | None) -> str:
        main: list[str] = [name for name in ("reward", "loss", "accuracy") if name in metrics]
        main += [name for name in metrics if name.startswith("pass")][-2:]
        main += [name for name in metrics if name.startswith("reward/")]
        figures = ", ".join(f"{name} {metrics[name]}" for name in main)
        return figures + (f"; against version 0: {paired.summary(self.figure)}" if paired else "")


class Extent(Record):
    """Where `train.epochs` ends the run."""

    type: Literal["extent"] = "extent"
    tickets: Count
    remaining: list[Id] | None = None
    """Once the last ticket is issued: those that were still open. No other sample will come."""


class Erasure(Record):
    """Written before records are deleted on purpose, so that readers may pass over the gap."""

    type: Literal["erasure"] = "erasure"
    groups: list[Id] = []
    """They must not be trained on."""
    below: dict[str, list[Count]] = {}
    """By topic, each partition's first offset that stays."""


class LogLoss(Record):
    """The log had lost its tail. An erasure follows once the repair is complete."""

    type: Literal["loss"] = "loss"
    message: str
    versions: VersionRange | None = None
    """Their events are gone, and their numbers are not used again."""


class Drop(Record):
    """Something left the flow. Only a drop whose scope is `group` closes a group."""

    type: Literal["drop"] = "drop"
    group: Shortened
    scope: Literal["group", "rollout", "record"] = "group"
    stage: str
    reason: str
    detail: Shortened = ""
    reward: Finite | None = None
    """The mean reward of a dropped group's finished rollouts."""
    span: Span | None = None
    """Where a rejected record or failed rollout lies, on the topic that the stage reads."""

    def key(self) -> str:
        return self.group

    def headers(self) -> dict[str, str]:
        return super().headers() | {"reason": self.reason}


class Metric(Record):
    type: Literal["metric"] = "metric"
    role: str
    name: str
    """`heartbeat`, `notice`, or the thing measured, such as `group` or `step`."""
    values: dict[str, Finite] = {}
    message: str = ""
    process: str = ""
    """`HOST:PID` of the writer of a heartbeat, a `ready` or a notice."""

    def key(self) -> str:
        return self.role


class Origin(Part):
    """Where a fork left its parent. Versions that its trajectories name are the parent's."""

    run: str
    version: Count


class Start(Record):
    """The resolved recipe, written whenever a run starts with a new one."""

    type: Literal["start"] = "start"
    recipe: dict[str, Any]
    rollstream: str
    origin: Origin | None = None


class Inputs(Record):
    """Fingerprints of what the recipe's paths led to, written when one is new or has changed."""

    type: Literal["inputs"] = "inputs"
    fingerprints: dict[str, str]


class Outcomes(Part):
    """How groups, rollouts and records ended. The last three are by reason."""

    trained: int = 0
    trained_twice: int = 0
    dropped: dict[str, int] = {}
    failed_rollouts: dict[str, int] = {}
    rejected_records: dict[str, int] = {}


class Deleted(Part):
    """What the ledger must know of the records that retention has deleted."""

    outcomes: Outcomes = Outcomes()
    weights_below: Count = 0
    drops_below: Count = 0
    floor: Count = 0


class Bookmark(Part):
    """A moment of the run, up to which the log is deleted when it next outgrows its limit."""

    time: Finite
    checkpoint: Checkpoint | None = None


class RetentionState(Record):
    """Written before anything is deleted. The newest one holds."""

    type: Literal["retention"] = "retention"
    replay_from: Checkpoint | None = None
    """Kept so that every step still on the log can be replayed. Unset, that is version 0."""
    bookmark: Bookmark | None = None
    deleted: Deleted = Deleted()


class Stop(Record):
    """The run is over, and every role exits."""

    type: Literal["stop"] = "stop"
    outcome: Literal["done", "solved", "failed"]
    message: str


class Crash(Record):
    """A role's process has ended unasked. Its supervisor writes this, without the run's secrets."""

    type: Literal["crash"] = "crash"
    role: Shortened
    cause: Shortened
    trace: Shortened = ""
    """The end of its traceback, if it left one."""


class Ending(Record):
    """Training is over. The evaluator measures the last version, and then writes the stop."""

    type: Literal["ending"] = "ending"
    stop: Stop


class Snapshot(Part):
    """A stage's place in one partition, as its changelog holds it."""

    format: Literal[1] = 1
    position: Count = 0
    reread_from: Count = 0
    """The first offset of the oldest group that was still open."""
    floor: Count = 0
    written: dict[str, Count] = {}
    """By `TOPIC/PARTITION`, where the stage's outputs end."""
