"""Questions to the index about groups. Each function is a query for `GroupIndex.ask`."""

from collections import Counter
from collections.abc import Sequence
from sqlite3 import Connection, Row
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rollstream.runs.drop_reasons import meaning_of
from rollstream.runs.task_text import fold
from rollstream.schemas.errors import InputError

PAGE = 30
MAX_SEARCH_CHARS = 2000
MAX_REASONS = 100
MAX_DROPS = 50
"""Of one group, so many failed rollouts and records that were passed over are shown."""

Version = Annotated[int, Field(ge=0, lt=2**63)]
_Sort = Literal[
    "time", "version", "reward", "lowest", "highest", "tokens",
    "-time", "-version", "-reward", "-lowest", "-highest", "-tokens",
]  # fmt: skip
_SHOWN = (
    "name, time, task, g.source, set_name, title, outcome, stage, detail, trained_in, step_offset, "
    "version, last_version, rollouts, failed, reward, lowest, highest, tokens, cut, closed"
)
_WITH_TASK = "groups AS g LEFT JOIN tasks ON tasks.id = g.task"
_CONDITIONS = {
    "from_version": "last_version >= :from_version",
    "to_version": "version <= :to_version",
    "min_reward": "highest >= :min_reward",
    "max_reward": "lowest <= :max_reward",
    "outcome": """(outcome = :outcome AND (outcome != 'open' OR rollouts OR task IS NOT NULL)
        OR name IN (SELECT name FROM drops WHERE reason = :outcome))""",
    "search": """(instr(folded, :search) OR instr(folded_detail, :search)
        OR task IN (SELECT id FROM task_search WHERE instr(folded, :search))
        OR name IN (SELECT name FROM drops WHERE instr(folded, :search)))""",
}
_ONE_BETWEEN = """EXISTS (
    SELECT 1 FROM json_each(rewards) WHERE value BETWEEN :min_reward AND :max_reward)"""


class GroupQuery(BaseModel):
    """A search for groups. A group fits a range if one of its rollouts does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    from_version: Version | None = None
    to_version: Version | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    outcome: str | None = Field(None, max_length=256)
    """`open`, `trained`, or the reason of a drop of the group, a rollout or a record."""
    search: str = Field("", max_length=MAX_SEARCH_CHARS)
    """Plain text, in the task, its source, the group's name or an error."""
    sort: _Sort = "-time"
    skip: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _ranges_go_up(self) -> Self:
        ranges = {
            "version": (self.from_version, self.to_version),
            "reward": (self.min_reward, self.max_reward),
        }
        for name, (low, high) in ranges.items():
            if low is not None and high is not None and low > high:
                raise InputError(f"no {name} is at least {low:g} and at most {high:g}")
        return self


def order_by(sort: str) -> str:
    """The SQL for a column's name, which a minus reverses. Rows without a value come last."""
    return f"{sort.removeprefix('-')} {'DESC' if sort.startswith('-') else 'ASC'} NULLS LAST"


def find_groups(db: Connection, query: GroupQuery) -> dict[str, Any]:
    """A page of the groups that fit, their `total`, and how many groups each outcome has."""
    values = dict(query) | {"search": fold(query.search) or None, "page": PAGE}
    conditions = [sql for name, sql in _CONDITIONS.items() if values[name] is not None]
    if query.min_reward is not None and query.max_reward is not None:
        conditions.append(_ONE_BETWEEN)
    fitting = f"FROM groups WHERE {' AND '.join(['time IS NOT NULL', *conditions])}"
    order = "time DESC" if query.sort == "-time" else f"{order_by(query.sort)}, time DESC"
    page = f"SELECT name {fitting} ORDER BY {order} LIMIT :page OFFSET :skip"
    names = [row[0] for row in db.execute(page, values)]
    if len(names) == PAGE or (query.skip and not names):
        total = db.execute(f"SELECT count(*) {fitting}", values).fetchone()[0]
    else:
        total = query.skip + len(names)
    groups = [_listed(db, name) for name in names]
    return {"groups": groups, "total": total, "outcomes": _outcomes(db)}


def group_row(db: Connection, name: str) -> dict[str, Any] | None:
    row = db.execute(f"SELECT {_SHOWN} FROM {_WITH_TASK} WHERE name = ?", (name,)).fetchone()
    return dict(row) | _outcome(row) if row else None


def drops_of(db: Connection, name: str) -> list[dict[str, Any]]:
    """The group's failed rollouts and the records that were passed over. Equal ones are joined."""
    rows = db.execute(
        "SELECT scope, stage, reason, detail, count(*) AS count FROM drops WHERE name = ? "
        "GROUP BY scope, stage, reason, detail ORDER BY count DESC, min(rowid) LIMIT ?",
        (name, MAX_DROPS),
    )
    return [dict(row) | {"meaning": meaning_of(row["reason"])} for row in rows]


def outcomes_of(db: Connection, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """What became of those of these groups that the index knows."""
    kept = ("outcome", "detail", "meaning", "trained_in")
    return {
        name: {field: row[field] for field in kept} | {"has_rollouts": bool(row["rollouts"])}
        for name in names
        if (row := group_row(db, name))
    }


def _outcome(row: Row) -> dict[str, Any]:
    # A drop of a record may name a reply or a message's key, which never was a group.
    is_group = row["rollouts"] or row["task"] or row["outcome"] != "open" or row["time"] is None
    meaning = meaning_of(row["outcome"]) if row["stage"] else None
    return {"is_group": bool(is_group), "meaning": meaning}


def _listed(db: Connection, name: str) -> dict[str, Any]:
    return (group_row(db, name) or {}) | {"drops": drops_of(db, name)[:3]}


def _outcomes(db: Connection) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for query in (
        "SELECT outcome, count(*) FROM groups WHERE time IS NOT NULL AND outcome != 'open' "
        "GROUP BY outcome",
        "SELECT 'open', count(*) FROM groups WHERE outcome = 'open' AND time IS NOT NULL "
        "AND (rollouts OR task IS NOT NULL)",
        "SELECT reason, count(DISTINCT name) FROM drops CROSS JOIN groups USING (name) "
        "WHERE outcome != reason GROUP BY reason",
    ):
        counts.update(dict(db.execute(f"{query} ORDER BY 2 DESC LIMIT {MAX_REASONS}").fetchall()))
    return {"trained": 0, "open": 0} | dict(sorted(counts.most_common(MAX_REASONS)))
