"""Watching a rank's operations, and making one of them fail."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """Counts the operations that make a tensor. Those with a number in `failing` find no memory."""

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.count = failing, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        schema = op._schema
        makes = any(str(each.type) == "Tensor" and not each.alias_info for each in schema.returns)
        if op.namespace == "aten" and makes:
            self.count += 1
            if self.count in self.failing:
                raise torch.OutOfMemoryError(f"planted in {op}")
        return op(*args, **kwargs or {})


class Reductions(TorchDispatchMode):
    """Counts the floats that pass through reducing collectives."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and "reduce" in str(op):
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            self.count += sum(each.numel() for each in tensors if each.is_floating_point())
        return op(*args, **kwargs or {})
