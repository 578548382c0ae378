"""Running a step's pieces through the model: in a graph where there is one, and else directly."""

from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.engines.local.attention import LineAttention, logits_of
from rollstream.engines.local.graphs import Recording, StepGraphs
from rollstream.engines.local.plan import Piece, line_of
from rollstream.engines.local.pool import Pool
from rollstream.engines.local.prefill_attention import aligned
from rollstream.engines.local.routes import RouteNotes, taking
from rollstream.engines.local.tiles import Tiles, tile_length
from rollstream.engines.local.upload import upload_together
from rollstream.model.architecture import attention_window


class ForwardPasses:
    def __init__(
        self,
        model: PreTrainedModel,
        max_batch: int,
        context_length: int,
        recording: Recording | None,
        notes: RouteNotes | None,
    ) -> None:
        self.pool = Pool(model)
        self.routes = np.empty((0, notes.width), np.int16) if notes else None
        """By page, the experts that its keys and values were computed with."""
        self._model, self._notes = model, notes
        self._graphs = StepGraphs(model, self.pool, max_batch, recording) if recording else None
        window = attention_window(model)
        self._window = window if window is not None and window < context_length else None

    def run(self, pieces: list[Piece], decoding: int, ends: NDArray[np.int64]) -> Tensor:
        """The logits at the sorted places `ends`. The first `decoding` pieces are single tokens."""
        running, joining = pieces[:decoding], pieces[decoding:]
        if self._graphs and self._graphs.has_room(running, joining):
            return self._graphs.run(pieces, ends)
        if self._graphs and running:
            first = self._graphs.run(running, ends[ends < decoding])
            return torch.cat([first, self._run_directly(joining, ends[len(first) :] - decoding)])
        return self._run_directly(pieces, ends)

    def grow(self, size: int) -> None:
        if self._graphs:
            self._graphs.clear()
        self.pool.grow(size)
        if self.routes is not None:
            self.routes = np.pad(self.routes, ((0, size + 1 - len(self.routes)), (0, 0)))

    def free(self) -> None:
        if self._graphs:
            self._graphs.clear()
        self.pool.free()
        if self.routes is not None:
            self.routes = self.routes[:0].copy()

    def _run_directly(self, pieces: list[Piece], ends: NDArray[np.int64]) -> Tensor:
        singles = [piece for piece in pieces if len(piece.tokens) == 1]
        prefills = [piece for piece in pieces if len(piece.tokens) > 1]
        # The single tokens go to the front of the line.
        lengths = np.array([len(piece.tokens) for piece in pieces])
        order = np.argsort(np.repeat(lengths > 1, lengths), kind="stable")
        line, device = line_of(pieces)[:, order], self.pool.device
        arrays = [line, np.argsort(order)[ends], *(aligned(piece.context) for piece in prefills)]
        if singles:
            every = Tiles.of([each.context for each in singles], tile_length(device))
            arrays += chain(*(every.trunks() if device.type == "cpu" else every.shared()))
        fed, kept, *rest = upload_together(arrays, device)
        attention = LineAttention(
            self.pool,
            fed[2],
            rest[len(prefills) :],
            [(p.start, len(p.tokens), context) for p, context in zip(prefills, rest, strict=False)],
        )
        with taking(self._notes):
            logits = logits_of(self._model, fed, kept, attention)
        if self._window is not None and self._window not in attention.windows:
            raise NotImplementedError("a window that only the model's own mask applies")
        if self._notes and self.routes is not None:
            self.routes[line[2]] = self._notes.of_last_pass()
        return logits
