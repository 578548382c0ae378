"""Choosing what a recipe leaves open about a GPU's memory. No choice changes what is learned."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import inf

from rollstream.config.loading import override_recipe
from rollstream.planning.checks.models import trained_models
from rollstream.planning.gpus import GpuAssignment, Process, assign_gpus, only_spot_checks
from rollstream.planning.memory.machine import Machine
from rollstream.planning.memory.plan import MemoryPlan
from rollstream.roles import engine_of, local_roles
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Choices, Recipe

MOST_LOAD = 0.9
"""A tenth stays spare, for what the plan does not count."""

_PASS, _BATCH = "train.micro_batch_tokens", "rollout.max_batch"
_RECOMPUTE, _TURNS = "train.gradient_checkpointing", "gpus.take_turns"
_MASKER = "gpus.masker"
_LEAST_BATCH = 8
_ROUNDS = 3


@dataclass(frozen=True)
class _Settings:
    """One candidate for the open keys. The defaults take the least memory."""

    tokens: int = 512
    rollouts: int = 1
    """Whose keys and values an engine has room for."""
    recomputes: bool = True
    turns: bool = False
    masker_apart: bool = False


# What memory is spent on, the most useful first.
_STEPS: tuple[tuple[str, int], ...] = (
    *(("rollouts", count) for count in (2, 4, 8, 16, 32)),
    *(("tokens", count) for count in (1024, 2048)),
    ("rollouts", 64),
    ("recomputes", False),
    ("rollouts", 128),
    ("tokens", 4096),
    ("rollouts", 256),
    *(("tokens", count) for count in (8192, 16_384)),
)


@dataclass(frozen=True)
class Chooser:
    recipe: Recipe
    """As it was loaded from its file."""
    length: int
    machine: Machine
    assignments: Mapping[Process, GpuAssignment]
    """The processes on this machine's GPUs."""
    idle_gpus: tuple[str, ...] = ()
    """Those of this machine's that no process has."""

    def plan(self) -> MemoryPlan:
        """The best plan, whose recipe has the choices. Only GPUs of a known size get any."""
        return self._choose(self.recipe)

    def remedy(self) -> str | None:
        """The least change under which all would fit. These are the user's to make."""
        for overrides in _remedies(self.recipe):
            try:
                plan = self._choose(override_recipe(self.recipe, overrides))
            except InputError:  # it is at odds with another setting
                continue
            if max(plan.loads().values()) <= MOST_LOAD:
                return " ".join(overrides)
        return None

    def _choose(self, recipe: Recipe) -> MemoryPlan:
        stated = MemoryPlan(recipe, self.length, self.machine, self.assignments)
        sizes_are_known = all(each.device.memory for each in stated.on_gpus.values())
        if not (stated.roles_by_gpu and sizes_are_known):
            return stated
        keys = set(filter(self.recipe.is_silent_on, _keys_with_effect(stated)))
        if self._has_a_gpu_for_the_masker(stated):
            keys.add(_MASKER)

        @cache
        def plan(settings: _Settings) -> MemoryPlan:
            return self._plan(recipe, keys, settings)

        # Too small a cache is no way to fit.
        settings = _Settings(rollouts=_LEAST_BATCH)
        if _relieves(plan(settings), plan(apart := replace(settings, masker_apart=True))):
            settings = apart
        if _relieves(plan(settings), plan(in_turns := replace(settings, turns=True))):
            settings = in_turns
        settings = replace(settings, rollouts=1)
        best = plan(settings)
        for name, value in _STEPS:
            if _has_a_use(name, value, stated):
                larger = replace(settings, **{name: value})  # type: ignore[arg-type]
                tried, before = plan(larger), best.loads()
                if all(load <= max(MOST_LOAD, before[k]) for k, load in tried.loads().items()):
                    settings, best = larger, tried
        return best

    def _plan(self, recipe: Recipe, keys: set[str], settings: _Settings) -> MemoryPlan:
        values: Choices = {
            _PASS: settings.tokens,
            _RECOMPUTE: settings.recomputes,
            _BATCH: max(settings.rollouts, _LEAST_BATCH),
            _TURNS: settings.turns,
        }
        choices, assignments = {key: values[key] for key in values if key in keys}, self.assignments
        if settings.masker_apart and _MASKER in keys:
            choices[_MASKER] = 1.0
            if self.idle_gpus:
                gpus = dict.fromkeys(gpu for each in assignments.values() for gpu in each.gpus)
                apart = recipe.with_choices(choices)
                assignments = assign_gpus(apart, [*gpus, *self.idle_gpus], local_roles(recipe))
        shares: Choices = {}
        # Chunks of logits grow with a share, so needs and shares settle together.
        for _ in range(_ROUNDS):
            chosen = recipe.with_choices(choices | shares)
            plan = MemoryPlan(chosen, self.length, self.machine, assignments, settings.rollouts)
            shares = {f"gpus.{role}": share for role, share in plan.fair_shares().items()}
        return plan

    def _has_a_gpu_for_the_masker(self, plan: MemoryPlan) -> bool:
        gpus, masker = plan.recipe.gpus, plan.on_gpus.get("masker")
        if masker is None or gpus.masker is not None or not only_spot_checks(plan.recipe):
            return False
        return (
            bool(self.idle_gpus) if masker.is_here else len(plan.roles_by_gpu) < (gpus.count or inf)
        )


def _keys_with_effect(plan: MemoryPlan) -> set[str]:
    """The keys that bear on a GPU's memory. What runs on a CPU keeps its defaults."""
    recipe, keys = plan.recipe, set()
    if "trainer" in plan.on_gpus:
        keys.add(_PASS)
        if all(each.supports_gradient_checkpointing for each in trained_models(recipe).values()):
            keys.add(_RECOMPUTE)
        beside = [r for roles in plan.roles_by_gpu.values() if "trainer" in roles for r in roles]
        if recipe.train.ranks == 1 and any(engine_of(r, recipe) == "local" for r in beside):
            keys.add(_TURNS)
    engines = [role for role in plan.planned if engine_of(role, recipe)]
    if engines and not recipe.servers.urls and all(role in plan.on_gpus for role in engines):
        keys.add(_BATCH)
    return keys


def _has_a_use(name: str, value: int, plan: MemoryPlan) -> bool:
    """Whether the value is within a CPU's default, or within what the run can fill."""
    train, rollout = plan.recipe.train, plan.recipe.rollout
    if name == "tokens":
        return value <= train.micro_batch_tokens or value / 2 < plan.needs.update_tokens(train)
    if name == "rollouts":
        return value <= rollout.max_batch or value / 2 < plan.needs.open_rollouts
    return True


def _relieves(without: MemoryPlan, with_it: MemoryPlan) -> bool:
    """Whether a change makes room where it lacks: a tenth to spare, or else enough to run."""
    before, after = without.loads(), with_it.loads()
    changed = [key for key in before if before[key] != after.get(key, before[key])]
    was, now = (max((loads[key] for key in changed), default=0) for loads in (before, after))
    return was > MOST_LOAD >= now or (was > 1 and now < was)


def _remedies(recipe: Recipe) -> Iterator[list[str]]:
    no_masker = [["masker.score=false"]] * recipe.masker_holds_policy
    adapters = [] if recipe.lora else ["lora.rank=16"]
    for base in ([], adapters, [*adapters, "lora.quantize=true"]):
        yield from filter(None, (base + more for more in [[], *no_masker]))
