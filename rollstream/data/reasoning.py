"""Finds a reply's reasoning in a column beside it."""

from rollstream.data.columns import Row, how_to_hide, unmapped
from rollstream.data.examples import Dialogue, Example, PlainText
from rollstream.data.messages import REASONING
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings

_COLUMNS = (*REASONING, "thoughts", "cot", "complex_cot", "chain_of_thought", "reasoning_trace")
# Some sets note in such a column whether, or how hard, the model reasoned.
_MODES = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}


def add_reasoning(example: Example, row: Row, settings: DataSettings, side: str = "") -> None:
    """To the last reply. A pair's is in `chosen_reasoning`: its `reasoning` may be a judge's."""
    names = [f"{side}_{name}" for name in _COLUMNS] if side else _COLUMNS
    for column in unmapped(row, settings, names).values():
        steps = row[column] if isinstance(row[column], list) else [row[column]]
        if isinstance(row[column], int | float) or str(row[column]).strip().lower() in _MODES:
            continue
        if not all(isinstance(each, str) for each in steps):
            raise InputError(f"the field {column!r} must be text, or else {how_to_hide(column)}")
        text = "\n".join(steps).strip()
        if isinstance(example, Dialogue):
            reply = example.messages[-1]
            if text not in reply["content"] and "</think>" not in reply["content"]:
                bare = text.removeprefix("<think>").removesuffix("</think>").strip()
                reply.setdefault("reasoning_content", bare)
        elif isinstance(example, PlainText) and example.prompt and text not in example.completion:
            raise InputError(
                f"plain text has no place for the reasoning in {column!r}: put it into the reply, "
                f"or {how_to_hide(column)}"
            )
