"""Decode steps as CUDA graphs, which spare a GPU the launch of each of their kernels.

A graph has fixed shapes and addresses, so rows and length are rounded up, and inputs are copied in.
Weights change in place, so a graph outlasts them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.engines.local.attention import FixedAttention, plugged_into
from rollstream.engines.local.request import Request
from rollstream.engines.local.rows import round_up
from rollstream.model.accelerator import Recorder, Step, recorder_for

__all__ = ["DecodeGraphs", "Recorder", "forgiving", "recorder_for"]

_LEAST_LENGTH = 256


class DecodeGraphs:
    def __init__(self, model: PreTrainedModel, record: Recorder) -> None:
        self._model, self._record = model, record
        self._states: Tensor | None = None
        self._graphs: dict[tuple[int, int], tuple[Tensor, Step]] = {}

    def decode(self, requests: Sequence[Request], states: Tensor) -> Tensor:
        """A row of logits for each request, valid until the next call."""
        if states is not self._states:
            self._states, self._graphs = states, {}
        longest = max(len(request.tokens) for request in requests)
        rows = min(round_up(len(requests)), states.shape[2])
        length = min(round_up(max(longest, _LEAST_LENGTH)), states.shape[4])
        # Spare rows write to a position that the next request to take them overwrites.
        ends = [(int(request.tokens[-1]), len(request.tokens) - 1) for request in requests]
        fed = torch.tensor(ends + [(0, 0)] * (rows - len(ends))).T.contiguous()
        if (rows, length) not in self._graphs:
            inputs, view = fed.to(states.device, copy=True), states[:, :, :rows, :, :length]
            self._graphs[rows, length] = inputs, self._record(lambda: self._step(inputs, view))
        inputs, replay = self._graphs[rows, length]
        inputs.copy_(fed)
        return replay()[: len(requests)]

    def _step(self, inputs: Tensor, states: Tensor) -> Tensor:
        tokens, positions = inputs
        with plugged_into(self._model):
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                row_attention=FixedAttention(positions, states),
            ).logits
        return logits[0]


def forgiving(record: Recorder) -> Recorder:
    """A step that cannot be recorded, for lack of memory say, runs without a graph."""

    def record_or_not(step: Step) -> Step:
        try:
            return record(step)
        except RuntimeError:
            return step

    return record_or_not
