"""Turns the reading of a run's log into events: its start-up, its steps and its warnings."""

import asyncio
import os
import shlex
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn, Self

from rollstream.algorithms.admission import cause_and_remedy, explain_streak
from rollstream.events import Event, Kind, Listener
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.monitor.feed import Monitor, News
from rollstream.monitor.points import Point
from rollstream.monitor.reading import Reading
from rollstream.monitor.step_line import step_line
from rollstream.monitor.warnings import Announced, RunWarning
from rollstream.runs.before_after import exchange_lines, sample_of
from rollstream.schemas.base import ticket_number
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES
from rollstream.schemas.records import Drop, Metric
from rollstream.text.decoding import Decoder

# A healthy run drops groups for these reasons, so they are counted and not announced.
_ROUTINE_DROPS = {"no_signal", "stale", "unrated", "forgotten"}
_MAX_WARNINGS = 100
_SILENT_SECONDS = 60
_SAMPLE_SECONDS = 5
_RESUME_RECORDS = 100_000
"""How far back a resumed run reads, for the groups that were still on their way to a step."""


class Reporter:
    """Gives a listener an event for each notice, and for each record that is worth a line."""

    def __init__(self, recipe: Recipe, listener: Listener) -> None:
        self.recipe = recipe
        self._listener = listener
        self._began = self._last_line = time.monotonic()
        self.reading = Reading(recipe)
        """A feed puts its own here."""
        self._announced = Announced()
        self._drops: Counter[str] = Counter()
        self._streak: list[Drop] = []
        self._warned: set[str] = set()
        self._has_stepped = False

    def emit(
        self, kind: Kind, text: str, role: str | None = None, values: Mapping[str, float] = {}
    ) -> None:
        self._last_line = time.monotonic()
        self._listener(Event(kind, text, self._last_line - self._began, role, dict(values)))

    def notice(self, text: str) -> None:
        self.emit("warning" if text.startswith("warning: ") else "notice", text)

    def show(self, news: object) -> None:
        """Takes a record that the reading has had, or a point that it has made."""
        if isinstance(news, Drop):
            self._on_drop(news)
        elif isinstance(news, Metric):
            self._on_metric(news)
        elif isinstance(news, Point) and news.kind == "step":
            self._on_step(news)

    async def warn(self, log: RunLog) -> None:
        """Gives each of the reading's warnings once, and again only after it had cleared."""
        history = self.reading.history
        for warning in self._announced.new(self.reading.warnings(), history.groups_seen):
            sample = await self._sample_lines(log, warning)
            self._announced.add(warning)
            values = {"version": self.reading.version, "groups": history.groups_seen}
            self.emit("warning", f"warning: {warning.text}", values=values)
            for line in sample:
                self.emit("detail", line)

    async def _sample_lines(self, log: RunLog, warning: RunWarning) -> list[str]:
        # Users' conversations stay out of up.log, where `forget` could not erase them.
        if not self.recipe.online:
            with suppress(RollstreamError, OSError):  # a timeout too: the warning matters more
                async with asyncio.timeout(_SAMPLE_SECONDS):
                    decoder = await asyncio.to_thread(self._decoder)
                    if exchange := await sample_of(log, warning, decoder):
                        return exchange_lines(*exchange)
        if not warning.group:
            return []
        return [f"  see `rollstream explain {self._folder} {shlex.quote(warning.group)}`"]

    def _decoder(self) -> Decoder:
        return Decoder.of_model(self.recipe.model.path)

    def _on_drop(self, drop: Drop) -> None:
        if drop.scope == "group":
            self._drops[drop.reason] += 1
            # Without tickets no dispatcher stops the run, so it must not wait in silence.
            if not self.recipe.data.has_tasks and drop.reason not in ("unrated", "forgotten"):
                self._streak.append(drop)
                if len(self._streak) == self.recipe.run.patience:
                    count = self._drops.total() - self._drops["unrated"] - self._drops["forgotten"]
                    self.notice(f"warning: {explain_streak(self._streak, count)}")
                    self._streak.clear()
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
                first, *sets = metric.message.split("\n")
                self.emit("evaluation", first, metric.role, values)
                for line in sets:
                    self.emit("detail", line)

    def _on_step(self, step: Point) -> None:
        values, eta = {"version": float(step.version)} | step.values, self.reading.eta
        if eta is not None:
            values["eta_seconds"] = eta
        self.emit("step", step_line(step, self.recipe, eta), "trainer", values)
        self._drops.clear()
        self._streak.clear()
        self._has_stepped = True

    def _break_a_silence(self) -> None:
        """Says that the run still goes, ever more rarely, so that long steps are not drowned."""
        now = time.monotonic()
        if now - self._last_line > max(_SILENT_SECONDS, (now - self._began) / 4):
            hint = f"`rollstream status {self._folder}` names the bottleneck"
            self.notice(f"still going: {self.reading.activity()}. {hint}")

    @property
    def _folder(self) -> str:
        path = self.recipe.run.folder
        return shlex.quote(min(os.path.relpath(path), str(path), key=len))

    def _on_ready(self, role: str, address: str) -> None:
        recipe, line = self.recipe, f"{role} is ready"
        has_outside_agents = recipe.online or (recipe.agent and recipe.agent.remote)
        if role in ("gateway", *SERVER_ENGINES):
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


@dataclass
class LogFeed:
    """Hands every new metric and drop to its listeners, and has a reporter tell of them."""

    log: RunLog
    monitor: Monitor
    listeners: list[Callable[[object], None]] = field(default_factory=list)
    _reporter: Reporter | None = None
    _may_warn: bool = False

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog) -> AsyncIterator[Self]:
        async with Monitor.open(log, last=_RESUME_RECORDS) as monitor:
            async for _ in monitor.catch_up():
                pass
            yield cls(log, monitor)

    def report_to(self, reporter: Reporter) -> None:
        self._reporter = reporter
        reporter.reading = self.monitor.reading

    async def follow(self) -> NoReturn:
        while True:
            for news in await self.monitor.poll(0.2):
                self._tell(news)
            await self._warn()

    async def drain(self) -> None:
        async for news in self.monitor.catch_up():
            self._tell(news)
        self._may_warn = True  # the last evaluation's record may have come after its metric
        await self._warn()

    def _tell(self, news: News) -> None:
        item = news if isinstance(news, Point) else news.record
        if self._reporter:
            self._reporter.show(item)
        if isinstance(item, Metric | Drop):
            for listener in self.listeners:
                listener(item)
        is_group = isinstance(item, Metric) and item.name == "group"
        self._may_warn |= is_group or isinstance(item, Point | Drop)

    async def _warn(self) -> None:
        if self._reporter and self._may_warn:
            await self._reporter.warn(self.log)
            self._may_warn = False
