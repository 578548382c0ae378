"""The held-out rows of each version, and two versions side by side."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict

from rollstream.dashboard.area import Area, json_response, query_of
from rollstream.log.topics import Topic
from rollstream.runs import held_out
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.base import Count

PAGE = 10


class _Page(BaseModel):
    model_config = ConfigDict(extra="forbid")

    set_name: str | None = None
    search: str = ""
    offset: Count = 0


class _Rows(_Page):
    version: Count
    only: str | None = None
    order: str = "worst"


class _Pair(_Page):
    before: Count
    after: Count
    change: str | None = None


class HeldOut(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._read_to: dict[int, int] = {}
        self._measured: dict[int, dict[str, Any]] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/held_out_versions", self.versions),
            web.get("/api/held_out_rows", self.rows),
            web.get("/api/held_out_pair", self.pair),
        ]

    async def versions(self, _: web.Request) -> web.Response:
        """What an open page asks again and again, so it has no figures."""
        fields = ("version", "time", "best", "current", "sets")
        measured = sorted((await self._by_version()).items())
        return json_response([{name: each[name] for name in fields} for _, each in measured])

    async def rows(self, request: web.Request) -> web.Response:
        wanted = query_of(request, _Rows)
        found = await held_out.rows(self.run.log, **dict(wanted), limit=PAGE)
        return await self._with_figures(found, wanted.version)

    async def pair(self, request: web.Request) -> web.Response:
        wanted = query_of(request, _Pair)
        found = await held_out.compare(self.run.log, **dict(wanted), limit=PAGE)
        return await self._with_figures(found, wanted.before, wanted.after)

    async def _with_figures(self, found: dict[str, Any], *versions: int) -> web.Response:
        measured = await self._by_version()
        return json_response(found | {"page": PAGE, "measured": [measured[v] for v in versions]})

    async def _by_version(self) -> dict[int, dict[str, Any]]:
        if (ends := await self.run.log.ends(Topic.CONTROL)) != self._read_to:
            measured = await held_out.measured(self.run.log)
            self._read_to, self._measured = ends, {each["version"]: each for each in measured}
        return self._measured
