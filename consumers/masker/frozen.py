"""The masker's models that never change: the reference and the teacher."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.admission import group_drop
from rollstream.engines.sglang.frozen import FrozenServer
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.text.model_files import fetch_model


class _Model(Protocol):
    async def score(self, trajectories: list[Trajectory]) -> NDArray[np.float32]: ...


class FrozenModels:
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
            self._servers.append(server := FrozenServer(key, url, folder, recipe.sglang.wait))
            return server
        from rollstream.consumers.masker.policy import LocalPolicy  # and with it torch

        model = LocalPolicy(recipe, path)
        self._notices.append(model.notice)
        return model
