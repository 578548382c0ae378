"""The memory plan as `up`, `check` and Compose use it. Only making a plan imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from rollstream.events import Notify
from rollstream.planning.checks.preflight import RunInputs
from rollstream.planning.checks.prompts import likely_longest_prompt
from rollstream.planning.gpus import GpuAssignment, Process, local_assignments, visible_gpus
from rollstream.planning.memory.machine import Machine
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe import Recipe


@dataclass(frozen=True)
class Fit:
    recipe: Recipe
    """With the plan's choices."""
    lines: list[str]
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    is_planned: bool = True

    @property
    def chosen(self) -> str:
        """The choices, as overrides that would state the same."""
        return " ".join(f"{key}={str(value).lower()}" for key, value in self.recipe.choices.items())

    def require_room(self) -> None:
        if self.refusal:
            raise InputError(self.refusal)


def fitted(
    recipe: Recipe,
    inputs: RunInputs,
    notify: Notify,
    machine: Machine | None = None,
    assignments: Mapping[Process, GpuAssignment] | None = None,
) -> Recipe:
    """The recipe to start. One that runs on a CPU, or on GPUs of unknown size, stays as it is."""
    machine = machine or Machine.here(recipe)
    if not _runs_on_known_gpus(recipe, machine):
        return recipe
    length = longest_rollout(recipe, inputs, likely_longest_prompt(recipe, inputs))
    found = fit(recipe, length, machine, assignments)
    found.require_room()
    if not found.is_planned:
        notify(f"warning: the memory is {found.lines[0]}")
    if found.chosen:
        notify(f"chosen to fit the GPUs: {found.chosen}")
    for warning in found.warnings:
        notify(f"warning: {warning}")
    return found.recipe


def fit(
    recipe: Recipe,
    length: int,
    machine: Machine,
    assignments: Mapping[Process, GpuAssignment] | None = None,
) -> Fit:
    """Plans the memory. Without `assignments`, the processes are placed as `up` places them."""
    from rollstream.planning.memory.choosing import MOST_LOAD, Chooser

    idle: tuple[str, ...] = ()
    if assignments is None:
        assignments = local_assignments(recipe)
        used = {gpu for assignment in assignments.values() for gpu in assignment.gpus}
        unused = [gpu for gpu in visible_gpus(recipe) if gpu not in used] if assignments else []
        # Placement fills GPUs in order, so it would not get past one that another program has.
        idle = tuple(takewhile(lambda gpu: gpu not in machine.gpu_taken, unused))
    chooser = Chooser(recipe, length, machine, assignments, idle)
    try:
        plan = chooser.plan()
        lines = [f"estimated for rollouts of up to {length:,} tokens", *plan.lines()]
        misfits, warnings = list(plan.misfits()), list(plan.warnings())
        if misfits and (remedy := chooser.remedy()):
            misfits.append(f"all would fit these GPUs with {remedy}")
    except Exception as error:  # configs differ in many ways, and a model may run all the same
        return Fit(recipe, [f"not planned: {one_line(str(error), 300)}"], is_planned=False)
    if misfits and recipe.gpus.must_fit and _runs_on_known_gpus(recipe, machine):
        anyway = "These are estimates: gpus.must_fit=false starts the run all the same"
        return Fit(plan.recipe, lines, warnings, f"{'; '.join(misfits)}. {anyway}")
    if not misfits and (load := max(plan.loads().values(), default=0)) > MOST_LOAD:
        warnings.append(f"only {1 - load:.0%} of the memory is to spare, so it may run out")
    return Fit(plan.recipe, lines, misfits + warnings)


def longest_rollout(recipe: Recipe, inputs: RunInputs, prompt: int) -> int:
    """The length in tokens to plan for. A rollout that the recipe does not bound fills a pass."""
    length = prompt + recipe.rollout.max_new_tokens
    if recipe.offline:
        length = recipe.data.max_tokens or recipe.train.micro_batch_tokens
    elif recipe.environment and recipe.environment.max_tokens:
        length = recipe.environment.max_tokens
    elif recipe.gateway or not prompt:
        length = max(length, recipe.train.micro_batch_tokens)
    return min(length, inputs.facts.context_length)


def _runs_on_known_gpus(recipe: Recipe, machine: Machine) -> bool:
    if recipe.scheduler.type == "local":
        return machine.gpu_memory is not None
    return recipe.gpus.memory_gb is not None and recipe.model.device != "cpu"
