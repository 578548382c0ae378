"""The batch for models that cannot use pages: rows of the model's own cache, padded on the left."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local import row_cache
from rollstream.engines.local.batch import HEADROOM, Logits, Prefix, StockPasses
from rollstream.engines.local.memory import CACHE_SHARE, Footprint
from rollstream.engines.local.plan import upload_together
from rollstream.engines.local.request import Request
from rollstream.model.device import memory_of

CHEAP_PADDING = 16_384
"""Attending to this many tokens more costs about what one more pass does."""


@dataclass(eq=False)
class RowBlock:
    """Requests that decode in one pass. The cache holds all of their tokens but the last."""

    requests: list[Request]
    """By row. Those that have left stay until the next pass."""
    cache: Cache
    width: int
    """How many tokens each row has in the cache, with its padding."""
    shift: Tensor | None = None
    """Of the prompt, while all rows have the same one."""


class PaddedBatch:
    """Computes each prompt once and alone, and decodes replies of similar length in one pass.

    Without `pads`, only replies that begin together on one prompt share a pass.
    """

    def __init__(self, passes: StockPasses, *, max_batch: int, budget: int, pads: bool) -> None:
        self.requests: list[Request] = []
        self.budget = budget
        self._passes, self._max_batch, self._pads = passes, max_batch, pads
        self._joining: list[Request] = []
        self._blocks: list[RowBlock] = []
        self._shifts: dict[Request, int] = {}
        """For each request that has a row, how far its images move its positions."""
        self._prompts: list[Prefix] = []
        """Kept for later replies and turns, the least recently used first."""
        model = passes.model
        self._device = model.device
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
        self._row = row_cache.RowSize.of(_cache_of(passes.feed(np.zeros(1, np.int32), ())), heads)
        footprint = Footprint.of(model, model.dtype.itemsize, max_batch, model.device.type == "cpu")
        self._token_bytes = max(footprint.token, 1)
        self._most_kept = CACHE_SHARE * memory_of(model.device)

    @property
    def tokens(self) -> int:
        running: float = sum(len(r.tokens) for r in self.requests)
        # A lone request runs if its length fits: no smaller budget would spare its working copies.
        if len(self.requests) > 1:
            running = max(running, self._taken() / self._token_bytes)
        return math.ceil(running + self._kept() / self._token_bytes)

    def leave(self, request: Request) -> None:
        self.requests.remove(request)
        if self._shifts.pop(request, None) is None:
            self._joining.remove(request)
        self._blocks = [block for block in self._blocks if self._running(block)]

    def overflows(self) -> bool:
        return self._room() < 0

    def join(self, request: Request) -> bool:
        if self.requests and self._row.at(len(request.tokens)) > self._room(HEADROOM):
            return False
        self.requests.append(request)
        self._joining.append(request)
        return True

    def forward(self) -> Logits:
        self._forget_prompts()
        for block in self._blocks:
            self._drop_rows(block)
        if self._pads and len(self._blocks) > 1:
            self._join_blocks()
        parts = [self._decode(block) for block in self._blocks]
        decoded = chain.from_iterable(block.requests for block in self._blocks)
        readers = [(request, row) for row, request in enumerate(decoded)]
        rows = len(readers)
        groups: defaultdict[object, list[Request]] = defaultdict(list)
        for request in self._joining:
            groups[self._shared(request).tobytes(), request.sampling.images].append(request)
        for group in groups.values():
            for requests, logits in self._prefill(group):
                readers += [(request, rows) for request in requests]
                parts.append(logits[None])
                rows += 1
        return torch.cat(parts), readers

    def clear(self) -> None:
        self.requests, self._joining, self._blocks = [], [], []
        self._shifts, self._prompts = {}, []

    def free(self) -> None:
        self.clear()

    def _running(self, block: RowBlock) -> list[Request]:
        # One that has left and joined again has no row until it is prefilled.
        return [request for request in block.requests if request in self._shifts]

    def _size(self, requests: Sequence[Request], ahead: int = 0) -> int:
        """The bytes of their rows in one block, so many tokens after the next pass."""
        return len(requests) * self._row.at(max(len(r.tokens) for r in requests) + ahead)

    def _taken(self, ahead: int = 0) -> int:
        blocks = chain(map(self._running, self._blocks), ([r] for r in self._joining))
        return sum(self._size(requests, ahead) for requests in blocks)

    def _room(self, ahead: int = 0) -> float:
        """The bytes that the budget has left. Kept prompts give way, so they do not count."""
        return self.budget * self._token_bytes - self._taken(ahead)

    def _kept(self) -> int:
        return sum(self._row.at(len(each.tokens)) + each.logits.nbytes for each in self._prompts)

    def _forget_prompts(self) -> None:
        del self._prompts[: -self._max_batch]
        room = min(self._room(), self._most_kept)
        while self._prompts and self._kept() > room:
            del self._prompts[0]

    def _drop_rows(self, block: RowBlock) -> None:
        """Removes the rows of requests that have left, and the padding that only they needed."""
        rows = [row for row, request in enumerate(block.requests) if request in self._shifts]
        if len(rows) == len(block.requests):
            return
        block.requests = self._running(block)
        if (width := max(len(r.tokens) for r in block.requests) - 1) < block.width:
            row_cache.trim(block.cache, width)
            block.width = width
        self._select(block.cache, rows)

    def _select(self, cache: Cache, rows: list[int]) -> None:
        row_cache.select(cache, to_device(np.array(rows), self._device, torch.long))

    def _join_blocks(self) -> None:
        """Joins blocks of similar width, where their padding is cheap and the budget holds it."""
        room = self._room(HEADROOM)
        sets: list[list[RowBlock]] = []
        for block in sorted(self._blocks, key=lambda each: -each.width):
            if sets:
                rows, width = len(block.requests), sets[-1][0].width
                extra = rows * (self._row.at(width) - self._row.at(block.width))
                lengths = [len(r.tokens) for each in (*sets[-1], block) for r in each.requests]
                padding = len(lengths) * max(lengths) - sum(lengths)
                if extra <= max(room, 0) and padding <= max(sum(lengths), CHEAP_PADDING):
                    sets[-1].append(block)
                    room -= extra
                    continue
            sets.append([block])
        self._blocks = [_joined(blocks) if blocks[1:] else blocks[0] for blocks in sets]

    def _decode(self, block: RowBlock) -> Tensor:
        table = [(r.tokens[-1], len(r.tokens) - 1, self._shifts[r]) for r in block.requests]
        last, lengths, shifts = np.array(table, np.int64).T
        padding, inputs = block.width - lengths, {}
        ids, positions, starts = upload_together([last, lengths + shifts, padding], self._device)
        block.width += 1
        if self._pads:
            inputs["position_ids"] = positions[:, None]
        if padding.any():
            columns = torch.arange(block.width, device=self._device)
            inputs["attention_mask"] = (columns >= starts[:, None]).long()
        logits, _, routes = self._passes.run(ids[:, None], block.cache, block.shift, **inputs)
        if routes is not None:
            for request, own in zip(block.requests, routes, strict=True):
                request.routes = own[None].copy()
        return logits

    def _shared(self, request: Request) -> NDArray[np.int32]:
        """What it may have in common with others. After a weight swap, its reply follows that."""
        return request.prompt if self._passes.chunk else request.tokens

    def _prefill(self, group: list[Request]) -> list[tuple[list[Request], Tensor]]:
        """Gives rows to requests with one prompt. Returns those that are alike, with logits."""
        prompt = self._prompt(self._shared(group[0]), group[0].sampling.images)
        alike: defaultdict[bytes, list[Request]] = defaultdict(list)
        for request in group:
            alike[request.tokens[len(prompt.tokens) :].tobytes()].append(request)
        results = []
        for left, requests in zip(reversed(range(len(alike))), alike.values(), strict=True):
            own = _copied(prompt) if left or prompt in self._prompts else prompt
            if len(tokens := requests[0].tokens) > len(own.tokens):
                own = self._feed(tokens, own.images, own)
            if len(requests) > 1:
                self._select(_cache_of(own), [0] * len(requests))
            shift = 0 if own.shift is None else int(own.shift)
            for request in requests:
                request.routes, self._shifts[request] = own.routes, shift
                self._joining.remove(request)
            self._blocks.append(RowBlock(requests, _cache_of(own), len(tokens), own.shift))
            results.append((requests, own.logits))
        return results

    def _prompt(self, tokens: NDArray[np.int32], images: tuple[bytes, ...]) -> Prefix:
        """Finds or computes it, from the longest kept prompt that it begins with."""
        starts = (
            each
            for each in self._prompts
            if (self._passes.chunk or len(each.tokens) == len(tokens))
            and np.array_equal(each.tokens, tokens[: len(each.tokens)])
            and each.images == images
        )
        prompt = max(starts, key=lambda each: len(each.tokens), default=None)
        if prompt and len(prompt.tokens) == len(tokens):
            self._prompts.remove(prompt)
        else:
            prompt = self._feed(tokens, images, prompt and _copied(prompt))
        self._prompts.append(prompt)
        self._forget_prompts()
        return prompt

    def _feed(
        self, tokens: NDArray[np.int32], images: tuple[bytes, ...], known: Prefix | None
    ) -> Prefix:
        prefix = self._passes.feed(tokens, images, known)
        row_cache.compact(_cache_of(prefix))
        return prefix


def _cache_of(prefix: Prefix) -> Cache:
    if not isinstance(prefix.cache, Cache):
        raise NotImplementedError("a state that is not one of transformers' caches")
    return prefix.cache


def _copied(prefix: Prefix) -> Prefix:
    return replace(prefix, cache=row_cache.copied(_cache_of(prefix)))


def _joined(blocks: list[RowBlock]) -> RowBlock:
    """One block of them all. The first is the widest."""
    requests = [request for block in blocks for request in block.requests]
    return RowBlock(requests, row_cache.joined([block.cache for block in blocks]), blocks[0].width)
