"""What a rollout worker needs from an engine."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.events import Weights
from rollstream.schemas.rollouts import Finish, Segment


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Generation:
    segments: list[Segment]
    """One for each version that the reply spans. The end token, if any, is included."""
    finish: Finish


class Engine(Protocol):
    async def generate(self, prompt: NDArray[np.int32], sampling: Sampling) -> Generation:
        """Samples one reply. Many calls run at once, and cancelling one frees its place."""

    async def load(self, weights: Weights) -> None:
        """Switches to a version. Running replies go on under it, in a new segment."""

    async def close(self) -> None: ...
