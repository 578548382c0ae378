"""Gives a row the column names that the recipe and the layouts ask for."""

from collections.abc import Container
from functools import lru_cache
from typing import Any

from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings

Row = dict[str, Any]

_PROMPTS = {"system", "instruction", "input"}
_REPLIES = {"completion", "response", "output", "chosen", "rejected", "text", "tokenizer"}
_NESTED = {"messages", "conversations", "history", "tools"}
_NESTED |= {"input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask"}
_ANSWERS = {"answer", "final_answer", "correct_answer", "ground_truth", "expected_output"}
_ANSWERS |= {"solution", "target", "label"}
_SYNONYMS = {
    f"{side}_{ending}": side
    for side in ("chosen", "rejected")
    for ending in ("messages", "response")
}


class BlankField(InputError):
    """The row has a field that the recipe asks for, but no value in it."""


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """What is left of a name without its letter case and its kind of spaces."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def listed(row: Row) -> str:
    """Names each column once, as the file spells it."""
    spellings: dict[str, str] = {}
    for name in row:
        spellings.setdefault(folded(name), name)
    return f"its fields: {one_line(', '.join(map(repr, spellings.values()))) or 'none'}"


def unmapped(row: Row, settings: DataSettings, names: Container[str]) -> dict[str, str]:
    """Of the folded `names`, the columns that hold something, each as the row spells it.

    A column that the recipe gives another name, or takes as the prompt, means only that.
    """
    found: dict[str, str] = {}
    for column, value in row.items():
        name = folded(column)
        comes_first = name not in found or column in settings.columns
        if name in names and _is_filled(value) and comes_first:
            found[name] = column
    if found:
        renamed = (old for new, old in settings.columns.items() if folded(new) != folded(old))
        for taken in settings.prompt_field, *renamed:
            found.pop(folded(taken), None)
    return found


def how_to_hide(column: str) -> str:
    return f"set data.columns.unused_{folded(column)}={column} to leave it out"


def _is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


class Columns:
    def __init__(self, settings: DataSettings, *, by_layout: bool, has_replies: bool) -> None:
        """Without `by_layout`, only the names in the recipe matter, as for an agent's rows."""
        self._settings = settings
        self._by_layout = by_layout
        self._has_replies = has_replies
        layouts = {settings.prompt_field, *_PROMPTS, *_REPLIES, *_NESTED}
        self._of_layouts = {folded(name): name for name in layouts} | _SYNONYMS
        self._of_recipe = {folded(name): name for name in settings.fields}
        text = {settings.prompt_field, *_PROMPTS, *(_REPLIES if has_replies else ())} - _NESTED
        mapped = settings.columns
        own = {folded(settings.prompt_field), *self._of_recipe, *map(folded, mapped.values())}
        self.known = own | self._of_layouts.keys() if by_layout or has_replies else own
        """The folded names by which a table's header is found."""
        self.text = {folded(mapped.get(name, name)) for name in text}
        """The folded names of the columns that hold text even where it looks like a number."""
        self.answers = {folded(mapped.get(name, name)) for name in _ANSWERS}
        """The folded names of the columns that hold text even where it looks like a list."""

    def named(self, row: Row) -> Row:
        """Adds names and removes none, so that a reward finds a column under either."""
        row = row | {ours: _follow(row, theirs) for ours, theirs in self._settings.columns.items()}
        wanted = self._of_recipe
        if self._has_replies or (self._by_layout and self._settings.prompt_field not in row):
            wanted = self._of_layouts | wanted
        for name in sorted(row, key=lambda each: folded(each) in _SYNONYMS) if wanted else ():
            if (ours := wanted.get(folded(name))) and ours not in row:
                row[ours] = row[name]
        return row


def require(row: Row, field: str, key: str) -> None:
    if row.get(field) is None:
        what = "has null in the field" if field in row else "has no field"
        raise InputError(f"the row {what} {field!r} ({key}); {listed(row)}")


def _follow(row: Row, path: str) -> Any:
    """The value at a path: `extra_info.answer` is a column of that name, or a field in one."""
    if (whole := _spelling(row, path)) is not None:
        return row[whole]
    value: Any = row
    for step in path.split("."):
        if not isinstance(value, dict) or (name := _spelling(value, step)) is None:
            raise InputError(f"the row has no field {path!r} (data.columns); {listed(row)}")
        value = value[name]
    return value


def _spelling(row: Row, name: str) -> str | None:
    return name if name in row else next((n for n in row if folded(n) == folded(name)), None)
