"""What the areas of the dashboard have in common."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel
from pydantic_core import to_json

from rollstream.runs.attach import AttachedRun

Query = TypeVar("Query", bound=BaseModel)


class Area:
    """One part of the page's API, with its own state. What is put on `stack` is closed with it."""

    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        self.runs, self.run, self.stack = runs, runs[0], stack

    def routes(self) -> list[web.RouteDef]:
        """The token may GET them, and only the admin key may POST."""
        raise NotImplementedError

    async def catch_up(self) -> None:
        """Returns once what the area follows in the background is up to date."""


def query_of(request: web.Request, model: type[Query]) -> Query:
    return model.model_validate({k: v for k, v in request.query.items() if k != "token"})


def json_response(value: object, status: int = 200) -> web.Response:
    body = to_json(value, inf_nan_mode="null")
    return web.Response(body=body, status=status, content_type="application/json")
