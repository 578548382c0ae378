"""What workers and gateways need from an engine.

A new one is a function from an `EngineSetup` to an `Engine`, which a recipe names as
`module:function`. Its replies are then checked, and LoRA is merged for it. To give it a short name
too, have `RolloutSettings._names_an_engine` (schemas/recipe/run.py) return the long one for that.
One with servers of its own needs a role too, like `vllm` in roles.py, and an `Api` in remote.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import StoredVersion
from rollstream.schemas.rollouts import Finish, Segment

Watch = Callable[[int], bool]
"""Sees each token as it is sampled, and ends the reply with it by returning True."""
Alternatives = tuple[tuple[int, float], ...]
"""Token ids with their log-probs, the likeliest first."""


class ScoredToken(int):
    """What a watch is given when `Sampling.top_logprobs` is set. A greedy token's log-prob is that
    of temperature 1.
    """

    logprob: float
    top: Alternatives

    def __new__(cls, token: int, logprob: float, top: Alternatives = ()) -> Self:
        scored = super().__new__(cls, token)
        scored.logprob, scored.top = logprob, top
        return scored


@dataclass(frozen=True)
class EngineSetup:
    """What the function that `rollout.engine` names is given."""

    model: Path
    """The Hugging Face folder of version 0."""
    device: str
    dtype: str
    vocab_size: int
    context_length: int
    end_tokens: frozenset[int]
    max_batch: int
    options: Mapping[str, bool | int | float | str]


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
    """In llguidance's Lark syntax. Log-probs under it are over the allowed tokens alone."""
    routes: bool = False
    """Whether to record the experts that each token was routed to."""
    images: tuple[bytes, ...] = field(default=(), repr=False)
    """The files of the prompt's images, in order. Their tokens are in the prompt already."""
    top_logprobs: int | None = None
    """Asks for `ScoredToken`s with this many alternatives. An engine need not give them."""

    @property
    def is_penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)


@dataclass(frozen=True)
class Generation:
    segments: list[Segment]
    """Cut wherever the version changes, and around what a grammar forced. The end token, if any, is
    included."""
    finish: Finish
    prompt_experts: NDArray[np.int16] | None = None
    """As `Segment.experts`, for the prompt. Nothing comes before its first token, which has -1."""


class Engine(Protocol):
    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        """Samples one reply. Many calls run at once, and cancelling one frees its place.

        Raises InputError for a grammar that cannot be followed.
        """

    async def load(self, weights: StoredVersion) -> None:
        """Switches to a version, whose `uri` is a local folder of safetensors.

        Running replies go on under it, in a new segment.
        """

    async def close(self) -> None: ...


def check_request(
    prompt: NDArray[np.int32], sampling: Sampling, vocab_size: int, context_length: int
) -> None:
    """Refuses what would otherwise fail a whole batch, or kill a server."""
    if not len(prompt):
        raise RollstreamError("the prompt is empty")
    if len(prompt) >= context_length:
        raise RollstreamError(
            f"a prompt of {len(prompt)} tokens leaves no room for a reply "
            f"in the context of {context_length} tokens"
        )
    if prompt.min() < 0 or prompt.max() >= vocab_size:
        raise RollstreamError(f"the prompt holds a token id outside the vocabulary of {vocab_size}")
    if not (
        sampling.max_new_tokens >= 1
        and (sampling.temperature == 0 or 1e-6 <= sampling.temperature <= 100)
        and 0 < sampling.top_p <= 1
        and (sampling.top_k is None or sampling.top_k >= 1)
    ):
        raise RollstreamError(f"a setting is out of range in {sampling}")
