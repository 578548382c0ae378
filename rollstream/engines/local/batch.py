"""The scheduler's interface to the running requests, and its plainest implementation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, PreTrainedModel

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local.request import Request, Routes
from rollstream.model.architecture import route_shape, routers_in, vision_of

HEADROOM = 16
"""A request joins only if that leaves room for this many more tokens of each running one."""

Logits = tuple[Tensor, list[tuple[Request, int]]]
"""Rows of next-token logits, and each request that has one with the number of its row."""
CHUNK_TOKENS = 512
"""Fewer than the paged batch takes: a model's own attention may score all of them at once."""


class DecodeBatch(Protocol):
    """The running requests. In a step some leave, some join, and `forward` gives logits."""

    requests: list[Request]
    """Oldest first."""
    budget: int
    """How many tokens' keys and values it may hold. A lone request is never held to it."""

    @property
    def tokens(self) -> int:
        """How many tokens it has taken memory for, or has tried to."""

    def leave(self, request: Request) -> None: ...

    def overflows(self) -> bool:
        """Whether the running requests' next tokens are more than the budget holds."""

    def join(self, request: Request) -> bool:
        """Adds a request. False if it must wait, for memory or for room in a pass."""

    def forward(self) -> Logits: ...

    def clear(self) -> None:
        """Drops every request, and all that was computed from the weights."""

    def free(self) -> None:
        """Clears, and lets go of all memory."""


class RouteRecorder:
    """Records which experts each token goes to, so that the trainer can use the same ones."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._routers, self._shape = routers_in(model), route_shape(model)
        self.width = self._shape[0] * self._shape[1]
        self._chosen: dict[int, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, router in self._routers.items():
                hooks.enter_context(router.register_forward_hook(partial(self._note, layer)))
            yield

    def of_last_pass(self) -> Routes:
        # Sorted, so that equal routes are equal bytes.
        chosen = torch.stack(list(self._chosen.values()), 1).sort().values.cpu().numpy()
        routes = np.full((len(chosen), *self._shape), -1, np.int16)
        routes[:, list(self._chosen)] = chosen
        return routes.reshape(len(routes), -1)

    def _note(self, layer: int, _: object, inputs: object, output: tuple[Tensor, ...]) -> None:
        self._chosen[layer] = output[2]


def recording_routes(recorder: RouteRecorder | None) -> AbstractContextManager[None]:
    return recorder.recording() if recorder else nullcontext()


class PlainBatch:
    """One stock forward pass for each request: slow, and right for any architecture."""

    def __init__(
        self,
        model: PreTrainedModel,
        budget: int,
        recorder: RouteRecorder | None = None,
        chunk: int | None = None,
    ) -> None:
        """With `chunk`, a prompt is fed that many tokens at a time."""
        self.requests: list[Request] = []
        self.budget, self._chunk = budget, chunk
        self._model, self._recorder, self._vision = model, recorder, vision_of(model)
        self._caches: dict[Request, Cache | None] = {}

    @property
    def tokens(self) -> int:
        return sum(len(request.tokens) for request in self.requests)

    def leave(self, request: Request) -> None:
        self.requests.remove(request)
        del self._caches[request]

    def overflows(self) -> bool:
        return self.tokens > self.budget

    def join(self, request: Request) -> bool:
        room = self.budget - self.tokens - HEADROOM * len(self.requests)
        if self.requests and len(request.tokens) > room:
            return False
        self.requests.append(request)
        self._caches[request] = None
        return True

    def forward(self) -> Logits:
        logits = torch.stack([self._next_logits(request) for request in self.requests])
        return logits, [(request, row) for row, request in enumerate(self.requests)]

    def clear(self) -> None:
        self.requests, self._caches = [], {}

    def free(self) -> None:
        self.clear()

    def _next_logits(self, request: Request) -> Tensor:
        unseen = request.tokens if self._caches[request] is None else request.tokens[-1:]
        size, routes = self._chunk or len(unseen), []
        for start in range(0, len(unseen), size):
            logits = self._feed(request, unseen[start : start + size])
            if self._recorder:
                routes.append(self._recorder.of_last_pass())
        if routes:
            request.routes = np.concatenate(routes)
        return logits

    def _feed(self, request: Request, unseen: NDArray[np.int32]) -> Tensor:
        cache = self._caches[request]
        tokens = to_device(unseen, self._model.device, torch.long)
        inputs: dict[str, Any] = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
        if self._vision and cache is None:
            inputs |= self._vision.inputs(self._model, tokens[None], [request.sampling.images])
        base: Any = self._model.base_model
        # Qwen's models keep on themselves by how much a prompt's images shift later positions.
        if shifts := hasattr(base, "rope_deltas"):
            base.rope_deltas = None if cache is None else request.position_shift
        with recording_routes(self._recorder):
            output = self._model(input_ids=tokens[None], **inputs)
        request.position_shift = base.rope_deltas if shifts else None
        # A model that keeps its state under another name is given all the tokens every time.
        self._caches[request] = output.get("past_key_values")
        logits: Tensor = output.logits[0, -1]
        return logits
