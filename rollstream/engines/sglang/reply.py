"""Reading one request's answer: its tokens, their log-probs, and the version of each."""

import math
from typing import Any, NamedTuple

from rollstream.engines.interface import Alternatives, ScoredToken
from rollstream.engines.sglang.api import (
    Api,
    Json,
    ServerDown,
    ServerRefused,
    label_used,
    version_in,
)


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
    """Events may be cumulative or incremental. Only the last one says where versions change."""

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
        if (version := version_in(label_used(label, self._api.adapter), self._run)) is None:
            raise ServerDown(f"{self._api} has weights that are not this run's")
        return version
