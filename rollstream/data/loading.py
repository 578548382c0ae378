"""Loads the tasks that a recipe names, and checks every row before the run starts."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from rollstream.data import limits
from rollstream.data.agent_rows import agent_row_check
from rollstream.data.arrow import read_hub_rows
from rollstream.data.code_tests import INTERFACE, missing_interface, scored_by_tests, suite_in
from rollstream.data.columns import BlankField, Columns, Row, require
from rollstream.data.environment_tasks import held_out_seeds, taskset_rows, training_seeds
from rollstream.data.examples import UnfitRow
from rollstream.data.files import read_rows
from rollstream.data.labels import LabelSurvey
from rollstream.data.layouts import demonstration_in, preference_in
from rollstream.data.media import (
    FIELD,
    refuse_media_columns,
    refuse_placeholders,
    require_places,
    with_checked_images,
)
from rollstream.data.prompts import prompt_in, tools_in
from rollstream.data.reasoning_gym.sets import (
    GeneratorSource,
    hold_out,
    is_generated,
    questions_in,
    without_questions,
)
from rollstream.data.splits import Split, base_folder, files_of
from rollstream.data.tasks import Spool, Tasks, TaskSet, encode_row, fixed_choice
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.held_out import MAX_HELD_OUT_ROWS
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.recipe.environments import FROM_ENVIRONMENT
from rollstream.schemas.recipe.generators import Generator, generators_in

_FEW_BLANKS = 3

Sets = Sequence[TaskSet | GeneratorSource]


class RowCheck:
    """Does to a row what the run will do, so that a faulty one is found before the run starts."""

    def __init__(self, recipe: Recipe, name: str | None, path: Path, split: Split) -> None:
        """For the rows at `path`, which are the set of that name."""
        settings, self._has_tests = recipe.data.of_set(name), scored_by_tests(recipe, name)
        read_by_library = bool(recipe.environment and recipe.environment.verifiers)
        self._settings, self._images = settings, recipe.model.images and not read_by_library
        self._folder = base_folder(path)
        self._reading = reading = _reading(recipe)
        self._labels = LabelSurvey(settings)
        self.prepare = None if reading else agent_row_check(recipe, path, split, settings)
        self.columns = Columns(settings, by_layout=reading is not None, has_replies=recipe.offline)

    def encoded(self, given: object) -> bytes | None:
        """The row as tickets carry it, or None for one of another split. Raises InputError."""
        if not isinstance(given, dict):
            raise InputError(f"a row must be a JSON object, not {one_line(given, 60)}")
        named = self.columns.named(given)
        if self._images:
            named = with_checked_images(named, self._folder)
        if (row := self.prepare(named) if self.prepare else named) is None:
            return None
        if self._reading:  # before encoding, which would stop at an image's bytes
            refuse_media_columns(row, self._settings, has_images=bool(self._images and row[FIELD]))
        if self._has_tests:
            row = self._with_checked_tests(row)
        encoded = encode_row(row)
        for field in self._settings.fields:
            if field in row and row[field] is None:
                raise BlankField(f"the row has null in the field {field!r} (data.fields)")
            if field == "label" and not str(row.get(field)).strip():
                raise BlankField("the row has no text in the field 'label' (data.fields)")
            require(row, field, "data.fields")
        if self._reading is prompt_in:
            messages = prompt_in(row, self._settings)
            tools_in(row, self._settings)
            if self._images:
                require_places(messages, len(row[FIELD]))
            else:
                refuse_placeholders(messages)
        elif self._reading:
            unfit = None
            try:
                self._reading(row, self._settings)
            except UnfitRow as error:
                unfit = error
            self._labels.add(row, unfit)
        return encoded

    def _with_checked_tests(self, row: Row) -> Row:
        suite = suite_in(row)
        if self._reading is not prompt_in:
            return row
        prompt = "\n".join(each["content"] for each in prompt_in(row, self._settings))
        ending = missing_interface(row, suite, prompt)
        return row | {INTERFACE: ending} if ending else row


def _reading(recipe: Recipe) -> Callable[[Row, DataSettings], object] | None:
    """The function that reads a row in the run. None for an agent, which gets the row whole."""
    if recipe.offline:
        read = preference_in if recipe.on_pairs else demonstration_in
        return partial(read, images=recipe.model.images)
    return None if recipe.agent else prompt_in


def training_tasks(recipe: Recipe) -> Tasks:
    data = recipe.data
    if not data.has_tasks:
        return Tasks()
    if recipe.plays_seeds:
        return Tasks([training_seeds()])
    given = _sets(recipe, held_out=False)
    held_out: Sets = []
    if data.holdout:
        given, held_out = _hold_out(given, data)
    questions: set[int] = set()
    if any(map(is_generated, given)):  # generators repeat their questions
        questions = questions_in(held_out or _sets(recipe, held_out=True), data)
    sets = [without_questions(each, questions) for each in given]
    return Tasks(
        sets, [data.mix[each.name].weight if each.name in data.mix else 1 for each in sets]
    )


def evaluation_tasks(recipe: Recipe) -> Tasks:
    data = recipe.data
    if not data.holdout:
        given = _sets(recipe, held_out=True)
    elif recipe.plays_seeds:
        given = [held_out_seeds(data.holdout)]
    else:
        given = _hold_out(_sets(recipe, held_out=False), data)[1]
    held = questions_in(given, data) if data.generators else set()
    sets = [
        each.for_evaluation(held) if isinstance(each, GeneratorSource) else each for each in given
    ]
    sets = list(filter(len, sets))
    if sets and recipe.eval.max_rows:
        sizes = {each.name: len(each) for each in sets}
        sets = list(map(TaskSet.only, sets, fixed_choice("eval", sizes, recipe.eval.max_rows)))
    if (count := sum(map(len, sets))) > MAX_HELD_OUT_ROWS:
        raise InputError(
            f"{count:,} held-out rows are more than {MAX_HELD_OUT_ROWS:,}: set eval.max_rows"
        )
    return Tasks(sets)


def _hold_out(sets: Sets, data: DataSettings) -> tuple[Sets, Sets]:
    """The rows that train, and those that do not. A generator takes an even share."""
    count = data.holdout or 0
    shares = {
        each: len(range(index, count, len(sets)))
        for index, each in enumerate(sets)
        if isinstance(each, GeneratorSource)
    }
    files = [each for each in sets if isinstance(each, TaskSet)]
    rest, held = _hold_out_rows(files, count - sum(shares.values()), data)
    hold_out(shares, files, data)
    trained = {each.name: each for each in [*sets, *rest]}
    held_out = trained | {each.name: each for each in held}
    return list(trained.values()), list(held_out.values())


def _hold_out_rows(
    sets: list[TaskSet], count: int, data: DataSettings
) -> tuple[list[TaskSet], list[TaskSet]]:
    if not sets:
        return [], []
    sizes = {each.name: len(each) for each in sets}
    if count > (total := sum(sizes.values())) - len(sets):
        raise InputError(
            f"data.holdout ({data.holdout:,}) leaves too little to train on: "
            f"{data.name} has {total:,} rows. Lower it, or unset it with data.holdout=null"
        )
    marks = fixed_choice("holdout", sizes, count, leave_one=True)
    rest = [each.only(~held) for each, held in zip(sets, marks, strict=True)]
    return rest, list(map(TaskSet.only, sets, marks))


def _sets(recipe: Recipe, *, held_out: bool) -> Sets:
    data = recipe.data
    # By name, so that the order in which the recipe lists them changes nothing.
    names: list[str | None] = [*sorted(data.mix)] or [None]
    sources = data.eval_sources if held_out else {name: data.of_set(name).train for name in names}
    sets: list[TaskSet | GeneratorSource] = []
    for name, source in sources.items():
        if generators := generators_in(source):
            for each in generators:
                own_name = each.name if len(generators) > 1 else name
                sets.append(_generated(recipe, own_name, each, held_out))
        elif source:
            sets.append(_set(recipe, name, source, held_out))
    return sets


def _generated(
    recipe: Recipe, name: str | None, generator: Generator, held_out: bool
) -> GeneratorSource:
    settings = recipe.data.of_set(name)
    check = RowCheck(recipe, name, Path.cwd(), Split(None, held_out))
    return GeneratorSource(generator, name, settings, check.encoded)


def _set(recipe: Recipe, name: str | None, path: str, held_out: bool) -> TaskSet:
    if path == FROM_ENVIRONMENT and recipe.environment and recipe.environment.verifiers:
        return taskset_rows(name, recipe.environment)
    settings = recipe.data.of_set(name)
    split = Split(settings.eval_split if held_out else settings.split, held_out)
    label = f"{name}/" if name else ""  # named sets are often each a train.jsonl
    notes: list[str] = []
    try:
        check = RowCheck(recipe, name, Path(path), split)
        rows = _read(path, split, settings.subset, check.columns, label, notes)
        return TaskSet(name, _spooled(path, split, rows, check, notes), notes=notes)
    except InputError as error:
        if name and not str(error).startswith(label):
            error.args = (f"the set {name}: {error}",)
        raise


def _spooled(
    path: str, split: Split, rows: Iterator[tuple[object, str]], check: RowCheck, notes: list[str]
) -> Spool:
    spool = Spool()
    blanks, first_blank = 0, ""
    for row, source in rows:
        try:
            if (encoded := check.encoded(row)) is None:
                continue
        except BlankField as error:
            blanks, first_blank = blanks + 1, first_blank or f"{source}: {error}"
            continue
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        spool.append(encoded, source)
        if spool.size > limits.MAX_DATA_BYTES:
            raise InputError(f"{path}: {limits.DATA_TOO_LARGE}")
        if len(spool) > limits.MAX_ROWS:
            raise InputError(f"{path} has more than {limits.MAX_ROWS:,} rows")
    if blanks:
        notes.append(_of_blanks(blanks, blanks + len(spool), first_blank))
    if not spool:
        of_split = f" in the split {split.name!r}" if check.prepare and split.name else ""
        raise InputError(f"{path} has no rows{of_split}")
    spool.flush()
    return spool


def _of_blanks(count: int, total: int, first: str) -> str:
    """Says that a few rows with a blank label are passed over. Many are an error."""
    share = f"{count:,} of {total:,} rows"
    if count > max(_FEW_BLANKS, total // 10) or 2 * count >= total:
        raise InputError(f"{first}. With {share} blank, fill them in or remove them")
    return f"passing over {share} for a blank field. The first is {first}"


def _read(
    name: str, split: Split, subset: str | None, columns: Columns, label: str, notes: list[str]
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
        yield from read_rows(file, one_line(label + each), columns, split, notes)
