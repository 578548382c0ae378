"""Recording a step's kernels as a graph, by torch's rules for their streams and memory."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# torch allows a process one capture at a time, and a judge or a user may have an engine too.
_CAPTURING = threading.Lock()


@dataclass
class _GraphSet:
    """Graphs that share their memory, since only one runs at a time.

    They end together, failed ones too. In some torch releases, the end of one frees the cuBLAS work
    space that all graphs of its stream write to.
    """

    pool: Any
    graphs: list[Any] = field(default_factory=list)


class GraphRecorder:
    """Records steps. Its graphs and their memory go once all that it has returned is gone."""

    def __init__(self, device: torch.device, graph_class: str) -> None:
        self._device, self._module = device, torch.get_device_module(device.type)
        self._new_graph = getattr(self._module, graph_class)
        self._stream = self._module.Stream(device)
        self._living: Callable[[], _GraphSet | None] = lambda: None

    def __call__(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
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

    def _capture(self, step: Callable[[], Tensor], living: _GraphSet) -> Tensor:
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
            living.pool = self._module.graph_pool_handle()  # the old one may refuse a next capture
            raise

    def _stop_allocating_to(self, pool: Any) -> None:
        """Ends a broken capture for the allocator, which up to torch 2.12 would keep its memory."""
        with suppress(RuntimeError):  # torch has seen to it
            getattr(torch._C, f"_{self._device.type}_endAllocateToPool")(self._device.index, pool)
