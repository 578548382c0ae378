"""`torch.standin`, which answers what `torch.cuda` would."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from tests.standin import NAME, VISIBLE, collectives, graphs, hooks, kernels, syncs
from tests.standin.memory import usage


class Stream:
    """And an event. All work is done by the time that it has been queued."""

    work_space = None

    def __init__(self, *args, **kwargs):
        pass

    def wait(self, *args):
        pass

    wait_stream = wait_event = record = wait

    def synchronize(self):
        syncs.note("synchronize")

    def record_event(self, *args):
        return Stream()

    def query(self):
        return True

    def is_capturing(self):
        return graphs.capturing() is not None


class Module(_DummyBackendModule):
    Stream = Event = Stream
    Graph = graphs.Graph
    graph = staticmethod(graphs.capture)
    graph_pool_handle = object

    def device_count(self):
        return len(list(filter(None, os.environ.get(VISIBLE, "").split(","))))

    def is_available(self):
        return self.device_count() > 0

    def get_device_name(self, device=None):
        return "Stand-in"

    def get_device_properties(self, device=None):
        return SimpleNamespace(name=self.get_device_name(), total_memory=usage.total)

    def mem_get_info(self, device=None):
        return usage.total - usage.now, usage.total

    def memory_allocated(self, device=None):
        return usage.now

    def max_memory_allocated(self, device=None):
        return usage.peak

    def memory_reserved(self, device=None):
        return usage.peak if graphs.holds_the_cache() else usage.now

    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device=None):
        usage.peak = usage.now

    def set_per_process_memory_fraction(self, share, device=None):
        usage.share = share

    def synchronize(self, device=None):
        syncs.note("synchronize")

    def current_stream(self, device=None):
        return Stream()

    def is_current_stream_capturing(self):
        return Stream().is_capturing()

    def stream(self, which):
        return nullcontext()

    device = stream

    def empty_cache(self, *args):
        pass

    set_device = set_rng_state = empty_cache

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self):
        return True


def plug_in(torch):
    _setup_privateuseone_for_python_backend(NAME, module := Module())
    kernels.register()
    collectives.register()
    hooks.register()
    # These would ask an allocator or a stream in C++, which a device in Python cannot have.
    memory = ("allocated", "reserved")
    names = [f"{most}memory_{kind}" for most in ("", "max_") for kind in memory]
    for name in (*names, "reset_peak_memory_stats", "empty_cache", "synchronize", "current_stream"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.get_memory_info = module.mem_get_info
    setattr(torch._C, f"_{NAME}_endAllocateToPool", graphs.end_allocating)
    torch.Tensor.record_stream = lambda *args: None
    torch.Tensor.pin_memory = _pinned
    torch.Tensor.is_pinned = lambda tensor, *args: False
    resize = torch.UntypedStorage.resize_

    def resize_in_the_count(storage, size):
        if storage.device.type != NAME:
            return resize(storage, size)
        storage.allocation.resize(size)  # FSDP frees its gathered weights so
        return storage

    torch.UntypedStorage.resize_ = resize_in_the_count


def _pinned(tensor, *args, **kwargs):
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor.clone()
