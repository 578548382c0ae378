"""The masker's models that never change: the reference and the teacher."""

from rollstream.consumers.policy import LocalPolicy
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample


class FrozenModels:
    def __init__(self, recipe: Recipe) -> None:
        self._columns = recipe.frozen_paths
        self._models = {path: LocalPolicy(recipe, path) for path in set(self._columns.values())}
        self.notices = [model.notice for model in self._models.values() if model.notice]

    async def add_logprobs(self, sample: Sample) -> Sample:
        scores = {path: await m.score(sample.trajectories) for path, m in self._models.items()}
        return sample.model_copy(update={name: scores[p] for name, p in self._columns.items()})
