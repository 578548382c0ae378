"""Keeps what the monitor reads of one run, so that the page can ask for any part of it."""

import secrets
from contextlib import AsyncExitStack

from rollstream.dashboard.curves import Curve, Curves
from rollstream.dashboard.following import TopicFollower
from rollstream.dashboard.layout import EVAL
from rollstream.monitor.feed import Monitor
from rollstream.monitor.points import Point
from rollstream.monitor.reading import Reading
from rollstream.runs.attach import AttachedRun
from rollstream.runs.compare import RunSummary
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Metric

_BETWEEN_PAUSES = 256


class MetricsFollower(TopicFollower):
    def __init__(self, run: AttachedRun) -> None:
        super().__init__(run.log)
        self.reading = Reading(run.recipe)
        self.summary = RunSummary()
        self.id = secrets.token_hex(4)
        self.revision = 0
        """Rises whenever a curve or the recipe may have changed."""
        self._first_recipe = run.recipe
        self._steps = Curves()
        self._monitor: Monitor | None = None

    def close(self) -> None:
        self._steps.close()

    async def read(self, stack: AsyncExitStack) -> None:
        if self._monitor is None:
            self._monitor = await stack.enter_async_context(Monitor.open(self._log))
            self._monitor.reading = self.reading
        count = 0
        async for news in self._monitor.catch_up():
            if isinstance(news, Point) and news.kind == "step":
                self._steps.add(news.version, news.values)
                self.summary.add(news)
            if isinstance(news, Point) or not isinstance(news.record, Metric | Drop):
                self.revision += 1
            if (count := count + 1) % _BETWEEN_PAUSES == 0:
                await self.pause()

    @property
    def recipe(self) -> Recipe:
        """The newest on the log, which does not say where the run's folder is."""
        newest = self.reading.recipe or self._first_recipe
        run = newest.run.model_copy(update={"dir": self._first_recipe.run.dir})
        return newest.model_copy(update={"run": run})

    def names(self) -> set[str]:
        evaluated = self.reading.evaluation_values().values()
        return {*self._steps.names, *(name for values in evaluated for name in values)}

    def curve(self, name: str) -> Curve:
        if not name.startswith(EVAL):
            return self._steps.get(name)
        evaluated = self.reading.evaluation_values().items()
        return Curve.of({version: own[name] for version, own in evaluated if name in own})
