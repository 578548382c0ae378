"""A round: plans, tasks, their checks, dialogues, their checks.

Its failures rewrite the plans, and a run's pass rates steer them and their shares of the next.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from rollstream.concurrency import gather_or_cancel
from rollstream.data.scenarios import reference_actions, scenario_text
from rollstream.producers.synth import writer
from rollstream.producers.synth.checks import Dialogues, DuplicateIndex, check_task
from rollstream.producers.synth.steps import Candidate, Data, Rejected, Steps, failures, yield_of
from rollstream.producers.synth.writer import excerpt
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.synthesis import Stage, Synthesis

_OTHER_PLANS_SHOWN = 16
_PLAN_TRIES = 3  # a lost plan costs all of its tasks
_EXAMPLES = {"sometimes_solved": 4, "always_solved": 2, "never_solved": 2}
_LEAST_WEIGHT = 0.1  # so that a plan that was rewritten gets to show it


class PassRate(NamedTuple):
    """How a task fared in a run."""

    row: dict[str, Any]
    passed: int
    tried: int

    @property
    def kind(self) -> str:
        if not self.passed:
            return "never_solved"
        return "always_solved" if self.passed == self.tried else "sometimes_solved"


class _Round(NamedTuple):
    plans: list[Data]
    """Empty where the writer gave none."""
    items: list[Candidate]


class SynthPipeline:
    def __init__(
        self,
        recipe: Recipe,
        steps: Steps,
        dialogues: Dialogues,
        state: Any,
        held_out: DuplicateIndex,
    ) -> None:
        assert recipe.synth is not None
        self._recipe, self._settings, self._steps = recipe, recipe.synth, steps
        self._dialogues, self._writer = dialogues, dialogues.writer
        self._state, self._held_out = state, held_out
        self._written = DuplicateIndex(recipe.synth.similarity)
        self._rounds: list[_Round] = []

    async def next_round(self, pass_rates: Callable[[], Awaitable[Sequence[PassRate]]]) -> Data:
        """Runs a round, and returns its yield."""
        name = f"r{len(self._rounds) + 1}"
        size = (await self._once("round", name, partial(self._size, pass_rates))).data
        plans = await self._plans(name, size)
        items = [
            Candidate(f"{name}-p{plan}-t{number}", plan)
            for plan, count in enumerate(size["tasks"])
            for number in range(count)
        ]
        await gather_or_cancel(self._write_and_check(item, plans[item.plan]) for item in items)
        for item in items:  # in order, so that which of two duplicates stays is no matter of timing
            await self._check_novelty(item)
        await gather_or_cancel(
            self._review_and_play(i, plans[i.plan], size["dialogues"]) for i in items
        )

        async def count() -> Data:
            agent = self._settings.agent or self._settings.writer
            cast = {"writer": self._settings.writer.name, "agent": agent.name}
            cast["user"] = self._recipe.chat_models["user"].name
            return yield_of(items, self._settings.keep_unsolved) | cast

        counted = await self._once("yield", name, count)
        self._rounds.append(_Round(plans, items))
        return counted.data

    def datasets(self) -> tuple[list[Data], list[Data]]:
        """The tasks and dialogues to keep. The held-out tasks may have changed since a round."""
        kept = [
            item
            for each in self._rounds
            for item in each.items
            if not item.why_dropped(self._settings.keep_unsolved)
            and not self._held_out.duplicate_of(item.row, item.change)
        ]
        dialogues = [
            {"id": each.item, "messages": each.data["messages"], "tools": self._writer.tools}
            for item in kept
            for each in item.good_dialogues()
        ]
        return [item.row for item in kept], dialogues

    async def _size(self, pass_rates: Callable[[], Awaitable[Sequence[PassRate]]]) -> Data:
        """The round's size. It is logged, so that it stays the same when the recipe changes."""
        settings, rates = self._settings, await pass_rates()
        return {
            "tasks": shares(rates, settings.plans, settings.plans * settings.tasks_per_plan),
            "dialogues": settings.dialogues_per_task,
            "steering": [advice(rates, plan) if rates else None for plan in range(settings.plans)],
        }

    async def _plans(self, name: str, size: Data) -> list[Data]:
        """Writes the plans one after another, so that each can differ from those before."""
        plans: list[Data] = []
        for number, steering in enumerate(size["steering"]):
            work = partial(self._plan, number, plans, steering)
            plans.append((await self._once("plan", f"{name}-p{number}", work)).data)
        return plans

    async def _plan(self, number: int, others: list[Data], steering: Data | None) -> Data:
        last = self._rounds[-1] if self._rounds else _Round([], [])
        old = last.plans[number] if number < len(last.plans) else {}
        material: Data = {"steering": steering} if steering else {}
        if old:
            items = [item for item in last.items if item.plan == number]
            material |= {"plan": old, "failures": failures(items)}
            material["yield"] = yield_of(items, self._settings.keep_unsolved)
        else:
            shown = [plan["synthesis"][:300] for plan in others if plan]
            material["other_plans"] = shown[-_OTHER_PLANS_SHOWN:]
        stage, request = ("reflection", writer.REFLECT) if old else ("plan", writer.PLAN)
        for _ in range(_PLAN_TRIES):
            try:
                return (await self._writer.ask(stage, request, material, writer.Plan)).model_dump()
            except Rejected as no:
                failure = Rejected(no.reason, str(no), old)  # the old plan goes on
        raise failure

    async def _write_and_check(self, item: Candidate, plan: Data) -> None:
        async def check() -> Data:
            environment = self._dialogues.environment
            return {"change": await check_task(environment, item.row, self._dialogues.solved_at)}

        draft = await self._once("task", item.name, partial(self._draft, item, plan))
        if item.passes(draft):
            item.row = draft.data
            item.passes(checked := await self._once("task_check", item.name, check))
            item.change = checked.data.get("change")

    async def _draft(self, item: Candidate, plan: Data) -> Data:
        if not plan:
            raise Rejected("no_plan", "the writer gave no plan for it")
        with_code = self._settings.checker == "code"
        records = excerpt(self._state, f"{self._recipe.run.seed}/{item.name}")
        draft = await self._writer.ask(
            "task",
            writer.TASK + writer.CHECKER * with_code,
            {"plan": plan["synthesis"], "records": records},
            writer.DraftWithChecker if with_code else writer.Draft,
        )
        wishes = draft.model_dump(include={"reason_for_call", "known_info"})
        if tau2 := self._recipe.tau2:
            wishes |= {"domain": tau2.domain, "task_instructions": ""}
        return {
            "id": item.name,
            "plan": item.plan,
            "user_scenario": {"instructions": wishes},
            "evaluation_criteria": draft.model_dump(include={"actions", "communicate_info"}),
        } | draft.model_dump(include={"checker"})

    async def _check_novelty(self, item: Candidate) -> None:
        async def compare() -> Data:
            if original := self._held_out.duplicate_of(item.row, item.change):
                raise Rejected("in_eval", f"it is like the held-out task {original}")
            if original := self._written.duplicate_of(item.row):
                raise Rejected("duplicate", f"it is like {original}")
            return {}

        if not item.rejection and item.passes(await self._once("novelty", item.name, compare)):
            self._written.add(item.name, item.row)

    async def _review_and_play(self, item: Candidate, plan: Data, count: int) -> None:
        async def review() -> Data:
            material = {"evaluation": plan["evaluation"], "task": item.row}
            material["records"] = excerpt(self._state, f"{self._recipe.run.seed}/{item.name}")
            said = await self._writer.ask(
                "task_review", writer.REVIEW_TASK, material, writer.TaskReview
            )
            if not said.sound:
                raise Rejected("unsound", said.reason)
            return {"reason": said.reason}

        if item.rejection or not item.passes(await self._once("task_review", item.name, review)):
            return
        for name in (f"{item.name}-d{number}" for number in range(count)):
            played = await self._once("dialogue", name, partial(self._dialogues.play, item.row))
            check = partial(self._dialogues.check, item.row, plan["evaluation"], played.data)
            item.dialogues.append(played)
            item.verdicts.append(
                played if played.rejected else await self._once("dialogue_check", name, check)
            )

    async def _once(
        self, stage: Stage, item: str, work: Callable[[], Awaitable[Data]]
    ) -> Synthesis:
        return await self._steps.once(len(self._rounds) + 1, stage, item, work)


