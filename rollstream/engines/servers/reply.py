"""Reading a server's answer into segments: tokens, log-probs, versions and expert routes."""

import base64
import math
from abc import ABC, abstractmethod
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Alternatives, Sampling, ScoredToken
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import Json, ServerClient, ServerDown
from rollstream.engines.servers.images import ECHO, require_same_tokens
from rollstream.engines.servers.labels import version_in
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.rollouts import Segment

ROUTES_FLAG = "--enable-return-routed-experts"


class Token(NamedTuple):
    id: int
    logprob: float
    version: int | None
    """None if the stream broke off before it said."""
    top: Alternatives | None = None
    """None unless log-probs were asked for, and the server gave them."""

    @property
    def for_watch(self) -> int:
        known = self.top is not None and math.isfinite(self.logprob)
        return ScoredToken(self.id, self.logprob, self.top or ()) if known else self.id


class ServerReply(ABC):
    """One request's tokens. Only its last event has the versions."""

    def __init__(
        self, api: ServerClient, run: str, version: int | None, top: int | None = None
    ) -> None:
        """`version` is one that the server had before the request. `top` is `top_logprobs`."""
        self.tokens: list[Token] = []
        self.finish: str | None = None
        """`stop`, `length` or `abort`."""
        self.id: str | None = None
        """The server's name for the request, if it can be ended by that."""
        self.experts: object = None
        """Still encoded. They come with the last event."""
        self.unconfirmed: NDArray[np.int32] | None = None
        """A prompt with images, until the server has said that it has just these tokens."""
        self._api, self._run, self._version, self._top = api, run, version, top

    def take(self, event: Json) -> None:
        try:
            self._take(event)
        except (LookupError, TypeError, ValueError) as error:
            raise ServerDown(f"{self._api} sent a reply that cannot be read: {error!r}") from None
        if self.unconfirmed is not None and (self.tokens or event.get(ECHO)):
            require_same_tokens(self._api, self.unconfirmed, event.get(ECHO))
            self.unconfirmed = None

    @staticmethod
    @abstractmethod
    def decode_experts(raw: bytes) -> NDArray[np.int32]:
        """Raises ValueError."""

    @abstractmethod
    def _take(self, event: Json) -> None: ...

    def _take_spans(self, spans: list[Json]) -> None:
        for span in spans:
            version, part = self._read_label(span["version"]), slice(span["start"], span["end"])
            self.tokens[part] = [token._replace(version=version) for token in self.tokens[part]]

    def _read_label(self, label: object) -> int:
        if (version := version_in(self._api.label_used(label), self._run)) is None:
            raise ServerDown(f"{self._api} has weights that are not this run's")
        return version


def segments_of(tokens: list[Token], sampling: Sampling, trainable: bool) -> list[Segment]:
    """One segment for each version, with log-probs only if the trainer can repeat them."""
    segments = []
    for version, run in groupby(tokens, lambda token: token.version):
        ids, logprobs, *_ = zip(*run, strict=True)
        known = trainable and version is not None
        segments.append(
            Segment(
                tokens=np.array(ids, np.int32),
                logprobs=np.array(logprobs, np.float32) if known else None,
                version=version,
                temperature=sampling.temperature,
            )
        )
    return segments


def without_routes(api: ServerClient) -> InputError:
    return InputError(
        f"{api} records no experts: moe.routing_replay needs it started with {ROUTES_FLAG}"
    )


class ReplyRoutes:
    """A reply's expert routes. Each token's row, from the first on, is the route before it."""

    def __init__(self) -> None:
        self._rows = np.empty((0, 0, 0), np.int16)

    def covers(self, tokens: int) -> bool:
        return len(self._rows) >= tokens

    def keep(self, tokens: int) -> None:
        self._rows = self._rows[:tokens]

    def first_missing(self, api: ServerClient, capabilities: Capabilities) -> int:
        """The position from which to ask for routes. Another server might change known ones."""
        shape = capabilities.route_layers, capabilities.route_experts
        if not all(shape):
            raise without_routes(api)
        if not len(self._rows):
            self._rows = np.full((1, *shape), -1, np.int16)
        return len(self._rows) - 1

    def take(self, api: ServerClient, reply: ServerReply, tokens: int) -> None:
        """Adds the routes of a request from `first_missing`, with prompt and reply of `tokens`."""
        if not reply.experts:
            return
        try:
            ids = reply.decode_experts(base64.b64decode(str(reply.experts), validate=True))
            rows = np.sort(ids.reshape(tokens - len(self._rows), *self._rows.shape[1:]))
        except ValueError as error:
            raise RunFailed(f"{api} sent experts that do not fit the model: {error}") from None
        # A dense layer's row is all zeros.
        real = (np.diff(rows) > 0).all(-1) & (rows[..., 0] >= 0) & (rows[..., -1] < 2**15)
        rows[~real] = -1
        self._rows = np.concatenate([self._rows, rows.astype(np.int16)])

    def of(self, start: int, stop: int) -> NDArray[np.int16]:
        """The rows of these tokens, as `Segment.experts`."""
        rows = np.full((stop - start, *self._rows.shape[1:]), -1, np.int16)
        known = self._rows[start:stop]
        rows[: len(known)] = known
        return rows.ravel()
