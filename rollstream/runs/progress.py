"""Turns a run's metrics and drops into events: its start-up, then one for each step."""

import os
import shlex
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NoReturn, Self

from rollstream.algorithms.admission import cause_and_remedy, explain_streak
from rollstream.algorithms.roles import in_words
from rollstream.events import Event, Kind, Listener
from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import ticket_number
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Metric

# A healthy run drops groups for these reasons, so they are counted and not announced.
_ROUTINE_DROPS = {"no_signal", "stale", "unrated", "forgotten"}
_MAX_WARNINGS = 100
_SILENT_SECONDS = 60


class Reporter:
    """Gives a listener an event for each notice, and for each record that is worth a line."""

    def __init__(self, recipe: Recipe, listener: Listener) -> None:
        self.recipe = recipe
        self._listener = listener
        self._began = self._last_line = time.monotonic()
        self._reward_sum = self._rollouts = 0.0
        self._by_role: dict[str, tuple[float, float]] = {}
        """The sum of each role's rewards, and their number."""
        self._drops: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._has_stepped = False

    def emit(
        self, kind: Kind, text: str, role: str | None = None, values: Mapping[str, float] = {}
    ) -> None:
        self._last_line = time.monotonic()
        self._listener(Event(kind, text, self._last_line - self._began, role, dict(values)))

    def notice(self, text: str) -> None:
        self.emit("warning" if text.startswith("warning: ") else "notice", text)

    def show(self, record: object) -> None:
        if isinstance(record, Drop):
            self._on_drop(record)
        elif isinstance(record, Metric):
            self._on_metric(record)

    def _on_drop(self, drop: Drop) -> None:
        if drop.scope == "group":
            self._drops[drop.reason] += 1
            # Without tickets no dispatcher stops the run, so it must not wait in silence.
            count = self._drops.total() - self._drops["unrated"] - self._drops["forgotten"]
            counts = drop.reason not in ("unrated", "forgotten")
            if counts and not self.recipe.data.has_tasks and count % self.recipe.run.patience == 0:
                self.notice(f"warning: {explain_streak(count, drop)}")
        # Two workers make the same rollout when a ticket changes hands while it is under way.
        if drop.reason in ("late", "second_attempt") and ticket_number(drop.group) is not None:
            return
        # A stale conversation is somebody's rating that is lost.
        routine = _ROUTINE_DROPS - ({"stale"} if drop.group.startswith("conv-") else set())
        if self.recipe.agent and self._drops["no_signal"] > self.recipe.train.groups_per_step:
            routine -= set() if self._has_stepped else {"no_signal"}
        if drop.reason not in routine | self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(drop.reason)
            cause = cause_and_remedy(drop) if self.recipe.agent else drop.detail
            self.notice(f"warning: a {drop.scope} was dropped ({drop.reason}): {cause}")

    def _on_metric(self, metric: Metric) -> None:
        values = Counter(metric.values)
        match metric.name:
            case "ready":
                self._on_ready(metric.role, metric.message)
            case "unrecorded" if lost := values["broker_down"]:
                self.notice(f"warning: {lost:.0f} turns went unrecorded while the broker was away")
            case "heartbeat" if self.recipe.data.has_tasks:
                self._break_a_silence()
            case "notice":
                self.emit("notice", f"{metric.role}: {metric.message}", metric.role)
            case "evaluation" if metric.message:
                self.emit("evaluation", metric.message, metric.role, values)
            case "group":
                self._reward_sum += values["reward"] * values["rollouts"]
                self._rollouts += values["rollouts"]
                for role, count in _under("rollouts/role/", values).items():
                    total, before = self._by_role.get(role, (0, 0))
                    total += values[f"reward/role/{role}"] * count
                    self._by_role[role] = total, before + count
            case "step":
                reward = {"reward": self._reward_sum / self._rollouts} if self._rollouts else {}
                self.emit("step", self._step_line(values), metric.role, {**values, **reward})
                self._reward_sum = self._rollouts = 0.0
                self._by_role.clear()
                self._drops.clear()
                self._has_stepped = True

    def _break_a_silence(self) -> None:
        """Says that the run still goes, ever more rarely, so that long steps are not drowned."""
        now = time.monotonic()
        if now - self._last_line > max(_SILENT_SECONDS, (now - self._began) / 4):
            self.notice(f"still going: `rollstream status {self._folder}` names the bottleneck")

    @property
    def _folder(self) -> str:
        path = self.recipe.run.folder
        return shlex.quote(min(os.path.relpath(path), str(path), key=len))

    def _on_ready(self, role: str, address: str) -> None:
        recipe, line = self.recipe, f"{role} is ready"
        has_outside_agents = recipe.online or (recipe.agent and recipe.agent.remote)
        if role in ("gateway", "sglang"):
            line += f" at {address}"
        if role == "trainer" and not (recipe.data.has_tasks or recipe.online):
            line += f", and waits for outside producers on {recipe.run.name}.{Topic.TRAJECTORIES}"
        if role == "gateway" and has_outside_agents:
            self.emit("ready", f"{line}, and waits for agents", role)
            self._explain_gateway(address)
        else:
            self.emit("ready", line, role)

    def _explain_gateway(self, url: str) -> None:
        if "gateway" in self._warned:
            return
        self._warned.add("gateway")
        self.emit("detail", f"  base_url: {url}/v1")
        self.emit("detail", f"  api_key:  make one with `rollstream key {self._folder} NAME`")
        if self.recipe.online:
            command = f"rollstream rate {self._folder} 1"
            self.emit("detail", f"  then rate the latest conversation with `{command}`")

    def _step_line(self, step: Counter[str]) -> str:
        """A step's line. Reward and drops cover all rollouts that finished since the last one."""
        steps = int(step["planned_steps"]) or self.recipe.train.steps
        reasons = ", ".join(f"{count} {reason}" for reason, count in self._drops.most_common())
        columns = [
            f"step {step['version']:{len(str(steps))}.0f}/{steps}",
            *self._learning_columns(step),
            f"{step['tokens'] / (step['seconds'] or 1):,.0f} tokens/s",
            f"dropped {reasons or 0}",
        ]
        if not step["kept_tokens"]:
            columns.append("(every token was masked, so nothing was learned)")
        return "  ".join(columns)

    def _learning_columns(self, step: Counter[str]) -> list[str]:
        if self.recipe.offline:
            names = [name for name in ("loss", "accuracy", "margin") if name in step]
            return [f"{name} {step[name]:.3f}" for name in names]
        reward = _short(self._reward_sum / self._rollouts) if self._rollouts else "   -"
        means = {role: total / count for role, (total, count) in sorted(self._by_role.items())}
        if self.recipe.online:  # nothing is filtered, and a step may take ratings from long ago
            reward = _short(step["trained_reward"])
            means = _under("trained_reward/role/", step)
        if means:
            reward += f" ({in_words(means, '.2f')})"
        extras = ("reference_kl", "teacher_kl", "critic_loss", "entropy")
        return [
            f"reward {reward}",
            f"lag {step['lag_mean']:.1f}",
            f"masked {step['masked_share']:.1%}",
            *(f"{name} {step[name]:.3f}" for name in extras if name in step),
        ]


def _under(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


@dataclass
class LogFeed:
    """Hands every new metric and drop to its listeners."""

    log: RunLog
    readers: dict[Topic, Reader]
    listeners: list[Callable[[object], None]] = field(default_factory=list)

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog) -> AsyncIterator[Self]:
        async with (
            log.reader(Topic.DROPS, await log.ends(Topic.DROPS), skip_deleted=True) as drops,
            log.reader(Topic.METRICS, await log.ends(Topic.METRICS), skip_deleted=True) as metrics,
        ):
            yield cls(log, {Topic.DROPS: drops, Topic.METRICS: metrics})

    async def follow(self) -> NoReturn:
        while True:
            for topic, wait in ((Topic.METRICS, 0.2), (Topic.DROPS, 0)):
                for entry in await self.readers[topic].poll(wait):
                    self._tell(entry)

    async def drain(self) -> None:
        for topic, reader in self.readers.items():
            async for entry in reader.until(await self.log.ends(topic)):
                self._tell(entry)

    def _tell(self, entry: Entry) -> None:
        for listener in self.listeners:
            listener(entry.record)


def _short(reward: float) -> str:
    return f"{reward:.2f}" if abs(reward) < 1e6 else f"{reward:.2e}"
