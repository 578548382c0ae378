"""What workers and gateways need from an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.events import StoredVersion
from rollstream.schemas.rollouts import Finish, Segment

Watch = Callable[[int], bool]
"""Sees each token as it is sampled, and ends the reply with it by returning True."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """Like top-p, the penalties act after the log-probs are taken."""
    grammar: str | None = None
    """In llguidance's Lark syntax. A reply under a grammar has no log-probs."""


@dataclass(frozen=True)
class Generation:
    segments: list[Segment]
    """One for each version that the reply spans. The end token, if any, is included."""
    finish: Finish


class Engine(Protocol):
    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        """Samples one reply. Many calls run at once, and cancelling one frees its place.

        Raises InputError for a grammar that cannot be followed.
        """

    async def load(self, weights: StoredVersion) -> None:
        """Switches to a version. Running replies go on under it, in a new segment."""

    async def close(self) -> None: ...
