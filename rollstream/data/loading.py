"""Loads the tasks that a recipe names, and checks every row before the run starts."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from rollstream.data import limits
from rollstream.data.agent_rows import AgentRows, agent_rows
from rollstream.data.columns import Columns, Row, require
from rollstream.data.examples import UnfitRow
from rollstream.data.files import read_rows
from rollstream.data.folders import files_of
from rollstream.data.hub import read_hub_rows
from rollstream.data.images import FIELD, require_places, with_checked_images
from rollstream.data.layouts import demonstration_in, preference_in
from rollstream.data.order import fixed_choice
from rollstream.data.prompts import prompt_in
from rollstream.data.splits import Split
from rollstream.data.spool import Spool, encode_row
from rollstream.data.tasks import Tasks, TaskSet
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_data import DataSettings
from rollstream.schemas.user_input import one_line

Reading = Callable[[Row, DataSettings], object] | AgentRows | None
"""What the run will do with each row. An agent is handed the row whole."""


def training_tasks(recipe: Recipe) -> Tasks:
    return (
        _training(recipe.data, _reading(recipe), recipe.model.images)
        if recipe.data.has_tasks
        else Tasks()
    )


def evaluation_tasks(recipe: Recipe) -> Tasks:
    data, reading = recipe.data, _reading(recipe)
    sets = _sets(data, reading, recipe.model.images, held_out=not data.holdout)
    if data.holdout:
        sets = _hold_out(sets, data)[1]
    if sets and recipe.eval.max_rows:
        sizes = {each.name: len(each) for each in sets}
        sets = list(map(TaskSet.only, sets, fixed_choice("eval", sizes, recipe.eval.max_rows)))
    return Tasks(sets)


def load_tasks(settings: DataSettings, *, prompted: bool = True) -> Tasks:
    """The training tasks, as prompts for RL or else as they are."""
    if not settings.has_tasks:
        raise InputError("data.train is not set, so there are no tasks")
    return _training(settings, prompt_in if prompted else None)


def _reading(recipe: Recipe) -> Reading:
    if recipe.offline:
        return preference_in if recipe.on_pairs else demonstration_in
    return agent_rows(recipe) if recipe.agent else prompt_in


def _training(data: DataSettings, reading: Reading, images: bool = False) -> Tasks:
    sets = _sets(data, reading, images, held_out=False)
    if data.holdout:
        sets = _hold_out(sets, data)[0]
    return Tasks(sets, [data.mix[name].weight for name in sorted(data.mix)])


def _hold_out(sets: list[TaskSet], data: DataSettings) -> tuple[list[TaskSet], list[TaskSet]]:
    """The rows that train, and those that do not."""
    count, sizes = data.holdout or 0, {each.name: len(each) for each in sets}
    if count > (total := sum(sizes.values())) - len(sets):
        raise InputError(
            f"data.holdout ({count:,}) leaves too little to train on: "
            f"{data.name} has {total:,} rows. Lower it, or unset it with data.holdout=null"
        )
    marks = fixed_choice("holdout", sizes, count, leave_one=True)
    rest = [each.only(~held) for each, held in zip(sets, marks, strict=True)]
    return rest, list(map(TaskSet.only, sets, marks))


def _sets(data: DataSettings, reading: Reading, images: bool, *, held_out: bool) -> list[TaskSet]:
    # By name, so that the order in which the recipe lists them changes nothing.
    names: list[str | None] = [*sorted(data.mix)] or [None]
    sets = []
    for name in names:
        settings = data.of_set(name)
        if path := settings.eval if held_out else settings.train:
            split = Split(settings.eval_split if held_out else settings.split, held_out)
            sets.append(TaskSet(name, _checked(path, split, settings, reading, name, images)))
    return sets


def _checked(
    path: str,
    split: Split,
    settings: DataSettings,
    reading: Reading,
    dataset: str | None,
    images: bool,
) -> Spool:
    for_agent = reading if isinstance(reading, AgentRows) else None
    reading = None if isinstance(reading, AgentRows) else reading
    prepare = for_agent.of_file(Path(path), split, settings) if for_agent else None
    has_replies = reading in (demonstration_in, preference_in)
    columns = Columns(settings, by_layout=reading is not None, has_replies=has_replies)
    spool, folder = Spool(), Path(path) if os.path.isdir(path) else Path(path).parent
    # The sets of a mix are often each a train.jsonl.
    label = f"{dataset}/" if dataset else ""
    for row, source in _read(path, split, settings.subset, columns, label):
        try:
            if not isinstance(row, dict):
                raise InputError(f"a row must be a JSON object, not {one_line(row, 60)}")
            row = columns.named(row)
            if prepare and (row := prepare(row)) is None:
                continue
            if images:
                row = with_checked_images(row, folder)
            encoded = encode_row(row)
            for field in settings.fields:
                require(row, field, "data.fields")
            if reading:
                with suppress(UnfitRow):
                    read = reading(row, settings)
                    if images and isinstance(read, list):
                        require_places(read, len(row[FIELD]))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        spool.append(encoded, source)
        if spool.size > limits.MAX_DATA_BYTES:
            raise InputError(f"{path}: {limits.DATA_TOO_LARGE}")
        if len(spool) > limits.MAX_ROWS:
            raise InputError(f"{path} has more than {limits.MAX_ROWS:,} rows")
    if not spool:
        of_split = f" in the split {split.name!r}" if prepare and split.name else ""
        raise InputError(f"{path} has no rows{of_split}")
    spool.flush()
    return spool


def _read(
    name: str, split: Split, subset: str | None, columns: Columns, label: str
) -> Iterator[tuple[object, str]]:
    path = Path(name)
    if os.path.isdir(path):
        files = {each: path / each for each in files_of(path, split)}
    elif os.path.exists(path) or path.is_absolute():
        files = {path.name: path}
    else:
        yield from read_hub_rows(name, subset, split)
        return
    if sum(map(os.path.getsize, filter(os.path.isfile, files.values()))) > limits.MAX_DATA_BYTES:
        raise InputError(f"{name}: {limits.DATA_TOO_LARGE}")
    for each, file in files.items():
        yield from read_rows(file, one_line(label + each), columns)
