"""The recipe's whole reward: the function for a task's data set, plus the reward model."""

from contextlib import AsyncExitStack

from rollstream.producers.rewards.interface import (
    RewardFailed,
    RewardRunner,
    Sampled,
    Score,
    Transcript,
    score_of_parts,
)
from rollstream.producers.rewards.runners import ContextSource, InlineReward, RewardPool
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task


def reward_runner(recipe: Recipe, *, inline: bool = False) -> RewardRunner:
    """The recipe's reward. `inline` runs it in this process, where a breakpoint works."""
    return _RecipeReward(recipe, InlineReward if inline else RewardPool)


class _RecipeReward:
    def __init__(self, recipe: Recipe, runner: type[InlineReward | RewardPool]) -> None:
        self._settings, self._own = recipe.reward, recipe.data.own_rewards
        context, env = ContextSource(recipe), user_environment(recipe)
        self._functions: dict[str | None, RewardRunner] = {
            name: runner(recipe.reward.model_copy(update={"function": name}), context, env)
            for name in dict.fromkeys([recipe.reward.function, *self._own.values()])
            if name
        }
        self._model = None
        if recipe.reward.model is not None:
            from rollstream.producers.rewards.model import ModelReward  # needs torch

            self._model = ModelReward(recipe)
        self._started = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            for part in (*self._functions.values(), self._model):
                if part:
                    stack.push_async_callback(part.close)
                    await part.start()
            self._started = stack.pop_all()

    async def close(self) -> None:
        await self._started.aclose()

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        function = self._functions.get(self._own.get(task.dataset or "") or self._settings.function)
        if function is None and self._functions and self._model is None:
            problem = "is in no set with a reward of its own: set reward.function"
            raise RewardFailed("reward_error", f"{task.source} {problem}")
        score = await function.score(task, transcript, sampled) if function else Score(0.0, {})
        if self._model is None:
            return score
        rating = await self._model.rate(task, transcript)
        parts = score.parts | ({"function": score.total} if function else {})
        parts |= {"model": rating, "reward": score.total + self._settings.model_weight * rating}
        return score_of_parts(parts, task)
