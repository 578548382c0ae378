"""The overview of each run: what it is, its curves and its warnings."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from aiohttp import web

from rollstream.dashboard.area import json_response
from rollstream.dashboard.follower import LogFollower
from rollstream.dashboard.following import Following
from rollstream.dashboard.warnings import warnings_for
from rollstream.runs.attach import AttachedRun


class RunView:
    """One run's curves and warnings. It reads nothing until it is first asked."""

    def __init__(self, run: AttachedRun) -> None:
        self.run, self._stack = run, AsyncExitStack()
        self.following = Following(partial(LogFollower, run.log), self._stack)

    async def catch_up(self) -> None:
        await self.following.catch_up()

    async def freeze(self) -> None:
        """Answers from what it has read from now on, so that the log may be closed."""
        await self.following.freeze()

    async def close(self) -> None:
        await self._stack.aclose()


class Overview:
    """Its routes look at `views` anew for each request, so a run's view may be replaced."""

    def __init__(self, views: list[RunView]) -> None:
        self.views = views

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/overview", self.overview)]

    async def overview(self, _: web.Request) -> web.Response:
        return json_response([_overview(v.run, v.following.current()) for v in self.views])


def _overview(run: AttachedRun, follower: LogFollower) -> dict[str, Any]:
    recipe, curves, index = run.recipe, follower.curves, follower.index
    return {
        "name": recipe.run.name,
        "model": recipe.model.path,
        "algorithm": recipe.algorithm,
        "online": recipe.online,
        "offline": recipe.offline,
        "caught_up": follower.caught_up,
        "curves": curves.points(),
        "warnings": warnings_for(recipe, curves, index) if follower.caught_up else {},
    }