def advice(rates: Sequence[PassRate], plan: int) -> Data:
    """Examples from the plan's own tasks, or from all if the run had none of those."""
    own = [each for each in rates if each.row.get("plan") == plan] or rates
    found: Data = {}
    for kind, count in _EXAMPLES.items():
        alike = [each for each in own if each.kind == kind]
        alike.sort(key=lambda each: abs(each.passed / each.tried - 0.5))
        examples = [
            {"user": scenario_text(each.row)[:500], "actions": reference_actions(each.row)}
            for each in alike[:count]
        ]
        found[kind] = {"tasks": len(alike), "examples": examples}
    return found


def shares(rates: Sequence[PassRate], plans: int, total: int) -> list[int]:
    """Each plan's number of tasks: more for those whose tasks are neither solved nor hopeless."""
    teaching: dict[int, list[bool]] = defaultdict(list)
    for each in rates:
        if isinstance(plan := each.row.get("plan"), int):
            teaching[plan].append(each.kind == "sometimes_solved")
    usual = fmean(each.kind == "sometimes_solved" for each in rates) if rates else 0
    weights = [_LEAST_WEIGHT + fmean(teaching[plan] or [usual]) for plan in range(plans)]
    counts = [1] * plans
    for _ in range(total - plans):
        counts[max(range(plans), key=lambda plan: weights[plan] / counts[plan])] += 1
    return counts
