"""The tables of the index, and the limits of what it holds."""

MAX_RECORDS = 8192
"""Of one group. The grouper takes half as many."""
NO_KEY = "(no key)"
"""Stands for the group of a record that names none."""

TABLES = """
PRAGMA journal_mode = OFF;

-- `time` is unset while there is nothing to show. `task` and `source` come from the ticket.
CREATE TABLE groups (
    name TEXT PRIMARY KEY, folded TEXT, time REAL, task TEXT, source TEXT,
    ticket_version INTEGER, ticket_size INTEGER,
    outcome TEXT DEFAULT 'open', stage TEXT, trained_in INTEGER, step_offset INTEGER,
    version INTEGER, last_version INTEGER, rollouts INTEGER DEFAULT 0, failed INTEGER DEFAULT 0,
    reward REAL, lowest REAL, highest REAL, tokens INTEGER, cut INTEGER, closed INTEGER DEFAULT 0,
    rewards TEXT, detail TEXT DEFAULT '', folded_detail TEXT DEFAULT ''
);
CREATE INDEX groups_by_time ON groups (time);
CREATE INDEX groups_by_outcome ON groups (outcome, time);

-- What lies on `trajectories`, repeats included. The columns after `name` are a `Noted`.
CREATE TABLE records (
    name TEXT, first INTEGER, last INTEGER, time REAL, type TEXT, rollout TEXT, slot INTEGER,
    size INTEGER, reward REAL, version INTEGER, last_version INTEGER, sampled INTEGER,
    tokens INTEGER, cut INTEGER, unscored INTEGER, least REAL, penalty REAL, roles TEXT,
    PRIMARY KEY (name, first)
) WITHOUT ROWID;

-- Failed rollouts and records that were passed over. Without a span, the place is -1.
CREATE TABLE drops (
    name TEXT, scope TEXT, stage TEXT, reason TEXT, partition INTEGER, first INTEGER,
    folded TEXT, detail TEXT, UNIQUE (name, scope, stage, reason, partition, first)
);
CREATE INDEX drops_by_reason ON drops (reason, name);

CREATE TABLE tasks (
    id TEXT PRIMARY KEY, set_name TEXT, source TEXT, ticket INTEGER, title TEXT
) WITHOUT ROWID;
-- Each on its own, so that a search reads no rows and a sort no text.
CREATE TABLE task_search (id TEXT PRIMARY KEY, folded TEXT);
CREATE TABLE task_rows (id TEXT PRIMARY KEY, row TEXT);

-- One for each closed group that has a task, with the role '', and one for each of its roles.
CREATE TABLE scores (
    role TEXT, task TEXT, version INTEGER, name TEXT,
    rollouts INTEGER, passed INTEGER, failed INTEGER, reward_sum REAL,
    PRIMARY KEY (role, task, version, name)
) WITHOUT ROWID;
CREATE INDEX scores_by_group ON scores (name);

-- The sums of `scores`. Those of `changed_tasks` are worked out again at the next question.
CREATE TABLE changed_tasks (role TEXT, task TEXT, PRIMARY KEY (role, task)) WITHOUT ROWID;
CREATE TABLE totals (
    role TEXT, task TEXT, status TEXT, groups INTEGER, rollouts INTEGER, passed INTEGER,
    failed INTEGER, pass_rate REAL, reward REAL, first_version INTEGER, last_version INTEGER,
    first_rate REAL, last_rate REAL, change REAL, PRIMARY KEY (role, task)
) WITHOUT ROWID;
"""
