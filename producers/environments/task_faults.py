"""Finds, before a run, the tasks that an environment could not score. It calls no tool."""

from collections.abc import Iterable
from itertools import chain

from rollstream.data.scenarios import facts_to_tell, reference_actions
from rollstream.producers.environments.world import NotThePolicy, World
from rollstream.producers.user_code.forks import Forks
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task

_ONLY_IN_TAU2 = ("env_assertions", "nl_assertions")


async def require_scorable(recipe: Recipe, forks: Forks, tasks: Iterable[Task]) -> None:
    """All are tried in the first one's environment, and a suspect again in its own."""
    assert recipe.environment is not None
    timeout, rest = recipe.environment.tool_timeout, iter(tasks)
    task = first = next(rest)
    try:
        async with World.open(forks, first.row, timeout) as usual:
            if recipe.tau2 or recipe.scores_replies:
                return
            for task in chain([first], rest):
                if await _fault_in(task, usual, recipe):
                    async with World.open(forks, task.row, timeout) as own:
                        if fault := await _fault_in(task, own, recipe):
                            name = f"task {task.row['id']!r}: " if "id" in task.row else ""
                            raise InputError(f"{task.source}: {name}{fault}")
    except NotThePolicy as error:
        raise InputError(f"{error}, on {task.source}") from None


async def _fault_in(task: Task, world: World, recipe: Recipe) -> str | None:
    row, actions = task.row, reference_actions(task.row)
    if world.has_check or row.get("checker"):
        return None
    for field in filter((row.get("evaluation_criteria") or {}).get, _ONLY_IN_TAU2):
        return f"evaluation_criteria.{field} is for τ²-bench: use a checker or a judge"
    if actions is None and not (facts_to_tell(row) or recipe.reviews):
        return "it has no evaluation_criteria or checker, and the environment has no check"
    for number, action in enumerate(actions or ()):
        if fault := await world.fault_in_call(action["name"], action.get("arguments") or {}):
            return f"evaluation_criteria.actions.{number}: {fault}"
    return None
