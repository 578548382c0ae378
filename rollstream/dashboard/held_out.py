"""The held-out rollouts of each version."""

from aiohttp import web

from rollstream.dashboard.area import Area


class HeldOut(Area):
    def routes(self) -> list[web.RouteDef]:
        return []
