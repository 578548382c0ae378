"""A version's way from the trainer's memory to a server, with no file in between."""

import asyncio
import logging
import secrets
import time

from rollstream.engines.servers.api import Api
from rollstream.engines.servers.collective import shares_loopback
from rollstream.engines.servers.staging import Staging
from rollstream.processes.limits import spare_memory
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Offer, Weights
from rollstream.store.offers import NotOffered, Tensors, fetch_shares

_GPUS_ON_A_HOST = 8
_SLOW_SECONDS = 2


class DirectFetcher:
    """Fetches versions for one server. Each is held whole, and verified before it is loaded."""

    def __init__(self, recipe: Recipe, api: Api, staging: Staging) -> None:
        self._recipe, self._api, self._staging = recipe, api, staging
        self._logger = logging.getLogger(api.kind.engine)
        self._name = secrets.token_hex(8)
        self._not_before = 0.0
        self._last_cause = ""
        self.ranks: int | None = None
        """How many of the server's processes receive a version. None if it takes only files."""

    async def examine(self) -> None:
        self.ranks = None
        if not self._recipe.offers_shares:
            return
        if not await asyncio.to_thread(shares_loopback, self._api.url, self._api.kind.engine):
            self._tell("it runs on another host, in another container or as another user")
        elif not (ranks := await self._api.receiving_ranks()):
            self._tell("in its layout it takes no broadcast")
        else:
            self.ranks = ranks

    async def fetch(self, event: Weights) -> Tensors | None:
        """The version under the server's names, or None if it has to come from files."""
        if not (self.ranks and event.offer) or (began := time.monotonic()) < self._not_before:
            return None
        try:
            self._require_room(event.offer)
            shares = await asyncio.to_thread(fetch_shares, event, event.offer, self._name)
            tensors = await asyncio.to_thread(self._staging.for_server, event, shares)
        except (NotOffered, WeightsUnreadable) as error:
            # Behind a firewall, every version would first wait for a time-out.
            if (wasted := time.monotonic() - began) > _SLOW_SECONDS:
                self._not_before = time.monotonic() + 20 * wasted
            self._tell(str(error))
            return None
        self._last_cause = ""
        return tensors

    def _require_room(self, offer: Offer) -> None:
        """This host's followers share what is spare."""
        servers = self._recipe.servers
        most = _GPUS_ON_A_HOST // (self.ranks or 1)
        followers = max(1, min(len(servers.urls) or servers.servers or most, most))
        if sum(rank.size for rank in offer.ranks) * followers > spare_memory():
            raise NotOffered("this host has too little free memory to hold a version")

    def _tell(self, cause: str) -> None:
        if cause != self._last_cause:
            self._last_cause = cause
            self._logger.warning("%s gets its weights from files: %s", self._api, cause)
