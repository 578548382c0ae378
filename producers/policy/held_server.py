"""A server that one process holds at one version: the evaluator's, or a command's.

It is never announced, and its labels are no run's, so no worker or gateway takes a reply from it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from rollstream.concurrency import first_to_end
from rollstream.engines.interface import Generation, Sampling, Watch
from rollstream.engines.servers.api import Api
from rollstream.engines.servers.client import ANSWER_SECONDS, ServerDown, ServerStateError
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.servers.labels import label_of, new_adapter_label
from rollstream.engines.servers.staging import Staging
from rollstream.schemas.errors import InputError, RollstreamError, one_line
from rollstream.schemas.records import StoredVersion

WATCH_SECONDS = 1.0


class HeldServer:
    """An engine whose every reply is of the version that it last loaded, or else an error."""

    def __init__(self, api: Api, engine: ServerEngine, model: Path, staging: Staging) -> None:
        self._api, self._engine, self._model, self._staging = api, engine, model, staging
        self._name = engine.router.run
        self._version = 0
        self._label: str | None = None
        """None from the start of a load until that has succeeded."""
        self._fault: RollstreamError | None = None
        self._lost = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    async def start(
        self, seconds: float, *, routes: bool, ended: Callable[[], Awaitable[NoReturn]] | None
    ) -> None:
        """Loads version 0. A load may take `seconds`. `ended` raises once the server has exited."""
        self._seconds = seconds
        self._watcher = asyncio.create_task(self._watch(ended))
        self._capabilities = await self._api.examine(self._model, routes=routes)
        layout = self._staging.adapter
        self._as_adapter = layout is not None and await self._api.takes_adapters(layout)
        if self._as_adapter:
            await self._update(self._model, f"{self._name}-base", seconds)
        await self.load_base()

    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        if self._label is None:
            raise ServerStateError(f"{self._api} has no version, since a load has failed")
        try:
            sampled = self._engine.generate(prompt, sampling, watch)
            return await first_to_end(self._raise_when_lost(), sampled)
        except InputError:
            raise
        except RollstreamError as error:
            self._lose(error)
            raise

    async def load_base(self) -> None:
        await self.load(None)

    async def load(self, weights: StoredVersion | None) -> None:
        """Switches to a version while nothing samples. None is version 0."""
        api, staging, version = self._api, self._staging, weights.version if weights else 0
        if self._label:
            await self.require_held()
        if self._as_adapter:
            folder = await asyncio.to_thread(staging.prepare_adapter, weights)
            label, load = new_adapter_label(self._name, version), api.load_adapter
        else:
            folder = await asyncio.to_thread(staging.prepare, weights) if weights else self._model
            label, load = label_of(self._name, version), self._update
        before, self._label = self._label, None
        await load(folder, label, self._seconds)
        await self._route_to(version)
        self._label, self._version = label, version
        await asyncio.to_thread(staging.keep_only, folder)
        if self._as_adapter:
            # The router may still ask for the one before, if both are of one version.
            await api.unload_adapters({label, before or label}, self._seconds)

    async def require_held(self) -> None:
        """Raises if any reply since the load may have failed by the server's fault."""
        if self._fault is None:
            await self._check_label()
        if self._fault:
            raise self._fault

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _update(self, folder: Path, label: str, seconds: float) -> None:
        await self._api.update(folder, label, seconds)

    async def _route_to(self, version: int) -> None:
        api, router = self._api, self._engine.router
        router.hear(self._capabilities.announce(api.url, version, api.kind.engine))
        try:
            await router.wait_until(lambda: router.versions == [version], 2 * ANSWER_SECONDS)
        except TimeoutError:
            raise ServerDown(f"{api} does not say that it has version {version}") from None

    async def _check_label(self) -> None:
        if (
            (own := self._label)
            and own != (found := await self._api.label())
            and own is self._label
        ):
            self._lose(
                ServerStateError(
                    f"{self._api} has {one_line(found, 200)} in place of version {self._version}: "
                    "it has restarted, or another process has loaded weights into it"
                )
            )

    async def _watch(self, ended: Callable[[], Awaitable[NoReturn]] | None) -> None:
        async def check_labels() -> NoReturn:
            while True:
                await asyncio.sleep(WATCH_SECONDS)
                with suppress(ServerDown):  # replies wait for it, as in a run
                    await self._check_label()

        async def wait_for_exit() -> None:
            await (ended() if ended else asyncio.Future[None]())

        try:
            await first_to_end(wait_for_exit(), check_labels())
        except RollstreamError as error:
            self._lose(error)

    def _lose(self, fault: RollstreamError) -> None:
        self._fault = self._fault or fault
        self._lost.set()

    async def _raise_when_lost(self) -> NoReturn:
        await self._lost.wait()
        assert self._fault is not None
        raise self._fault
