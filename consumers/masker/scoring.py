"""Scoring groups with the policy on its servers, and with the reference and the teacher."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.admission import group_drop
from rollstream.consumers.masker.spot_checks import rounding_bound
from rollstream.engines.follower import Follower
from rollstream.engines.servers.client import KeyRefused, ServerDown, ServerRefused
from rollstream.engines.servers.engine import MAX_ATTEMPTS
from rollstream.engines.servers.images import ServerImages, server_images
from rollstream.engines.servers.labels import version_in
from rollstream.engines.servers.router import Router
from rollstream.engines.servers.scoring import Branch, branches_of, score
from rollstream.engines.sglang.frozen import FrozenServer
from rollstream.schemas.errors import BadRecord, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Group, Sample, Trajectory
from rollstream.text.model_files import fetch_model


class ServedPolicy:
    """The run's own model as its servers have it, so that the masker need hold none."""

    def __init__(
        self,
        recipe: Recipe,
        router: Router,
        notify: Callable[[str], Awaitable[None]],
        images: ServerImages | None = None,
    ) -> None:
        self.rounding = rounding_bound(recipe.model.dtype, on_cpu=recipe.model.device == "cpu")
        self._promoted = recipe.promotes
        self._router = router
        self._notify = notify
        self._images = images
        self._reported: set[str] = set()

    async def score_group(
        self, group: Group, follower: Follower
    ) -> tuple[NDArray[np.float32], int] | None:
        """Log-probs and their version. None leaves the masking to the trainer."""
        if not self._promoted:  # or the servers may never get the newest
            self._router.least_version = follower.newest
        try:
            branches = await asyncio.to_thread(branches_of, group.trajectories, self._images)
            logprobs, version = await self._score(branches)
        except BadRecord as fault:
            if fault.reason not in self._reported:
                self._reported.add(fault.reason)
                await self._notify(f"only the trainer masks groups like {group.group}: {fault}")
            return None
        # After a rollback, a server is behind the group.
        return (logprobs, version) if version >= group.versions[-1] else None

    async def _score(self, branches: list[Branch]) -> tuple[NDArray[np.float32], int]:
        longest = max((each.tokens for each in branches), key=len)
        for _ in range(MAX_ATTEMPTS):
            try:
                async with self._router.lease(longest) as server:
                    api = server.api
                    logprobs, labels = await score(api, branches, server.capabilities.max_prompt)
                    version, *others = (version_in(each, self._router.run) for each in labels)
                    if version is None or None in others:
                        raise ServerDown(f"{api} has weights that are not this run's")
                    if not others:
                        return logprobs, version
                    fault = f"{api} was updated in the middle of it"
            except ServerDown as error:
                fault = str(error)
            except KeyRefused as error:
                raise RunFailed(str(error)) from None
            except ServerRefused as error:
                raise BadRecord("refused", str(error)) from None
        raise BadRecord("failed", f"scoring it failed {MAX_ATTEMPTS} times: {fault}")


class _Model(Protocol):
    async def score(self, trajectories: list[Trajectory]) -> NDArray[np.float32]: ...


class FrozenModels:
    """The masker's models that never change: the reference and the teacher."""

    def __init__(self, recipe: Recipe) -> None:
        self._servers: list[FrozenServer] = []
        self._notices: list[str | None] = []
        # Servers come first, since they may drop a group.
        fields = sorted(recipe.frozen_in_masker, key=lambda field: field not in recipe.frozen_urls)
        self._sources = {f: (recipe.frozen_paths[f], recipe.frozen_urls.get(f)) for f in fields}
        self._models: dict[tuple[str, str | None], _Model] = {}
        for field, source in self._sources.items():
            if source not in self._models:
                self._models[source] = self._open(recipe, field, *source)

    async def check(self) -> list[str]:
        """Waits for the servers, and returns the notices for the user."""
        notices = self._notices + [await server.check() for server in self._servers]
        return [notice for notice in notices if notice]

    async def add_logprobs(self, sample: Sample) -> Sample | Drop:
        try:
            scores = {key: await m.score(sample.trajectories) for key, m in self._models.items()}
        except BadRecord as fault:
            detail = f"{fault}: without reference.url and teacher.url, the masker scores it itself"
            return group_drop(sample, "masker", fault.reason, detail)
        return sample.model_copy(update={f: scores[key] for f, key in self._sources.items()})

    def _open(self, recipe: Recipe, field: str, path: str, url: str | None) -> _Model:
        if url:
            key, folder = field.replace("_logprobs", ".url"), fetch_model(path, weights=False)
            server = FrozenServer(key, url, folder, recipe.sglang.wait, server_images(recipe))
            self._servers.append(server)
            return server
        from rollstream.consumers.masker.local_policy import LocalPolicy  # and with it torch

        model = LocalPolicy(recipe, path)
        self._notices.append(model.notice)
        return model
