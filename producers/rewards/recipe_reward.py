"""The recipe's whole reward: the function for a task's data set, plus the reward model."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Protocol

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


class _Rater(Protocol):
    async def start(self) -> None: ...

    async def rate(self, task: Task, transcript: Transcript) -> float: ...

    async def close(self) -> None: ...


def reward_runner(recipe: Recipe, *, inline: bool = False) -> RewardRunner:
    """`inline` runs the functions in this process, where a breakpoint works."""
    names = filter(None, [recipe.reward.function, *recipe.data.own_rewards.values()])
    context = ContextSource(recipe)
    runner = partial(InlineReward if inline else RewardPool, env=user_environment(recipe))
    functions: dict[str | None, RewardRunner] = {
        name: runner(recipe.reward.model_copy(update={"function": name}), context)
        for name in dict.fromkeys(names)
    }
    if recipe.reward.model is None:
        return _RecipeReward(recipe, functions, None)
    from rollstream.producers.rewards.model import ModelReward  # needs torch

    return _RecipeReward(recipe, functions, ModelReward(recipe))


class _RecipeReward:
    def __init__(
        self, recipe: Recipe, functions: dict[str | None, RewardRunner], model: _Rater | None
    ) -> None:
        self._settings = recipe.reward
        self._own = recipe.data.own_rewards
        self._functions = functions
        self._model = model
        self._started = AsyncExitStack()

    async def start(self) -> None:
        parts: list[RewardRunner | _Rater] = [*self._functions.values()]
        async with AsyncExitStack() as stack:
            for part in [*parts, self._model] if self._model else parts:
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
