"""The overview of each run: what it is, its curves and its warnings."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from aiohttp import web

from rollstream.dashboard.area import Area, json_response
from rollstream.dashboard.follower import LogFollower
from rollstream.dashboard.following import Following
from rollstream.dashboard.warnings import warnings_for
from rollstream.runs.attach import AttachedRun


class Overview(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._following = [Following(partial(LogFollower, run.log), stack) for run in runs]

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/overview", self.overview)]

    async def overview(self, _: web.Request) -> web.Response:
        both = zip(self.runs, self._following, strict=True)
        return json_response([_overview(run, each.current()) for run, each in both])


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
