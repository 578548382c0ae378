"""What the commands that write or take a recipe do, from Python.

Each function waits for its answer, and raises `InputError` for bad input. `recipe` and `overrides`
are as for `train`. Notices go to the logger `rollstream`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from rollstream.api.calls import StrPath, checked, log_notice, wait, without_kafka_logs
from rollstream.api.inputs import RecipeSource, lasting_recipe, passing_recipe
from rollstream.config.areal.translate import import_config
from rollstream.config.json_schema import recipe_schema
from rollstream.config.loading import Overrides
from rollstream.config.writing import WrittenRecipe
from rollstream.planning.checks.preflight import check_synthesis
from rollstream.planning.starter import write_starter
from rollstream.planning.trial import Trial, run_trial, trial_tasks
from rollstream.producers.sandbox.sandbox import SETTINGS_VARIABLE
from rollstream.runs.evaluate import evaluate_model
from rollstream.runtime.prepare import check_recipe
from rollstream.runtime.synthesis import SynthFiles, synthesis_folder, synthesise
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Evaluation
from rollstream.schemas.wire import producer_schema


@dataclass(frozen=True)
class CheckReport:
    plan: dict[str, str]
    """What `rollstream check` prints, by label, such as `steps` or `memory`."""
    warnings: list[str]

    def __str__(self) -> str:
        lines = (
            f"{key:<10} {line}" for key, text in self.plan.items() for line in text.split("\n")
        )
        return "\n".join([*lines, *self.warnings])


@checked
def init(
    folder: StrPath,
    *,
    data: StrPath | None = None,
    model: StrPath | None = None,
    prompt: str | None = None,
    answer: str | None = None,
    own_reward: bool = False,
) -> WrittenRecipe:
    """Writes a recipe that works into `folder`, and returns it: `train(init("mine"))`.

    Without `data`, a file or folder of rows, the task is the quickstart's. `prompt` and `answer`
    name its columns, where their names do not tell. `own_reward` trains by RL, with a reward.py to
    change. `model` is a hub name or a folder. No file is overwritten.
    """
    rows, name = None if data is None else Path(data), None if model is None else os.fspath(model)
    with _restoring_settings():
        return write_starter(Path(folder), log_notice, rows, name, prompt, answer, own_reward)


@checked
def import_areal(config: StrPath, output: StrPath | None = None) -> WrittenRecipe:
    """Writes the recipe that matches an AReaL config. Its `report` accounts for every key.

    `output` is a new file, by default NAME.rollstream.yaml in the working folder.
    """
    return import_config(Path(config), None if output is None else Path(output))


def check(recipe: RecipeSource, overrides: Overrides = ()) -> CheckReport:
    """Validates the recipe, its data and its functions, and returns the plan. It starts no run."""
    plan, warnings = dict[str, str](), list[str]()
    with passing_recipe(recipe, overrides) as loaded, _restoring_settings(), without_kafka_logs():
        for label, text in check_recipe(loaded, warnings.append):
            plan[label] = f"{plan[label]}\n{text}" if label in plan else text
    return CheckReport(plan, warnings)


def try_recipe(recipe: RecipeSource, overrides: Overrides = (), *, groups: int = 4) -> Trial:
    """Samples and scores a group of rollouts for each of the run's first tasks. It trains nothing.

    The reward function runs in a child process, as in a run. A rollout that fails raises.
    """
    if not isinstance(groups, Integral) or groups < 1:
        raise InputError(f"groups must be a whole number above 0 (got {groups!r:.100})")
    with passing_recipe(recipe, overrides) as loaded, _restoring_settings():
        return wait(run_trial(loaded, trial_tasks(loaded, groups, log_notice), log_notice))


def evaluate(recipe: RecipeSource, overrides: Overrides = ()) -> Evaluation:
    """Measures the recipe's model on its held-out data: `evaluate(recipe).metrics["reward"].mean`.

    `Run.evaluate` measures a trained version.
    """
    with passing_recipe(recipe, overrides) as loaded, _restoring_settings():
        return wait(evaluate_model(loaded, log_notice))


def synth(recipe: RecipeSource, overrides: Overrides = ()) -> SynthFiles:
    """Writes tasks and dialogues by the recipe's `synth` block. The same call resumes."""
    loaded = lasting_recipe(recipe, overrides)
    with _restoring_settings():
        check_synthesis(loaded, log_notice)
        with synthesis_folder(loaded, log_notice) as folder:
            return wait(synthesise(loaded, folder, log_notice))


@checked
def schema(what: Literal["records", "recipe"] = "records") -> dict[str, Any]:
    """The JSON Schema of the records that outside producers write, or of a recipe's file."""
    return recipe_schema() if what == "recipe" else producer_schema()


@contextmanager
def _restoring_settings() -> Iterator[None]:
    """Undoes what loading a model, or the user's code, sets for the whole process."""
    from transformers.utils import logging  # slow to import

    sandbox, had_bars = os.environ.get(SETTINGS_VARIABLE), logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        os.environ.pop(SETTINGS_VARIABLE, None)
        if sandbox is not None:
            os.environ[SETTINGS_VARIABLE] = sandbox
        if had_bars:
            logging.enable_progress_bar()
