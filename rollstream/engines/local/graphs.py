"""Decode steps as CUDA graphs, which spare a GPU the launch of each of their kernels.

A graph has fixed shapes and addresses, so rows and length are rounded up, and inputs are copied in.
Weights change in place, so a graph outlasts them.
"""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.engines.local.attention import FixedAttention, plugged_into
from rollstream.engines.local.request import Request
from rollstream.engines.local.rows import round_up

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
"""Returns what repeats a step's kernels. It may run the step meanwhile."""

_LEAST_LENGTH = 256
# torch allows a process one capture at a time, and a judge or a user may have an engine too.
_CAPTURING = threading.Lock()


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


def recorder_for(device: torch.device) -> Recorder | None:
    return _CudaRecorder(device) if device.type == "cuda" else None


def forgiving(record: Recorder) -> Recorder:
    """A step that cannot be recorded, for lack of memory say, runs without a graph."""

    def record_or_not(step: Step) -> Step:
        try:
            return record(step)
        except RuntimeError:
            return step

    return record_or_not


class _CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # All graphs share the last one's memory, since only one runs at a time.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        graph, pool = torch.cuda.CUDAGraph(), self._last.pool() if self._last else None
        # The outer stream is restored even by a capture that fails.
        with (
            _CAPTURING,
            torch.cuda.device(self._device),
            torch.cuda.stream(torch.cuda.current_stream()),
        ):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()  # libraries set themselves up on a first call, which cannot be recorded
            # Other threads may be using the GPU, for a reward model or a simulated user.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                output = step()
        self._last = graph

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay
