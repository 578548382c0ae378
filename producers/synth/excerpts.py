"""The part of an environment's state that a task's writer gets to see."""

import json
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

MAX_CHARS = 6000
_FEW = 8
"""A collection with more entries is taken for a table of records."""


def excerpt(state: Any, seed: str) -> Any:
    """A record of each table, and those that they name, such as a user's orders."""
    if _size(state) <= MAX_CHARS // 4:
        return state
    draw = random.Random(seed)
    if not isinstance(state, dict) or len(state) > _FEW:
        return _cut(_sample(state, draw))
    shown = {name: _cut(_sample(table, draw)) for name, table in state.items()}
    tables = {name: table for name, table in state.items() if isinstance(table, dict)}
    named = deque(leaves(list(shown.values())[::-1]))
    while named:
        key = named.popleft()
        for name, table in tables.items():
            is_new = key in table and isinstance(shown[name], dict) and key not in shown[name]
            if is_new and _size(shown) + _size(table[key]) <= MAX_CHARS:
                shown[name][key] = table[key]
                named.extend(leaves(table[key]))
    return shown


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def _sample(table: Any, draw: random.Random) -> Any:
    if not isinstance(table, dict | list) or len(table) <= _FEW:
        return table
    if isinstance(table, list):
        return [draw.choice(table)]
    key = draw.choice(list(table))
    return {key: table[key]}


def _cut(value: Any) -> Any:
    return value if _size(value) <= MAX_CHARS else json.dumps(value)[:MAX_CHARS] + "..."


def _size(value: Any) -> int:
    return len(json.dumps(value))
