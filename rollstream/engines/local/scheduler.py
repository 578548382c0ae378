"""Continuous batching: who joins and who leaves at each step. Runs on the model's thread."""

from collections import deque
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel

from rollstream.engines.interface import Generation
from rollstream.engines.local.batch import Batch
from rollstream.engines.local.request import Request
from rollstream.engines.local.sampling import sample
from rollstream.model.loading import assign_weights
from rollstream.schemas.rollouts import Finish

# No request joins a pass that already prefills this many tokens, which bounds its memory.
PREFILL_BUDGET = 2048


class Scheduler:
    def __init__(
        self,
        model: PreTrainedModel,
        batch: Batch,
        *,
        end_tokens: frozenset[int],
        context_length: int,
        max_batch: int,
        version: int,
    ) -> None:
        self.version = version
        self._model, self._batch = model, batch
        self._end_tokens = end_tokens
        self._context_length, self._max_batch = context_length, max_batch
        self._waiting: deque[Request] = deque()

    @torch.inference_mode()
    def step(self, arrivals: list[Request]) -> dict[Request, Generation]:
        """Gives each running request one more token, and returns those that ended."""
        self._waiting.extend(arrivals)
        try:
            for request in [r for r in self._batch.requests if r.abandoned]:
                self._batch.leave(request)
            self._admit()
            return self._advance() if self._batch.requests else {}
        except Exception:
            self._waiting.clear()
            self._batch.clear()
            raise

    @torch.inference_mode()
    def swap(self, tensors: Mapping[str, torch.Tensor], version: int) -> None:
        """Running requests queue again, first in line, so that their keys are computed anew."""
        assign_weights(self._model, tensors)
        self.version = version
        self._waiting.extendleft(reversed(self._batch.requests))
        self._batch.clear()

    def _admit(self) -> None:
        budget = PREFILL_BUDGET
        while self._waiting and len(self._batch.requests) < self._max_batch and budget > 0:
            request = self._waiting.popleft()
            if not request.abandoned:
                budget -= self._batch.join(request)

    def _advance(self) -> dict[Request, Generation]:
        logits, rows = self._batch.forward()
        ended = {}
        for request, token, logprob in sample(
            logits, list(zip(self._batch.requests, rows, strict=True))
        ):
            request.append(token, logprob, self.version)
            if finish := self._finish(request, token):
                ended[request] = request.generation(finish)
        # From the last row up, so that no row is moved only to leave.
        for request in [r for r in reversed(self._batch.requests) if r in ended]:
            self._batch.leave(request)
        return ended

    def _finish(self, request: Request, token: int) -> Finish | None:
        if token in self._end_tokens:
            return "stop"
        full = len(request.tokens) >= self._context_length
        return "length" if full or request.reply_length >= request.sampling.max_new_tokens else None
