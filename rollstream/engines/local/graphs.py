"""Steps as CUDA graphs, which spare a GPU the launch of each of their kernels.

A graph has fixed shapes and addresses, so the numbers of tokens and of tiles are rounded up, and
inputs are copied in. Weights change in place, so a graph outlasts them.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local.attention import LineAttention, logits_of
from rollstream.engines.local.decode_attention import kernel_for
from rollstream.engines.local.kv_cache import KVCache
from rollstream.engines.local.plan import Piece, Tiles, line_of, pack, tile_length, unpack
from rollstream.model import accelerator

MOST_TOKENS = 256
"""Prompts are fed within the graph while it has no more tokens than this."""
_MOST_PAIRS = 2**18
"""And while they attend to no more keys in all. Beyond that the fused kernel is faster."""
LEAST_SAVING = 512
"""Shared tiles take graphs of their own, so they must spare the reading of this many."""
_MOST_GRAPHS = 64

Shapes = tuple[tuple[int, ...], ...]
Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]
"""Returns what repeats a step's kernels. It may run the step meanwhile."""
_IMPLEMENTATION = "rollstream"

# torch allows a process one capture at a time, and a judge or a user may have an engine too.
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class Recording:
    """How a model's steps are recorded."""

    record: Recorder
    dense_experts: bool = False
    on_failure: Callable[[RuntimeError], None] | None = None
    """With this, a step that cannot be recorded runs without a graph."""


