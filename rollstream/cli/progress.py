"""What `up` prints while a run goes: its start-up, then a line for each step."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn

from rollstream.algorithms.admission import explain_streak
from rollstream.cli.terminal import say
from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Drop, Metric
from rollstream.schemas.recipe import Recipe

# A healthy run drops groups for these reasons, so they are counted and not announced.
_ROUTINE_DROPS = {"no_signal", "stale"}
_MAX_WARNINGS = 100


class Progress:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._began = time.monotonic()
        self._reward_sum = self._rollouts = 0.0
        self._drops: Counter[str] = Counter()
        self._warned: set[str] = set()

    def milestone(self, text: str) -> None:
        say(f"[{time.monotonic() - self._began:6.1f} s] {text}")

    @asynccontextmanager
    async def watching(self, log: RunLog) -> AsyncIterator["Watch"]:
        async with (
            log.reader(Topic.METRICS, await log.ends(Topic.METRICS)) as metrics,
            log.reader(Topic.DROPS, await log.ends(Topic.DROPS)) as drops,
        ):
            yield Watch(self, log, metrics, drops)

    def show(self, entry: Entry) -> None:
        if isinstance(entry.record, Drop):
            self._on_drop(entry.record)
        elif isinstance(entry.record, Metric):
            self._on_metric(entry.record)

    def _on_drop(self, drop: Drop) -> None:
        if drop.scope == "group":
            self._drops[drop.reason] += 1
            # Without tickets no dispatcher stops the run, so it must not wait in silence.
            count = self._drops.total()
            if self._recipe.data.train is None and count % self._recipe.run.patience == 0:
                self.milestone(f"warning: {explain_streak(count, drop)}")
        if drop.reason not in _ROUTINE_DROPS | self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(drop.reason)
            self.milestone(f"warning: a {drop.scope} was dropped ({drop.reason}): {drop.detail}")

    def _on_metric(self, metric: Metric) -> None:
        values = Counter(metric.values)
        match metric.name:
            case "ready" if metric.role == "trainer" and self._recipe.data.train is None:
                topic = f"{self._recipe.run.name}.{Topic.TRAJECTORIES}"
                self.milestone(f"trainer is ready, and waits for outside producers on {topic}")
            case "ready":
                self.milestone(f"{metric.role} is ready")
            case "notice":
                self.milestone(f"{metric.role}: {metric.message}")
            case "group":
                self._reward_sum += values["reward"] * values["rollouts"]
                self._rollouts += values["rollouts"]
            case "step":
                self.milestone(self._step_line(values))
                self._reward_sum = self._rollouts = 0.0
                self._drops.clear()

    def _step_line(self, step: Counter[str]) -> str:
        """Reward and drops cover every rollout that finished since the line before."""
        steps = self._recipe.train.steps
        reward = f"{self._reward_sum / self._rollouts:.2f}" if self._rollouts else "   -"
        reasons = ", ".join(f"{count} {reason}" for reason, count in self._drops.most_common())
        columns = [
            f"step {step['version']:{len(str(steps))}.0f}/{steps}",
            f"reward {reward}",
            f"lag {step['lag_mean']:.1f}",
            f"masked {step['masked_share']:.1%}",
            f"{step['tokens'] / (step['seconds'] or 1):,.0f} tokens/s",
            f"dropped {reasons or 0}",
        ]
        if not step["kept_tokens"]:
            columns.append("(every token was masked, so nothing was learned)")
        return "  ".join(columns)


@dataclass(frozen=True)
class Watch:
    progress: Progress
    log: RunLog
    metrics: Reader
    drops: Reader

    async def follow(self) -> NoReturn:
        while True:
            for reader, wait in ((self.metrics, 0.2), (self.drops, 0)):
                for entry in await reader.poll(wait):
                    self.progress.show(entry)

    async def drain(self) -> None:
        for reader, topic in ((self.drops, Topic.DROPS), (self.metrics, Topic.METRICS)):
            async for entry in reader.until(await self.log.ends(topic)):
                self.progress.show(entry)
