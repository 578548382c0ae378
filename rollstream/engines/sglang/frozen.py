"""A running server that holds a reference or a teacher, and that no follower looks after."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.servers.api import Api
from rollstream.engines.servers.client import ServerDown, open_session
from rollstream.engines.servers.image_check import require_same_images
from rollstream.engines.servers.images import ServerImages
from rollstream.engines.servers.scoring import branches_of, score
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.identity import examine_frozen
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.rollouts import Trajectory

RETRY_SECONDS = 1.0

T = TypeVar("T")


class FrozenServer:
    def __init__(
        self, key: str, url: str, model: Path, wait: float, images: ServerImages | None = None
    ) -> None:
        """`key` is the recipe's for `url`. `model` needs no weights."""
        self._key, self._url, self._model, self._wait = key, url, model, wait
        self._images = images
        self._label: str | None = None
        self._max_prompt: int | None = None
        """Unset until the server has been examined since it was last away."""

    async def check(self) -> str | None:
        """Examines the server, and returns a notice if its model could not be made sure of."""
        return await self._with_retries(self._examine)

    async def score(self, trajectories: Sequence[Trajectory]) -> NDArray[np.float32]:
        """The rollouts' log-probs. Raises BadRecord only for those that it will never score."""
        branches = await asyncio.to_thread(branches_of, trajectories, self._images)

        async def attempt(api: Api) -> NDArray[np.float32]:
            if self._max_prompt is None:
                await self._examine(api)
            assert self._max_prompt is not None
            logprobs, labels = await score(api, branches, self._max_prompt)
            for label in labels:
                self._require_frozen(api, label)
            return logprobs

        return await self._with_retries(attempt)

    async def _examine(self, api: Api) -> str | None:
        await api.require_ready()
        self._require_frozen(api, await api.label())
        max_prompt, doubt = await examine_frozen(api, self._model)
        if self._images:
            await require_same_images(api, self._images, self._model)
        self._max_prompt = max_prompt
        return doubt and f"{self._key}: {doubt}"

    def _require_frozen(self, api: Api, label: str) -> None:
        if re.fullmatch(r".+/\d+", label):
            raise InputError(
                f"{api} follows a run's versions, and now has {label}: "
                "start one of its own for the frozen model"
            )
        if self._label not in (None, label):
            raise InputError(f"the weights of {api} have changed from {self._label} to {label}")
        self._label = label

    async def _with_retries(self, attempt: Callable[[Api], Awaitable[T]]) -> T:
        fault = "it has not answered"
        try:
            async with asyncio.timeout(self._wait), open_session() as session:
                while True:
                    try:
                        return await attempt(SGLangApi(session, self._url))
                    except ServerDown as error:
                        fault, self._max_prompt = str(error), None
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise RollstreamError(
                f"{self._key} could not be used for {self._wait:g} s (sglang.wait): {fault}"
            ) from None
        except InputError as error:
            raise InputError(f"{self._key}: {error}") from None
