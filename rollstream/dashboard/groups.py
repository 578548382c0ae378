"""The routes that find groups and tasks, and the index that they share."""

import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from sqlite3 import Connection
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from rollstream.dashboard.area import Area, json_response, query_of
from rollstream.dashboard.following import Following, TopicFollower
from rollstream.dashboard.group_view import group_view
from rollstream.log.parts import Entry
from rollstream.log.topics import Topic
from rollstream.runs import group_search
from rollstream.runs.attach import AttachedRun
from rollstream.runs.group_reading import Order
from rollstream.runs.group_search import PAGE, GroupQuery, drops_of, find_groups, group_row
from rollstream.runs.index import TOPICS, GroupIndex
from rollstream.runs.task_queries import RepliesQuery, TaskQuery, task_and_groups
from rollstream.runs.tasks import TaskReport, is_trimmed
from rollstream.schemas.base import MAX_DETAIL_CHARS


class GroupFollower(TopicFollower):
    topics = TOPICS

    def __init__(self, run: AttachedRun) -> None:
        super().__init__(run.log)
        self.index = GroupIndex.for_log(run.log, run.recipe)
        self.report = TaskReport(run.log, self.index, trimmed=False)
        self._id = secrets.token_hex(4)

    @property
    def state(self) -> dict[str, Any]:
        """`reading` changes when the log is read anew, and the page must drop what it has."""
        return {"reading": self._id, "caught_up": self.caught_up}

    async def run(self) -> None:
        self.report = replace(self.report, trimmed=await is_trimmed(self.report.log))
        await super().run()
        self.close()  # it holds what `forget` has erased, and no page may be open to ask again

    def add(self, topic: Topic, entry: Entry) -> None:
        self.index.add(topic, entry)

    async def pause(self) -> None:
        await super().pause()
        await self.index.keep_up()

    def close(self) -> None:
        self.index.close()


_shared: WeakKeyDictionary[AsyncExitStack, tuple[AttachedRun, Following[GroupFollower]]]
_shared = WeakKeyDictionary()


def following_index(run: AttachedRun, stack: AsyncExitStack) -> Following[GroupFollower]:
    """The one index of a run for all the areas that have this stack."""
    if stack not in _shared or _shared[stack][0] is not run:
        _shared[stack] = run, Following(lambda: GroupFollower(run), stack)
    return _shared[stack][1]


async def outcomes_of(
    run: AttachedRun, stack: AsyncExitStack, names: Sequence[str]
) -> dict[str, dict[str, Any]] | None:
    """What became of those of these groups that the log has. None while it is being read."""
    follower = following_index(run, stack).current()
    return await follower.index.ask(group_search.outcomes_of, names) if follower.caught_up else None


class _OneGroup(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=MAX_DETAIL_CHARS)
    order: Order = "log"


class Groups(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._following = following_index(self.run, stack)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/groups", self.groups),
            web.get("/api/place", self.place),
            web.get("/api/group", self.group),
            web.get("/api/tasks", self.tasks),
            web.get("/api/task", self.task),
            web.get("/api/replies", self.replies),
        ]

    async def catch_up(self) -> None:
        if self._following.has_begun:
            await self._following.catch_up()

    async def groups(self, request: web.Request) -> web.Response:
        wanted, follower = query_of(request, GroupQuery), self._following.current()
        state, found = follower.state, await follower.index.ask(find_groups, wanted)
        return json_response(state | found | {"page": PAGE, "rollouts": follower.index.rollouts})

    async def place(self, request: web.Request) -> web.Response:
        """The group's row in the index, which tells the page cheaply whether it has changed."""
        name, follower = query_of(request, _OneGroup).name, self._following.current()

        def look_up(db: Connection) -> dict[str, Any]:
            return {"group": group_row(db, name), "drops": drops_of(db, name)}

        return json_response(follower.state | await follower.index.ask(look_up))

    async def group(self, request: web.Request) -> web.Response:
        wanted, index = query_of(request, _OneGroup), self._following.current().index
        return json_response(await group_view(index, self.run.log, wanted.name, wanted.order))

    async def tasks(self, request: web.Request) -> web.Response:
        wanted, follower = query_of(request, TaskQuery), self._following.current()
        return json_response(follower.state | await follower.report.find(**dict(wanted)))

    async def task(self, request: web.Request) -> web.Response:
        """As `replies`, but from the index alone, so that the page may ask often."""
        wanted, follower = query_of(request, RepliesQuery), self._following.current()
        return json_response(follower.state | await follower.index.ask(task_and_groups, wanted))

    async def replies(self, request: web.Request) -> web.Response:
        report = self._following.current().report
        return json_response(await report.replies(**dict(query_of(request, RepliesQuery))))
