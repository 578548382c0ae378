"""Keeps what the monitor reads of one run, so that the page can ask for any part of it."""

import secrets
from collections import defaultdict
from contextlib import AsyncExitStack

from rollstream.dashboard.curves import Curve, Curves
from rollstream.dashboard.following import TopicFollower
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
        self._evaluated: tuple[int, dict[str, Curve]] = (-1, {})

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
        return {*self._steps.names, *self._evaluations()}

    def curve(self, name: str) -> Curve:
        return self._evaluations().get(name) or self._steps.get(name)

    def _evaluations(self) -> dict[str, Curve]:
        """Taken from the reading anew after each change, since a measurement may be replaced."""
        if self._evaluated[0] != self.revision:
            points: dict[str, dict[int, float]] = defaultdict(dict)
            for version, values in self.reading.evaluation_values().items():
                for name, value in values.items():
                    points[name][version] = value
            self._evaluated = self.revision, {name: Curve.of(own) for name, own in points.items()}
        return self._evaluated[1]
