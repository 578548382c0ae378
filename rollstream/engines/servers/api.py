"""What a run needs of a kind of server. SGLang and vLLM each say it in their own way."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Sampling
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import Json, ServerClient
from rollstream.engines.servers.images import PromptImages
from rollstream.engines.servers.reply import ServerReply
from rollstream.schemas.recipe import Recipe

if TYPE_CHECKING:  # only a follower pays for torch
    from rollstream.engines.servers.collective import Collective
    from rollstream.model.adapter_files import AdapterLayout
    from rollstream.store.offers import Tensors


@dataclass(frozen=True)
class ServerRequest:
    context: NDArray[np.int32]
    sampling: Sampling
    max_new_tokens: int
    end_tokens: frozenset[int]
    stream: bool
    seeded: bool
    routes_from: int | None
    images: PromptImages | None = None
    banned: Collection[int] = ()

    @property
    def logit_bias(self) -> Json:
        return {"logit_bias": {str(each): -100.0 for each in self.banned}} if self.banned else {}


class Api(ServerClient, ABC):
    reply: ClassVar[type[ServerReply]]
    grammar_flags: ClassVar[str]
    """What makes it follow grammars with llguidance."""
    bans_after_logprobs: ClassVar[bool]
    """Whether a ban leaves the other tokens' log-probs as they are."""
    streams_echo: ClassVar[bool]
    """Whether a stream is asked for its prompt's tokens. If not, `check_prompt` comes first."""

    @abstractmethod
    async def require_ready(self) -> None: ...

    @abstractmethod
    async def label(self) -> str:
        """The label of the weights that it serves now."""

    @abstractmethod
    def body_of(self, request: ServerRequest) -> Json:
        """Names every sampling parameter, since a server would fill in the model's own defaults."""

    async def cut_short(self, reply: ServerReply) -> None:
        """Ends a stream early, if its last event then still tells the tokens' versions."""
        return

    @classmethod
    def gives_logprobs(cls, sampling: Sampling) -> bool:
        """Whether a reply's log-probs are after the temperature, and before all else."""
        return True

    @classmethod
    def grammar_ends(cls, model: Path, end_tokens: frozenset[int]) -> frozenset[int]:
        """The tokens with which the server lets a grammar end."""
        return end_tokens

    @abstractmethod
    async def score(
        self, tokens: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> tuple[NDArray[np.float32], str]:
        """The log-probs of the tokens after position `start`, and the label of the weights.

        Raises LookupError, TypeError or ValueError for an answer that cannot be read.
        """

    @abstractmethod
    async def routes_of(
        self, context: NDArray[np.int32], start: int, images: PromptImages | None = None
    ) -> object:
        """The routes of one prefill from position `start` on, as `ServerReply.experts`."""

    @abstractmethod
    async def check_prompt(self, tokens: NDArray[np.int32], images: PromptImages) -> None:
        """Raises ServerRefused unless the server makes just these tokens of the prompt."""

    @staticmethod
    @abstractmethod
    def image_flags(recipe: Recipe, model: Path) -> list[str]:
        """What makes a server process images as the run does."""

    @abstractmethod
    async def image_settings(self, model: Path) -> tuple[str, Json]:
        """The path that its image processor is from, and the settings that it overrides."""

    @abstractmethod
    async def examine(self, model: Path, *, routes: bool = False) -> Capabilities:
        """Checks a server's model by the files it was started from, and returns what it can do."""

    @abstractmethod
    async def takes_adapters(self, layout: "AdapterLayout") -> bool:
        """Whether the server gets adapters, or else merged weights. Raises if those would round."""

    @abstractmethod
    async def update(self, folder: Path, label: str, seconds: float) -> float:
        """Loads whole weights, and returns how long the server was paused.

        Raises ServerRefused if the old weights go on serving, and ServerStateError if none can.
        """

    @abstractmethod
    async def receiving_ranks(self) -> int | None:
        """How many processes would receive a broadcast. None if its layout takes none."""

    @abstractmethod
    async def receive(
        self, group: "Collective", tensors: "Tensors", label: str, seconds: float
    ) -> float:
        """Like `update`, by a broadcast.

        If it fails and the label is then UNSOUND, the server stays paused until the next `update`.
        """

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def load_adapter(self, folder: Path, label: str, seconds: float) -> None:
        """Loads an adapter, with no pause or flush: the prefix cache keeps adapters' keys apart."""

    @abstractmethod
    async def unload_adapters(self, kept: Collection[str], seconds: float) -> None:
        """Unloads all the followers' adapters but `kept`. Their running requests finish."""
