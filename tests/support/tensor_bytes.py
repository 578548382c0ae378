"""Counting the bytes of the tensors that some work makes, which no allocator's habits change."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorBytes(TorchDispatchMode):
    """The largest tensor, and the most that are alive at once. It sees only its own thread."""

    def __init__(self):
        super().__init__()
        self.largest = self.peak = self._total = 0
        self._alive = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or op._schema.is_mutable) or op is torch.ops.aten.lift_fresh.default:
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                    self._note(each.untyped_storage())
        return result

    def _note(self, storage):
        if id(storage) not in self._alive and storage.device.type != "meta":
            self._alive.add(id(storage))
            self._total += (size := storage.nbytes())
            self.largest, self.peak = max(self.largest, size), max(self.peak, self._total)
            weakref.finalize(storage, self._forget, id(storage), size)

    def _forget(self, name, size):
        self._alive.remove(name)
        self._total -= size


def growth(work, length, times=4):
    """The larger of two ratios, over `times`: 1 or less where memory is linear in the length."""
    counts = []
    for each in (length, times * length):
        with TensorBytes() as count:
            work(each)
        counts.append(count)
    short, long = counts
    return max(long.largest / short.largest, long.peak / short.peak) / times
