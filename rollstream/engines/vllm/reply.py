"""Reading vLLM's answer to a generation."""

import io
import math

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import Alternatives
from rollstream.engines.servers.client import Json
from rollstream.engines.servers.reply import ServerReply, Token

_NO_NUMBER = -9999.0
"""What vLLM sends in place of NaN and of minus infinity."""


class VllmReply(ServerReply):
    """Each event has only the new tokens, and none but the last says anything of versions."""

    @staticmethod
    def decode_experts(raw: bytes) -> NDArray[np.int32]:
        return np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False).astype(np.int32)

    def _take(self, event: Json) -> None:
        (choice,) = event["choices"]
        self.id = event["request_id"]
        ids, entries = choice["token_ids"] or [], (choice["logprobs"] or {}).get("content") or []
        if ids != [entry["token_id"] for entry in entries]:
            raise ValueError(f"{len(entries)} log-probs that are not those of {len(ids)} tokens")
        self.tokens += [
            Token(int(each["token_id"]), number_in(each), None, self._alternatives(each))
            for each in entries
        ]
        self._take_spans(choice["weight_versions"] or [])
        self.experts, self.finish = choice["routed_experts"], choice["finish_reason"]

    def _alternatives(self, entry: Json) -> Alternatives | None:
        if self._top is None:
            return None
        # The sampled token comes first, whatever its rank.
        listed = [(int(each["token_id"]), number_in(each)) for each in entry["top_logprobs"]]
        allowed = [each for each in listed if math.isfinite(each[1])]
        return tuple(sorted(allowed, key=lambda each: -each[1])[: self._top])


def number_in(entry: Json) -> float:
    """Its log-prob, or NaN, which the masks set aside."""
    return logprob if (logprob := float(entry["logprob"])) > _NO_NUMBER else math.nan
