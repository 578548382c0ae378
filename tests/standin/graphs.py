"""Graphs that behave as CUDA's do.

A replay runs no Python of the step. It repeats the operations, on the addresses and with the host's
values that they had in the capture, and it fails if one of those addresses has been freed.

They also have the faults of the torch releases that we allow. A graph's end frees the work space of
all graphs that were recorded on its stream, and a capture that a host sync broke stays under way.
"""

import threading
import weakref
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.standin.memory import allocation_of, geometry, is_ours, view_of

_local = threading.local()
_under_way = set()
"""The pools of captures."""


class _Address(NamedTuple):
    slot: int
    dtype: torch.dtype
    where: Any


def _is_address(value):
    return isinstance(value, _Address)


class Graph:
    replays = 0
    """Of all graphs in this process."""

    def __init__(self):
        self._operations = []
        self._slots = weakref.WeakKeyDictionary()
        self._allocations = []
        self._last_use = {}
        self._stream = self._work_space = None
        self.is_broken = False

    def __del__(self):
        if self._stream:
            self._stream.work_space = object()

    def end_on(self, stream):
        self._stream, self._work_space = stream, stream.work_space

    def addresses(self, args, kwargs):
        return tree_map(self._address, (args, kwargs))

    def add(self, kernel, given, result):
        first_new = len(self._allocations)
        made = [self._address(each) for each in tree_leaves(result)]
        made = [a if _is_address(a) and a.slot >= first_new else None for a in made]
        self._operations.append((kernel, given, made))

    def replay(self):
        if self._stream.work_space is not self._work_space:
            raise RuntimeError("an illegal memory access: a graph uses a freed work space")
        Graph.replays += 1
        fresh = {}

        def tensor(value):
            if not _is_address(value):
                return value
            if (storage := fresh.get(value.slot)) is None:
                if (allocation := self._allocations[value.slot]()) is None:
                    raise RuntimeError("an illegal memory access: a graph uses freed memory")
                storage = allocation.host
            used.append(value.slot)
            return view_of(storage, value.dtype, value.where)

        for number, (kernel, given, made) in enumerate(self._operations):
            used = []
            with torch.inference_mode():
                args, kwargs = tree_map(tensor, given, is_leaf=_is_address)
                for address, value in zip(made, tree_leaves(kernel(*args, **kwargs)), strict=True):
                    if address and (kept := self._allocations[address.slot]()):
                        kept.host.copy_(value.untyped_storage())
                    elif address:
                        fresh[address.slot] = value.untyped_storage()
            for slot in used:
                if self._last_use[slot] == number:
                    fresh.pop(slot, None)

    def _address(self, value):
        if not is_ours(value):
            return value.clone() if isinstance(value, torch.Tensor) else value
        if (allocation := allocation_of(value)) is None:
            return torch.empty(value.shape, dtype=value.dtype)
        if allocation not in self._slots:
            self._slots[allocation] = len(self._allocations)
            self._allocations.append(weakref.ref(allocation))
        self._last_use[slot := self._slots[allocation]] = len(self._operations)
        return _Address(slot, value.dtype, geometry(value))


def capturing():
    return getattr(_local, "graph", None)


@contextmanager
def capture(graph, pool, stream, capture_error_mode="global"):
    _under_way.add(pool)
    _local.graph = graph
    try:
        yield
    finally:
        _local.graph = None
        if not graph.is_broken:
            _under_way.remove(pool)
            graph.end_on(stream)


def end_allocating(index, pool):
    if pool not in _under_way:
        raise RuntimeError("not currently recording to that pool")
    _under_way.remove(pool)


def holds_the_cache():
    """While a capture is under way, torch gives no memory back."""
    return bool(_under_way)
