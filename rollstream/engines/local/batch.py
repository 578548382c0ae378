"""The scheduler's interface to the running requests, and its plainest implementation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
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


@dataclass(frozen=True, eq=False)
class Prefix:
    """What a model has computed for the beginning of one sequence."""

    tokens: NDArray[np.int32]
    images: tuple[bytes, ...]
    cache: Cache | None
    shift: Tensor | None
    """By how much the images move the positions of later tokens, as in Qwen's models."""
    logits: Tensor
    """Of the next token."""
    routes: Routes | None


class StockPasses:
    """Runs a model as transformers does, with the model's own kind of cache."""

    def __init__(
        self,
        model: PreTrainedModel,
        recorder: RouteRecorder | None = None,
        chunk: int | None = None,
    ) -> None:
        """With `chunk`, the model can go on from its cache, and takes that many tokens at once."""
        self.model, self.chunk = model, chunk
        self._recorder, self._vision = recorder, vision_of(model)

    def feed(
        self, tokens: NDArray[np.int32], images: tuple[bytes, ...], known: Prefix | None = None
    ) -> Prefix:
        """Computes what follows `known`, which has all the images, and whose cache is used up."""
        # A model that keeps its state under another name is given all the tokens every time.
        if known and known.cache is None:
            known = None
        start = len(known.tokens) if known else 0
        cache, shift = (known.cache, known.shift) if known else (None, None)
        routes = [known.routes if known else None]
        size = len(tokens) if images and not known else self.chunk or len(tokens)
        for first in range(start, len(tokens), size):
            ids = to_device(tokens[None, first : first + size], self.model.device, torch.long)
            seen = self._vision and not first and self._vision.inputs(self.model, ids, [images])
            logits, cache, own = self.run(ids, cache, shift, **seen or {})
            shift = getattr(self.model.base_model, "rope_deltas", None)
            routes.append(own)
        recorded = [each for each in routes if each is not None]
        whole = np.concatenate(recorded) if recorded else None
        return Prefix(tokens, images, cache, shift, logits[0].clone(), whole)

    def run(
        self, ids: Tensor, cache: Cache | None, shift: Tensor | None, **inputs: Any
    ) -> tuple[Tensor, Cache | None, Routes | None]:
        """One pass. Returns each row's next logits, the cache, and the route of each token."""
        base: Any = self.model.base_model
        if hasattr(base, "rope_deltas"):  # the model keeps the last prompt's on itself
            base.rope_deltas = shift
        with recording_routes(self._recorder):
            output = self.model(
                input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1, **inputs
            )
        routes = self._recorder.of_last_pass() if self._recorder else None
        return output.logits[:, -1], output.get("past_key_values"), routes


class PlainBatch:
    """One stock forward pass for each request: slow, and right for any architecture."""

    def __init__(self, passes: StockPasses, budget: int) -> None:
        self.requests: list[Request] = []
        self.budget, self._passes = budget, passes
        self._known: dict[Request, Prefix] = {}

    @property
    def tokens(self) -> int:
        return sum(len(request.tokens) for request in self.requests)

    def leave(self, request: Request) -> None:
        self.requests.remove(request)
        self._known.pop(request, None)

    def overflows(self) -> bool:
        return self.tokens > self.budget

    def join(self, request: Request) -> bool:
        room = self.budget - self.tokens - HEADROOM * len(self.requests)
        if self.requests and len(request.tokens) > room:
            return False
        self.requests.append(request)
        return True

    def forward(self) -> Logits:
        logits = torch.stack([self._next_logits(request) for request in self.requests])
        return logits, [(request, row) for row, request in enumerate(self.requests)]

    def clear(self) -> None:
        self.requests, self._known = [], {}

    def free(self) -> None:
        self.clear()

    def _next_logits(self, request: Request) -> Tensor:
        fed = self._passes.feed(request.tokens, request.sampling.images, self._known.get(request))
        request.routes, self._known[request] = fed.routes, replace(fed, routes=None)
        return fed.logits
