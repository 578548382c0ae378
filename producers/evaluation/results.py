"""Logging what was measured, with how it stands against version 0."""

import asyncio
import json
from collections.abc import Mapping
from typing import Self

import xxhash

from rollstream.algorithms.comparison import compare_scores
from rollstream.data import evaluation_tasks
from rollstream.log.control import ControlState
from rollstream.log.evaluations import Evaluations
from rollstream.log.held_out import read_scores, write_rows
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers import fingerprints
from rollstream.producers.environments.tau2.benchmark import caveat
from rollstream.producers.evaluation.harness import Measures
from rollstream.schemas.held_out import HeldOutScores
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation, Inputs, Metric
from rollstream.text.model_files import fetch_model

ROLE = "evaluator"
_BLOCKS = ("data", "environment", "user", "judge", "swe")


class Results:
    """Turns measures into records. Nothing counts until `publish` has written to `control`."""

    def __init__(
        self, recipe: Recipe, log: RunLog, control: ControlState, edited: Mapping[str, str]
    ) -> None:
        self._recipe, self._log, self._control = recipe, log, control
        self.setup, self._settings = setup_digests(recipe, edited)
        self._base_scores: HeldOutScores | None = None

    @classmethod
    async def open(cls, recipe: Recipe, log: RunLog, control: ControlState) -> Self:
        return cls(recipe, log, control, await _edited_inputs(recipe, log))

    @property
    def earlier(self) -> list[Evaluation]:
        """The evaluations of this setup."""
        return [each for each in self._control.evaluations if each.setup == self.setup]

    @property
    def base(self) -> Evaluation | None:
        return next((each for each in reversed(self.earlier) if each.version == 0), None)

    async def find_base(self) -> bool:
        """Reads version 0's scores. Without them, it must be measured again."""
        self._base_scores = await read_scores(self._log, self.base) if self.base else None
        return self._base_scores is not None

    async def write(self, version: int, measures: Measures) -> Evaluation:
        """Writes the rows, and returns the evaluation that is to be published."""
        scores, paired, logged = measures.scores(version, self._settings), None, None
        if version == 0:
            self._base_scores = scores
        elif self._base_scores:
            paired = await asyncio.to_thread(compare_scores, self._base_scores, scores)
        if self._log.partitions[Topic.HELD_OUT]:
            logged = await write_rows(self._log, measures.rows, scores)
        result = measures.evaluation(version, self.setup, caveat(self._recipe))
        repeated = measures.commonest_reply(with_text=not self._recipe.online)
        update = {"against_base": paired, "logged": logged, "commonest_reply": repeated}
        return result.model_copy(update=update)

    async def publish(self, result: Evaluation) -> None:
        if result.version and self.base and not self._recipe.promotes:
            with_it = Evaluations()
            with_it.all = [*self.earlier, result]
            result = result.model_copy(update={"best_version": with_it.best_version})
        await self._log.write(Topic.CONTROL, result)
        values = {name: each.mean for name, each in result.metrics.items()}
        values["version"] = float(result.version)
        metric = Metric(role=ROLE, name="evaluation", values=values, message=result.summary())
        await self._log.write(Topic.METRICS, metric)
        await self._control.catch_up()


async def _edited_inputs(recipe: Recipe, log: RunLog) -> dict[str, str]:
    """The fingerprints of the reward's code and the template, if the run began with others."""
    first: dict[str, str] = {}
    for each in await log.records(Topic.CONTROL, Inputs):
        first = each.fingerprints | first
    model = fetch_model(recipe.model.path, weights=False)
    now = fingerprints.of_model(model, recipe.model.chat_template) | fingerprints.of_rewards(recipe)
    return {name: now[name] for name in fingerprints.changed(first, now)}


def setup_digests(recipe: Recipe, edited: Mapping[str, str] = {}) -> tuple[str, dict[str, str]]:
    """A digest of all that an evaluation depends on, and by name one of each part of that."""
    sampling = recipe.rollout.model_dump(include={"max_new_tokens", "temperature", "top_p"})
    scoring = recipe.reward.model_dump(exclude={"timeout", "workers", "group"})
    own = recipe.eval.model_dump(exclude={"every"})
    blocks = {name: block.model_dump() for name in _BLOCKS if (block := getattr(recipe, name))}
    # Stored runs have this digest, so its form stays.
    judging = [recipe.algorithm, recipe.loss.beta] if recipe.offline else [sampling, scoring]
    settings = [judging, own, *blocks.values(), *filter(None, [recipe.reward.group, edited])]
    whole, rows = xxhash.xxh3_64(json.dumps(settings).encode()), xxhash.xxh3_64()
    for task in evaluation_tasks(recipe):
        whole.update(encoded := json.dumps(task.row).encode())
        rows.update(encoded)

    blocks |= {"eval": own, "reward": scoring | {"group": recipe.reward.group}}
    blocks |= {"loss": {"beta": recipe.loss.beta}} if recipe.offline else {"rollout": sampling}
    keys = {f"{name}.{key}": value for name, each in blocks.items() for key, value in each.items()}
    keys |= {"algorithm": recipe.algorithm} if recipe.offline else {}
    parts = {key: xxhash.xxh32_hexdigest(json.dumps(value).encode()) for key, value in keys.items()}
    return whole.hexdigest(), {"rows": rows.hexdigest()} | parts | dict(edited)
