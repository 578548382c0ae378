"""Reading SGLang's answer to a generation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.servers.client import Json, ServerRefused
from rollstream.engines.servers.reply import ServerReply, Token


class SGLangReply(ServerReply):
    """Its events may be cumulative."""

    @staticmethod
    def decode_experts(raw: bytes) -> NDArray[np.int32]:
        return np.frombuffer(raw, "<i4")

    def _take(self, event: Json) -> None:
        meta = event["meta_info"]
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
        self._take_spans(meta.get("weight_versions") or [])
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
