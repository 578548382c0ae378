"""Reading a server's answer into segments: tokens, log-probs, versions and expert routes."""

import base64
import math
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Alternatives, Sampling, ScoredToken
from rollstream.engines.sglang.api import Api, Json, ServerDown, ServerRefused, version_in
from rollstream.engines.sglang.router import Server
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.rollouts import Segment

FLAG = "--enable-return-routed-experts"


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


class ServerReply:
    """One request's tokens. Its events may be cumulative, and only the last has the versions."""

    def __init__(self, api: Api, run: str, version: int | None, top: int | None = None) -> None:
        """`version` is one that the server had before the request. `top` is `top_logprobs`."""
        self.tokens: list[Token] = []
        self.finish: str | None = None
        """`stop`, `length` or `abort`."""
        self.experts: object = None
        """Still encoded. They come with the last event."""
        self._api, self._run, self._version, self._top = api, run, version, top

    def take(self, event: Json) -> None:
        try:
            self._take(event["meta_info"])
        except (KeyError, TypeError, ValueError) as error:
            raise ServerDown(f"{self._api} sent a reply that cannot be read: {error!r}") from None

    def _take(self, meta: Json) -> None:
        reason = meta["finish_reason"]
        if reason and reason["type"] == "abort" and reason.get("status_code") == 400:
            raise ServerRefused(f"{self._api} refused a request: {reason.get('message')}")
        if self._read_label(meta["weight_version"]) != self._version:
            self._version = None
        sampled = meta.get("output_token_logprobs") or []
        new = meta["completion_tokens"] - len(self.tokens)
        if not 0 <= new <= len(sampled):
            raise ValueError(f"{len(sampled)} log-probs for {new} new tokens")
        tokens = self.tokens
        tokens += [
            # The masks set a token without a number aside.
            Token(int(token), math.nan if logprob is None else float(logprob), self._version)
            for logprob, token, *_ in sampled[len(sampled) - new :]
        ]
        if self._top is not None:
            self._add_alternatives(meta.get("output_top_logprobs") or [], new)
        for span in meta.get("weight_versions") or []:
            version, part = self._read_label(span["version"]), slice(span["start"], span["end"])
            tokens[part] = [token._replace(version=version) for token in tokens[part]]
        self.experts = meta.get("routed_experts")
        self.finish = reason and reason["type"]

    def _add_alternatives(self, listed: list[Any], new: int) -> None:
        for back in range(1, 1 + (min(new, len(listed)) if self._top else new)):
            top = tuple(
                (int(token), float(logprob))
                for logprob, token, *_ in (listed[-back] if self._top else ())
                if logprob is not None and math.isfinite(logprob)  # a grammar forbids the others
            )
            self.tokens[-back] = self.tokens[-back]._replace(top=top)

    def _read_label(self, label: object) -> int:
        if (version := version_in(self._api.label_used(label), self._run)) is None:
            raise ServerDown(f"{self._api} has weights that are not this run's")
        return version


def segments_of(tokens: list[Token], sampling: Sampling) -> list[Segment]:
    """One segment for each version, with only such log-probs as the trainer can repeat."""
    # SGLang takes log-probs after penalties, and at top-k 1 with or without the temperature.
    trainable = sampling.temperature > 0 and not sampling.is_penalised
    trainable &= sampling.top_k != 1 or sampling.temperature == 1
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


def without_routes(api: Api) -> InputError:
    return InputError(f"{api} records no experts: moe.routing_replay needs it started with {FLAG}")


class ReplyRoutes:
    """A reply's expert routes. Each token's row, from the first on, is the route before it."""

    def __init__(self) -> None:
        self._rows = np.empty((0, 0, 0), np.int16)

    def covers(self, tokens: int) -> bool:
        return len(self._rows) >= tokens

    def keep(self, tokens: int) -> None:
        self._rows = self._rows[:tokens]

    def request(self, server: Server) -> Json:
        """The fields that ask for the missing rows. Another server might change known ones."""
        shape = server.capabilities.route_layers, server.capabilities.route_experts
        if not all(shape):
            raise without_routes(server.api)
        if not len(self._rows):
            self._rows = np.full((1, *shape), -1, np.int16)
        return {"return_routed_experts": True, "routed_experts_start_len": len(self._rows) - 1}

    def take(self, api: Api, encoded: object, tokens: int) -> None:
        """Adds the answer to the last `request`, whose prompt and reply had `tokens` together."""
        if not encoded:
            return
        try:
            ids = np.frombuffer(base64.b64decode(str(encoded), validate=True), "<i4")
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
