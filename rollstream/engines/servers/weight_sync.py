"""The follower beside a server: it keeps the server on the right version, and announces it."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rollstream.concurrency import first_to_end
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.engines.servers.adapters import ADAPTERS_KEPT
from rollstream.engines.servers.api import Api
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import ServerDown, ServerRefused, ServerStateError
from rollstream.engines.servers.collective import Collective
from rollstream.engines.servers.direct import DirectFetcher
from rollstream.engines.servers.image_check import examine_images
from rollstream.engines.servers.labels import is_adapter, label_of, new_adapter_label, version_in
from rollstream.engines.servers.staging import Staging
from rollstream.log.control import ControlState
from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import InputError, RollstreamError, RunFailed, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, StoredVersion, Weights

RETRY_SECONDS = 5.0
_POLL_SECONDS = 0.25


class WeightSync:
    def __init__(
        self, recipe: Recipe, log: RunLog, api: Api, model: Path, staging: Staging
    ) -> None:
        self._recipe, self._log, self._api = recipe, log, api
        self._role = api.kind.engine
        self._logger = logging.getLogger(self._role)
        self._model, self._staging = model, staging
        self._direct = DirectFetcher(recipe, api, staging)
        self._loaded: str | None = None
        """The label of what this follower has loaded since the server last started."""
        self._as_adapter = self._has_base = False
        self._adapters: deque[str] = deque(maxlen=ADAPTERS_KEPT)
        self._has_served = False
        self._updating = asyncio.Lock()
        self._last_notice = ""

    async def run(self, *, starting: bool = False) -> NoReturn:
        """Keeps the server on its version for ever. One that is `starting` need not answer yet."""
        while True:
            try:
                await self._api.require_ready()
                routes = self._recipe.moe.routing_replay
                capabilities = await self._api.examine(self._model, routes=routes)
                await examine_images(self._api, self._recipe, self._model)
                await self._serve(capabilities)
            except ServerDown as error:
                if self._has_served or not starting:
                    await self._notice(f"waiting, since {error}")
            except InputError as error:
                if not self._has_served:
                    raise
                await self._notice(str(error))
                await asyncio.sleep(RETRY_SECONDS)
            except (ServerStateError, RunFailed):
                raise
            except RollstreamError as error:  # the server goes on while the broker is away
                self._logger.warning("%s", error)
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    @property
    def _version(self) -> int | None:
        return version_in(self._loaded, self._log.name)

    async def _serve(self, capabilities: Capabilities) -> None:
        self._capabilities, self._loaded, self._has_base = capabilities, None, False
        if layout := self._staging.adapter:
            self._as_adapter = await self._api.takes_adapters(layout)
        await self._direct.examine()
        follow = self._follow_promotions if self._recipe.promotes else self._follow_newest
        await first_to_end(follow(), self._heartbeat())

    async def _follow_newest(self) -> NoReturn:
        async with Follower.open(self._log, self._recipe) as follower:
            if not follower.newest:
                await self._load(None)
            while True:
                try:
                    await follower.load_newest(self._load, self._load_directly)
                    await follower.wait_for_newer()
                except WeightsUnreadable as error:
                    await self._keep_old_weights(error)
                    await follower.catch_up()

    async def _follow_promotions(self) -> NoReturn:
        async with ControlState.open(self._log) as control:
            while True:
                served = control.served
                try:
                    if self._version != control.served_version:
                        await self._load(served and await fetch_promoted(self._recipe, served))
                except WeightsUnreadable as error:
                    await self._keep_old_weights(error)
                await control.poll(1.0)

    async def _load(self, weights: StoredVersion | None) -> None:
        """Loads a version. None is version 0, since a server may have begun with other weights."""
        version = weights.version if weights else 0
        load = self._load_adapter if self._as_adapter else self._load_whole
        folder, paused = await load(weights, version)
        await self._report(weights, paused, direct=False)
        # Files first: asked for an adapter that it has unloaded, SGLang would read it again.
        await asyncio.to_thread(self._staging.keep_only, folder)
        if self._as_adapter:
            try:
                await self._api.unload_adapters(self._adapters, self._recipe.run.work_timeout)
            except ServerRefused as error:  # the next update tries again
                await self._notice(str(error))

    async def _load_directly(self, weights: Weights) -> bool:
        """Loads a version from the trainer's memory, if it can. A server's first is from files."""
        tensors = None if self._loaded is None else await self._direct.fetch(weights)
        if tensors is None or not (ranks := self._direct.ranks):
            return False
        label, seconds = label_of(self._log.name, weights.version), self._recipe.run.work_timeout
        async with self._updating:
            try:
                async with Collective.open(ranks) as group:
                    paused = await self._api.receive(group, tensors, label, seconds)
            except (ServerRefused, ServerDown) as error:
                self._direct.ranks = None
                if await self._api.label() != self._loaded:
                    self._loaded = None
                await self._notice(f"{error}: {self._api} gets its weights from files from now on")
                return False
            self._loaded = label
        await self._report(weights, paused, direct=True)
        return True

    async def _report(self, weights: StoredVersion | None, paused: float, *, direct: bool) -> None:
        await self._announce()
        version = weights.version if weights else 0
        values = {"version": float(version), "pause_seconds": paused, "direct": float(direct)}
        values |= {"since_commit_seconds": time.time() - weights.time} if weights else {}
        metric = Metric(role=self._role, name="update", message=self._api.url, values=values)
        await self._log.write(Topic.METRICS, metric)

    async def _load_whole(self, weights: StoredVersion | None, version: int) -> tuple[Path, float]:
        """Loads whole weights. Returns their folder, and how long the server was paused."""
        folder = await asyncio.to_thread(self._staging.prepare, weights) if weights else self._model
        async with self._updating:
            label = label_of(self._log.name, version)
            paused = await self._update(folder, label, first=weights is None)
            self._loaded = label
        return folder, paused

    async def _load_adapter(
        self, weights: StoredVersion | None, version: int
    ) -> tuple[Path, float]:
        folder = await asyncio.to_thread(self._staging.prepare_adapter, weights)
        label, seconds = new_adapter_label(self._log.name, version), self._recipe.run.work_timeout
        async with self._updating:
            has_base = self._has_base and await self._api.label() == self._loaded
            paused = 0.0 if has_base else await self._load_base()
            try:
                await self._api.load_adapter(folder, label, seconds)
            except ServerRefused as error:
                if weights:
                    raise WeightsUnreadable(str(error)) from None
                raise InputError(f"{error} (it must see {folder} under that path)") from None
            self._loaded = label
            self._adapters.append(label)
        return folder, paused

    async def _load_base(self) -> float:
        """Loads the base model, which the server may lack. An earlier adapter goes on serving."""
        if (label := await self._own_label()) and label not in self._adapters:
            self._adapters.append(label)
        paused = await self._update(self._model, label or f"{self._log.name}-base", first=True)
        self._has_base = True
        return paused

    async def _update(self, folder: Path, label: str, first: bool) -> float:
        try:
            return await self._api.update(folder, label, self._recipe.run.work_timeout)
        except ServerRefused as error:
            if first or "weights iterator" in str(error):
                raise InputError(f"{error}. It must see {folder} under that path") from None
            raise WeightsUnreadable(str(error)) from None

    async def _keep_old_weights(self, error: WeightsUnreadable) -> None:
        """Goes on serving the old weights until the version is mended or replaced."""
        if self._version is None:
            async with self._updating:
                self._loaded = await self._own_label()
                if self._loaded:
                    await self._api.resume()  # a follower may have died
            await (self._load(None) if self._version is None else self._announce())
        await self._notice(f"{error}: {self._api} goes on serving version {self._version}")
        await asyncio.sleep(RETRY_SECONDS)

    async def _heartbeat(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._version is None:
                continue
            if not self._updating.locked():
                loaded, label = self._loaded, await self._api.label()
                if label != loaded and loaded == self._loaded and not self._updating.locked():
                    if "/" in label:
                        raise ServerStateError(f"another follower has put {label} on {self._api}")
                    raise ServerDown(f"{self._api} has restarted")
            await self._announce()

    async def _own_label(self) -> str | None:
        """The server's label, if it has a version of this run in the form that this loads."""
        label = await self._api.label()
        known = version_in(label, self._log.name) is not None
        return label if known and is_adapter(label) == self._as_adapter else None

    async def _announce(self) -> None:
        assert self._version is not None
        announcement = self._capabilities.announce(self._api.url, self._version, self._role)
        await self._log.write(Topic.METRICS, announcement)
        if not self._has_served:
            self._has_served = True
            await self._log.report(self._role, "ready", self._api.url)
        elif self._last_notice.startswith("waiting"):
            await self._notice(f"{self._api} is back, on version {self._version}")

    async def _notice(self, message: str) -> None:
        if message != self._last_notice:
            self._last_notice = message
            self._logger.warning("%s", message)
            with suppress(RollstreamError):
                await self._log.report(self._role, "notice", message)