class StepGraphs:
    def __init__(
        self, model: PreTrainedModel, kv_cache: KVCache, max_batch: int, recording: Recording
    ) -> None:
        self._model, self._kv_cache, self._recording = model, kv_cache, recording
        self._max_batch = max_batch
        self._graphs: dict[Shapes, tuple[Tensor, Step]] = {}
        self._logits: Tensor | None = None
        """All graphs write here, or each would keep a batch of logits."""

    def has_room(self, decoding: list[Piece], joining: list[Piece]) -> bool:
        tokens = len(decoding) + sum(len(piece.tokens) for piece in joining)
        runs = (piece for piece in joining if len(piece.tokens) > 1)
        pairs = sum(len(piece.tokens) * len(piece.context) for piece in runs)
        return tokens <= max(MOST_TOKENS, _rows_for(len(decoding))) and pairs <= _MOST_PAIRS

    def run(self, pieces: list[Piece], ends: NDArray[np.int64]) -> Tensor:
        """The logits at the places `ends`, valid until the next call."""
        arrays = self._inputs(pieces, ends)
        shapes = tuple(each.shape for each in arrays)
        fed = to_device(pack(arrays), self._kv_cache.device)
        if shapes not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                self._graphs.clear()  # a recorder frees its graphs only all together
            if self._logits is None:
                vocab_size = self._model.config.get_text_config().vocab_size
                self._logits = torch.empty(self._max_batch, vocab_size, device=fed.device)
            step = partial(self._step, self._logits, *unpack(fed, shapes))
            self._graphs[shapes] = fed, self._record(step)
        inputs, replay = self._graphs[shapes]
        inputs.copy_(fed)
        return replay()[: len(ends)]

    def clear(self) -> None:
        """Drops the graphs, for when the pages or the weights have moved."""
        self._graphs, self._logits = {}, None

    def _inputs(self, pieces: list[Piece], ends: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        line = line_of(pieces)
        rows = _rows_for(line.shape[1])
        contexts = [p.context[: end + 1] for p in pieces for end in range(p.start, len(p.context))]
        tiles = Tiles.of(contexts, tile_length(self._kv_cache.device))
        # The kernel finds a shared prefix in the GPU's own cache.
        parts = [tiles] if kernel_for(self._kv_cache) else tiles.shared()
        if sum(each.size for each in parts) <= min(tiles.size // 2, tiles.size - LEAST_SAVING):
            sets = [each.padded(_power_of_two(max(each.size, rows)), rows) for each in parts]
        else:
            sets = [tiles.padded(_tiles_for(max(tiles.size, rows)), rows)]
        return [
            np.pad(line, ((0, 0), (0, rows - line.shape[1]))),  # with the spare page
            np.pad(ends, (0, min(rows, self._max_batch) - len(ends))),
            *(field for each in sets for field in each),
        ]

    def _record(self, step: Step) -> Step:
        try:
            return self._recording.record(step)
        except RuntimeError as error:
            if self._recording.on_failure is None:
                raise
            self._recording.on_failure(error)
            return step

    def _step(self, output: Tensor, line: Tensor, ends: Tensor, *tiles: Tensor) -> Tensor:
        attention = LineAttention(self._kv_cache, line[2], tiles)
        with dense_experts(self._model) if self._recording.dense_experts else nullcontext():
            logits = logits_of(self._model, line, ends, attention)
        return output[: len(logits)].copy_(logits)


def _rows_for(tokens: int) -> int:
    """Rounds tokens up to one of few sizes: hundreds of rows cost a GPU little more than one."""
    return next((size for size in (16, 64, 256) if tokens <= size), _power_of_two(tokens))


def _tiles_for(count: int) -> int:
    """A power of two, or three fourths of one from 64 on."""
    size = _power_of_two(count)
    return size * 3 // 4 if size > 64 and count <= size * 3 // 4 else size


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@contextmanager
def dense_experts(model: PreTrainedModel) -> Iterator[None]:
    """Has every expert take every token, which is a form that a graph can hold.

    transformers' default calls torch's grouped product, which reads each expert's count of tokens
    on the host unless it has a kernel of its own: on CUDA, only in bfloat16 on compute capability 9
    or 10. A full batch reaches most experts anyway, and a decode step's time goes into their
    weights.
    """
    stock = model.config._experts_implementation
    model.config._experts_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._experts_implementation = stock


def _dense_forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        output = torch.bmm(rows, weight if experts.is_transposed else weight.mT)
        return output + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else output

    copies = hidden.expand(experts.num_experts, -1, -1)
    if experts.has_gate:
        inner = experts._apply_gate(project(copies, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(copies, "up_proj"))
    tokens = torch.arange(len(hidden), device=hidden.device)[:, None]
    outputs = project(inner, "down_proj")[chosen, tokens]
    return (outputs * weights[..., None]).sum(1).to(hidden.dtype)


ExpertsInterface.register(_IMPLEMENTATION, _dense_forward)


def recorder_for(device: torch.device) -> Recorder | None:
    """What records kernels as a graph, or None where each is launched as it comes."""
    graph_class = next((kind.graph for kind in accelerator.KINDS if kind.type == device.type), None)
    return GraphRecorder(device, graph_class) if graph_class else None


@dataclass
class _GraphSet:
    """Graphs that share their memory, since only one runs at a time.

    They end together, failed ones too. In some torch releases, the end of one frees the cuBLAS work
    space that all graphs of its stream write to.
    """

    pool: Any
    graphs: list[Any] = field(default_factory=list)


class GraphRecorder:
    """Records steps, by torch's rules for their streams and memory.

    Its graphs and their memory go once all that it has returned is gone.
    """

    def __init__(self, device: torch.device, graph_class: str) -> None:
        self._device, self._module = device, torch.get_device_module(device.type)
        self._new_graph = getattr(self._module, graph_class)
        self._stream = self._module.Stream(device)
        self._living: Callable[[], _GraphSet | None] = lambda: None

    def __call__(self, step: Step) -> Step:
        module, stream = self._module, self._stream
        living = self._living() or _GraphSet(module.graph_pool_handle())
        self._living, number = weakref.ref(living), len(living.graphs)
        # The outer stream is restored even by a capture that fails.
        with _CAPTURING, module.device(self._device), module.stream(module.current_stream()):
            stream.wait_stream(module.current_stream())
            with module.stream(stream):
                step()  # libraries set themselves up on a first call, which cannot be recorded
            output = self._capture(step, living)

        def replay() -> Tensor:
            with module.device(self._device):
                living.graphs[number].replay()
            return output

        return replay

    def _capture(self, step: Step, living: _GraphSet) -> Tensor:
        living.graphs.append(graph := self._new_graph())
        began = False
        try:
            # Other threads may be using the GPU, for a reward model or a simulated user.
            with self._module.graph(
                graph, living.pool, self._stream, capture_error_mode="thread_local"
            ):
                began = True
                return step()
        except Exception:
            if began:
                self._stop_allocating_to(living.pool)
                self._free_the_generator(living)
            living.pool = self._module.graph_pool_handle()  # the old one may refuse a next capture
            raise

    def _stop_allocating_to(self, pool: Any) -> None:
        """Ends a broken capture for the allocator, which up to torch 2.12 would keep its memory."""
        with suppress(RuntimeError):  # torch has seen to it
            getattr(torch._C, f"_{self._device.type}_endAllocateToPool")(self._device.index, pool)

    def _free_the_generator(self, living: _GraphSet) -> None:
        """Makes a capture that ends well. Until then, torch 2.11 refuses every random draw."""
        living.graphs.append(graph := self._new_graph())
        pool = self._module.graph_pool_handle()
        with self._module.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)
