"""The reward function in child processes."""

from rollstream.producers.rewards.context import ContextSource
from rollstream.producers.rewards.function import (
    Sampled,
    Score,
    Transcript,
    function_name,
    to_score,
)
from rollstream.producers.user_code.environment import user_environment
from rollstream.producers.user_code.loading import REWARD
from rollstream.producers.user_code.pool import CallPool
from rollstream.producers.user_code.process import UserFunction
from rollstream.schemas.recipe.data import RewardSettings
from rollstream.schemas.records import Task


class RewardPool(CallPool):
    def __init__(
        self,
        settings: RewardSettings,
        context: ContextSource | None = None,
        env: dict[str, str] | None = None,
    ) -> None:
        name, env = function_name(settings), user_environment() if env is None else env
        super().__init__(UserFunction(name, REWARD, settings.timeout, settings.workers, env))
        self._settings = settings
        self._context = context or ContextSource()

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        arguments: list[object] = [task.row, transcript]
        if self.foreign:
            arguments.append(await self._context.of(task, transcript, sampled))
        return to_score(await self.call(arguments), self._settings, task)
