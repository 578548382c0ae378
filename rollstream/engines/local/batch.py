"""The running requests, and how their next logits are computed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, PreTrainedModel

from rollstream.engines.local.attention import RowAttention, plugged_into
from rollstream.engines.local.graphs import DecodeGraphs, Recorder
from rollstream.engines.local.plan import Plan
from rollstream.engines.local.prefix_cache import PrefixCache
from rollstream.engines.local.request import Request
from rollstream.engines.local.routes import RouteNotes
from rollstream.engines.local.rows import Rows
from rollstream.model.architecture import attention_window, vision_of
from rollstream.model.device import memory_of

CACHE_SHARE = 0.1
"""The prefix cache takes at most this much of the device's memory, or what a full batch does."""


class Batch(Protocol):
    """A step is: requests leave, requests join, `forward`, and each request gains one token."""

    requests: list[Request]

    def leave(self, request: Request) -> None: ...

    def join(self, request: Request) -> int:
        """Returns how many tokens this adds to the next forward pass."""

    def forward(self) -> tuple[torch.Tensor, list[int]]:
        """Rows of next-token logits, and which of them belongs to each request."""

    def clear(self) -> None:
        """Drops every request, and all that was computed from the weights."""


class SharedBatch:
    """Decodes and prefills in one pass, and computes no prefix twice."""

    def __init__(
        self,
        model: PreTrainedModel,
        max_batch: int,
        context_length: int,
        recorder: Recorder | None = None,
        notes: RouteNotes | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self._model, self._max_batch = model, max_batch
        self._rows = Rows(model, max_batch, context_length)
        self._prefixes = PrefixCache()
        # It is told all that the other is, and so always holds the same tokens.
        self._notes, self._prefix_routes = notes, PrefixCache()
        self._most_cached = int(CACHE_SHARE * memory_of(model.device)) // self._rows.bytes_per_token
        self._graphs = DecodeGraphs(model, recorder) if recorder else None
        self._plan: Plan | None = None
        window = attention_window(model)
        self._window = window if window is not None and window < context_length else None

    def leave(self, request: Request) -> None:
        row = self.requests.index(request)
        self._keep(row, request.tokens[:-1])
        last = self.requests.pop()
        if last is not request:
            self._rows.move(len(self.requests), row, len(last.tokens) - 1)
            self.requests[row] = last

    def join(self, request: Request) -> int:
        plan, row = self._next_plan(), len(self.requests)
        self._rows.reserve(row + 1, len(request.tokens))
        # The last token is always fed, because its logits are not cached.
        cached = self._prefixes.restore(request.tokens[:-1], self._rows.row(row))
        if self._notes:
            routes = torch.empty(cached, self._notes.width, dtype=torch.int16)
            self._prefix_routes.restore(request.tokens[:-1], routes)
            request.routes = [routes.numpy()]
        size_before = plan.size
        plan.join(request.tokens, cached)
        self.requests.append(request)
        return plan.size - size_before

    def forward(self) -> tuple[torch.Tensor, list[int]]:
        plan, self._plan = self._next_plan(), None
        self._rows.reserve(len(self.requests), max(plan.decode_lengths, default=0))
        if self._graphs and len(plan.decode_lengths) == len(self.requests):
            logits = self._graphs.decode(self.requests, self._rows.states)
            return logits, list(range(len(logits)))
        attention = RowAttention(plan, self._rows.states)
        ends, logit_rows = np.unique([places[-1] for places in plan.sources], return_inverse=True)
        line = np.stack([np.concatenate(plan.tokens), np.concatenate(plan.positions)])
        tokens, positions = torch.tensor(line, device=self._model.device)
        with plugged_into(self._model), _taking(self._notes):
            output = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                logits_to_keep=torch.tensor(ends, device=self._model.device),
                use_cache=False,
                row_attention=attention,
            )
        if self._window is not None and self._window not in attention.windows:
            raise NotImplementedError("a window that only the model's own mask applies")
        if self._notes:
            routes = self._notes.of_last_pass()
            for request, places in zip(self.requests, plan.sources, strict=True):
                request.routes.append(routes[places])
        for row in range(len(plan.decode_lengths), len(self.requests)):
            self._keep(row, self.requests[row].tokens)
        return output.logits[0], logit_rows.tolist()

    def clear(self) -> None:
        self.requests, self._prefixes, self._plan = [], PrefixCache(), None
        self._prefix_routes = PrefixCache()
        self._rows.states.zero_()  # broken weights may have left NaNs, which no mask hides

    def _next_plan(self) -> Plan:
        if self._plan is None:
            self._plan = Plan()
            for request in self.requests:
                self._plan.decode(request.tokens)
        return self._plan

    def _keep(self, row: int, tokens: NDArray[np.int32]) -> None:
        limit = min(self._max_batch * self._rows.length, self._most_cached)
        self._prefixes.keep(tokens, self._rows.row(row), limit)
        if self._notes:
            routes = torch.from_numpy(np.concatenate(self.requests[row].routes))
            self._prefix_routes.keep(tokens, routes, limit)


class PlainBatch:
    """One stock forward pass for each request: slow, and right for any architecture."""

    def __init__(self, model: PreTrainedModel, notes: RouteNotes | None = None) -> None:
        self.requests: list[Request] = []
        self._model, self._notes, self._vision = model, notes, vision_of(model)
        self._caches: dict[Request, Cache | None] = {}

    def leave(self, request: Request) -> None:
        self.requests.remove(request)
        del self._caches[request]

    def join(self, request: Request) -> int:
        self.requests.append(request)
        self._caches[request] = None
        return len(request.tokens)

    def forward(self) -> tuple[torch.Tensor, list[int]]:
        logits = torch.stack([self._next_logits(request) for request in self.requests])
        return logits, list(range(len(logits)))

    def clear(self) -> None:
        self.requests, self._caches = [], {}

    def _next_logits(self, request: Request) -> torch.Tensor:
        cache = self._caches[request]
        unseen = request.tokens if cache is None else request.tokens[-1:]
        tokens = torch.tensor(unseen, dtype=torch.long, device=self._model.device)
        inputs: dict[str, Any] = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
        if self._vision and cache is None:
            inputs |= self._vision.inputs(self._model, tokens[None], [request.sampling.images])
        base: Any = self._model.base_model
        # Qwen's models keep on themselves by how much a prompt's images shift later positions.
        if shifts := hasattr(base, "rope_deltas"):
            base.rope_deltas = None if cache is None else request.position_shift
        with _taking(self._notes):
            output = self._model(input_ids=tokens[None], **inputs)
        request.position_shift = base.rope_deltas if shifts else None
        if self._notes:
            request.routes = [
                *(() if cache is None else request.routes),
                self._notes.of_last_pass(),
            ]
        # A model that keeps its state under another name is given all the tokens every time.
        self._caches[request] = output.get("past_key_values")
        logits: torch.Tensor = output.logits[0, -1]
        return logits


def _taking(notes: RouteNotes | None) -> AbstractContextManager[None]:
    return notes.taking() if notes else nullcontext()
