"""The reward function in child processes."""

from rollstream.producers.rewards.function import Score, Transcript, function_name, to_score
from rollstream.producers.user_code.loading import REWARD
from rollstream.producers.user_code.pool import CallPool
from rollstream.producers.user_code.process import UserFunction
from rollstream.schemas.events import Task
from rollstream.schemas.recipe_data import RewardSettings


class RewardPool(CallPool):
    def __init__(self, settings: RewardSettings) -> None:
        name = function_name(settings)
        super().__init__(UserFunction(name, REWARD, settings.timeout, settings.workers))
        self._settings = settings

    async def score(self, task: Task, transcript: Transcript) -> Score:
        return to_score(await self.call([task.row, transcript]), self._settings, task)
