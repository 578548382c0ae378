"""`rollstream init`: writes a recipe that works, for the quickstart's task or the user's data."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from rollstream.config.loading import load_recipe
from rollstream.config.starter import quickstart
from rollstream.config.starter.classification import classification
from rollstream.config.starter.objective import Choice, choose, choose_own_reward
from rollstream.config.starter.own_reward import WITH_ANSWER, WITHOUT_ANSWER
from rollstream.config.starter.settings import held_out, reply_tokens, settings_for
from rollstream.config.starter.survey import DataSurvey, survey
from rollstream.data import Tasks, demonstration, evaluation_tasks, preference, training_tasks
from rollstream.data.examples import UnfitRow
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.user_input import one_line
from rollstream.terminal import note, say

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = "recipe.yaml"


def command(
    folder: Path,
    data: Path | None,
    model: str | None,
    prompt: str | None = None,
    answer: str | None = None,
    own_reward: bool = False,
) -> None:
    if data is None and (prompt or answer):
        raise InputError("--prompt and --answer name columns of the file in --data")
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", folder.resolve().name).strip("_-")[:100] or "run"
    model = DEFAULT_MODEL if model is None else model
    if os.path.isdir(model):
        model = _path_from(folder, Path(model))
    body = _blocks({"run": {"name": name}, "model": {"path": model}}) + "\n"
    roles: dict[str, str] = {}
    classes = None
    if data is None:
        report = ["The task is to add two digits. For your own, change data.jsonl and reward.py."]
        body += quickstart.RECIPE
        others = {"reward.py": quickstart.REWARD, "data.jsonl": quickstart.rows()}
    else:
        seen = survey(data, prompt, answer)
        choice = classification(seen) or (choose_own_reward if own_reward else choose)(seen)
        report = list(_report(seen, choice))
        body += _blocks(settings_for(choice, _path_from(folder, data), seen.count))
        roles, classes = choice.roles, choice.classes
        reward = WITH_ANSWER if "answer" in roles else WITHOUT_ANSWER
        others = (
            {"reward.py": classes.reward_file() if classes else reward} if choice.own_reward else {}
        )
    header = "".join(f"# {line if line.isprintable() else ascii(line)}\n" for line in report)
    files = {RECIPE: f"{header}\n{body}"} | others
    with _naming_columns(roles):
        _write(folder, files)
    written = load_recipe(folder / RECIPE)
    if classes:
        answers = [task.row["label"] for task in evaluation_tasks(written)]
        report.append(classes.held_out_baseline(answers))

    say(f"wrote {', '.join(files)} in {folder}")
    for line in report:
        say(line)
    recipe = shlex.quote(str(folder / RECIPE))
    trial = [] if written.offline else [f"try {recipe}"]
    for step in (f"check {recipe}", *trial, f"up {recipe}", f"chat runs/{name}"):
        say(f"next: rollstream {step}")


def _report(data: DataSurvey, choice: Choice) -> Iterator[str]:
    yield f"{choice.why}."
    yield f"Columns: {', '.join(f'{theirs!r} as {ours}' for ours, theirs in choice.roles.items())}."
    used = {*choice.roles.values(), *(each.partition(".")[0] for each in choice.roles.values())}
    if others := [each for each in data.columns if each not in used]:
        yield f"Not mapped: {one_line(', '.join(map(repr, others)), 300)}."
    yield f"{held_out(choice, data.count):,} of {data.count:,} rows are held out to evaluate on."
    if choice.algorithm == "grpo":
        yield (
            f"A reply may take {reply_tokens(choice)} tokens (rollout.max_new_tokens). On a CPU, "
            "that sets how long a step takes."
        )
    if choice.classes:
        yield from choice.classes.report()
    if not choice.own_reward:
        yield "For RL with a reward function of your own, run init with --own-reward."


@contextmanager
def _naming_columns(roles: dict[str, str]) -> Iterator[None]:
    """An error names a field as the recipe does, and the user has not seen that recipe."""
    try:
        yield
    except InputError as error:
        for ours, theirs in roles.items():
            if ours != theirs and f"the field {ours!r}" in str(error):
                raise InputError(f"{error}. {ours!r} is your column {theirs!r}") from None
        raise


def _path_from(folder: Path, path: Path) -> str:
    """Relative if it lies in the folder, so that the two can move together."""
    whole, base = Path(os.path.abspath(path)), Path(os.path.abspath(folder))
    return f"./{whole.relative_to(base)}" if whole.is_relative_to(base) else str(whole)


def _blocks(settings: dict[str, Any]) -> str:
    blocks = (
        yaml.safe_dump({name: block}, sort_keys=False, allow_unicode=True, width=10_000)
        for name, block in settings.items()
    )
    return "\n".join(blocks).replace("${", "$${")


def _write(folder: Path, files: dict[str, str]) -> None:
    """All of them, or none if one is in the way or the recipe would not load."""
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} has {', '.join(taken)} already: name another folder")
    with ExitStack() as undo:
        try:
            for each in reversed([folder, *folder.parents]):
                if not each.is_dir():
                    each.mkdir()
                    undo.callback(_remove_if_empty, each)
            for name, text in files.items():
                with (folder / name).open("x", encoding="utf-8") as file:
                    undo.callback((folder / name).unlink)
                    file.write(text)
        except OSError as error:
            raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
        _validate(folder / RECIPE)
        undo.pop_all()


def _validate(path: Path) -> None:
    """Reads every row as the run will. A model on the hub is left to `check`, which downloads."""
    recipe = load_recipe(path)
    if os.path.isdir(recipe.model.path):
        from rollstream.planning.checks.preflight import read_inputs  # slow to import

        tasks = read_inputs(recipe, note).tasks
    else:
        tasks = training_tasks(recipe)
    if recipe.offline:
        _require_a_usable_row(recipe, tasks, "to train on")
        _require_a_usable_row(recipe, evaluation_tasks(recipe), "that is held out")


def _require_a_usable_row(recipe: Recipe, tasks: Tasks, which: str) -> None:
    """A run passes over an empty row, but in a small file that may be the only one held out."""
    read, first = preference if recipe.on_pairs else demonstration, None
    for task in tasks:
        try:
            read(task, recipe.data)
            return
        except UnfitRow as error:
            first = first or f"{task.source}: {error}"
    raise InputError(f"{first}, which leaves no usable row {which}: mend or remove such rows")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
