"""Checks whether an episode ended well, and before a run whether each task can be scored."""

import json
import secrets
from collections.abc import Iterable
from itertools import chain
from typing import Any

from rollstream.data.prompts import agents_prompt
from rollstream.data.scenarios import facts_to_tell, has_scenario, reference_actions
from rollstream.producers.environments.instance import EnvironmentInstance
from rollstream.producers.environments.stepping.stepper import seed_of
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.producers.user_code.forks import UserForkServer
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task

# The mark tells the verdict from whatever the checker prints.
_HARNESS = """
import json, os, sys
job = json.load(sys.stdin)
out, sys.stdout = sys.stdout, sys.stderr
names = {"__name__": "checker"}
exec(compile(job["code"], "checker", "exec"), names)
verdict = names["check"](job["state"], job["transcript"])
if verdict not in (True, False):
    sys.exit(f"check() returned {verdict!r:.60}, not True or False")
print(job["mark"], int(verdict), file=out)
"""
_ONLY_IN_TAU2 = ("env_assertions", "nl_assertions")


async def run_checker(sandbox: Sandbox, code: str, state: Any, transcript: list[Message]) -> bool:
    mark = secrets.token_hex(8)
    job = {"code": code, "state": state, "transcript": transcript, "mark": mark}
    ran = await sandbox.python(_HARNESS, stdin=json.dumps(job))
    verdict = ran.output.partition(f"{mark} ")[2][:1]
    if ran.ok and verdict:
        return verdict == "1"
    cause = ran.stopped or ran.output.strip().rpartition("\n")[2] or "it gave no verdict"
    raise RolloutFailed("checker_error", f"the task's checker failed: {one_line(cause)}")


def was_told(facts: list[str], transcript: list[Message]) -> bool:
    """Whether the replies hold every fact, in any letter case and with or without commas."""

    def plain(text: str) -> str:
        return text.casefold().replace(",", "")

    said = [plain(each["content"]) for each in transcript if each["role"] == "assistant"]
    return all(any(plain(fact) in text for text in said) for fact in facts)


async def require_scorable(recipe: Recipe, forks: UserForkServer, tasks: Iterable[Task]) -> None:
    """Raises InputError for a task that the environment could not score. It calls no tool."""
    # All are tried in the first one's environment, and a suspect again in its own.
    assert recipe.environment is not None
    timeout, rest = recipe.environment.tool_timeout, iter(tasks)
    task = first = next(rest)
    try:
        async with EnvironmentInstance.open(
            forks, first.row, timeout, recipe.model.images
        ) as usual:
            if usual.steps:
                await usual.reset(seed_of(first.row))
            if usual.steps or recipe.tau2 or recipe.environment.verifiers:
                return
            if recipe.plays_seeds:
                raise InputError(
                    "an environment without reset and step needs data.train, the tasks that it "
                    "is given"
                )
            for task in chain([first], rest):
                _require_opening(task, recipe)
                if not recipe.scores_replies and await _fault_in(task, usual, recipe):
                    async with EnvironmentInstance.open(forks, task.row, timeout) as own:
                        if fault := await _fault_in(task, own, recipe):
                            name = f"task {task.row['id']!r}: " if "id" in task.row else ""
                            raise InputError(f"{task.source}: {name}{fault}")
    except RolloutFailed as error:
        raise InputError(f"{error}, on {task.source}") from None


def _require_opening(task: Task, recipe: Recipe) -> None:
    """Reading the rows leaves this out, since an environment with steps needs no prompt."""
    try:
        if not has_scenario(task.row):
            agents_prompt(task.row, recipe.data.of_set(task.dataset))
    except InputError as error:
        raise InputError(f"{task.source}: {error}") from None


async def _fault_in(task: Task, instance: EnvironmentInstance, recipe: Recipe) -> str | None:
    row, actions = task.row, reference_actions(task.row)
    if instance.has_check or row.get("checker"):
        return None
    for field in filter((row.get("evaluation_criteria") or {}).get, _ONLY_IN_TAU2):
        return f"evaluation_criteria.{field} is for τ²-bench: use a checker or a judge"
    if actions is None and not (facts_to_tell(row) or recipe.reviews):
        return "it has no evaluation_criteria or checker, and the environment has no check"
    for number, action in enumerate(actions or ()):
        if fault := await instance.fault_in_call(action["name"], action.get("arguments") or {}):
            return f"evaluation_criteria.actions.{number}: {fault}"
    return None
