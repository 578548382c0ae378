"""A local engine that has its GPU only some of the time."""

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Generation, Sampling, Watch
from rollstream.engines.local.engine import LocalEngine
from rollstream.model.turns import Turns
from rollstream.schemas.records import StoredVersion


class EngineInTurns:
    """Replies ask for turns, and pause between them. A version loads in or out of a turn."""

    def __init__(self, engine: LocalEngine, turns: Turns) -> None:
        self._engine, self._turns = engine, turns
        turns.wake, turns.sleep = engine.wake, engine.sleep

    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        with self._turns.wanting():
            return await self._engine.generate(prompt, sampling, watch)

    async def load(self, weights: StoredVersion) -> None:
        await self._engine.load(weights)

    async def close(self) -> None:
        await self._engine.close()
