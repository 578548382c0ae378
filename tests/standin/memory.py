"""The stand-in's tensors, which are the host's under another label, and their size in all."""

import os
import threading

import torch

from tests.standin import MEMORY, NAME

_AS_ON_A_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
CPU = torch.device("cpu")


class Usage:
    def __init__(self):
        self.now = self.peak = 0
        self.share = 1.0
        self._lock = threading.RLock()  # the collector may free a tensor in mid-count

    @property
    def total(self):
        return int(float(os.environ.get(MEMORY, 12e9)))

    def add(self, size):
        with self._lock:
            if size > 0 and self.now + size > (limit := int(self.total * self.share)):
                raise torch.OutOfMemoryError(
                    f"{NAME} out of memory. Tried to allocate {size} bytes, with {self.now} of "
                    f"{limit} in use."
                )
            self.now += size
            self.peak = max(self.peak, self.now)


usage = Usage()


class Allocation:
    """Lives as long as the device's storage that it belongs to."""

    size = 0

    def __init__(self, host):
        self.host = host
        self.resize(host.nbytes())

    def resize(self, size, usage=usage):
        usage.add(size - self.size)
        self.size = size

    def __del__(self):
        self.resize(0)


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def allocation_of(tensor):
    """None for an empty tensor that torch made without asking the device."""
    return getattr(tensor.untyped_storage(), "allocation", None)


def geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if (allocation := allocation_of(tensor)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return view_of(allocation.host, tensor.dtype, geometry(tensor))


def view_of(storage, dtype, where):
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, *where)


def on_device(host):
    """Takes over a CPU tensor's memory."""
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.allocation = Allocation(memory)
    as_on_a_cpu(_SET, tensor, storage, *geometry(host))
    return tensor


def as_on_a_cpu(op, *args, **kwargs):
    """For operations that read and write no numbers."""
    return op.redispatch(_AS_ON_A_CPU, *args, **kwargs)
