"""The stand-in's collectives, over gloo. As under NCCL, a device's group takes no CPU tensor."""

from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from tests.standin import NAME
from tests.standin.memory import CPU, is_ours, on_host

BACKEND = f"{NAME}:gloo"
_libraries = []


def register():
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(name, partial(_run, op), "PrivateUse1", allow_override=True)


def _run(op, *args):
    if any(isinstance(each, torch.Tensor) and not is_ours(each) for each in tree_leaves(args)):
        raise RuntimeError(f"Tensors must be on the device, and dense: {op}")
    place = next(n for n, each in enumerate(op._schema.arguments) if each.name == "process_group")
    lowered = list(tree_map(lambda each: on_host(each) if is_ours(each) else each, args))
    lowered[place] = _for_the_cpu(dist.ProcessGroup.unbox(args[place])).boxed()
    result = op(*lowered)
    *outputs, work = result if isinstance(result, tuple) else [result]
    # A send may wait for its receiver. Everything else is done at once, as there are no streams.
    if work is not None and "send" not in str(op) and "recv" not in str(op):
        dist.Work.unbox(work).wait()
    return (*args[: len(outputs)], work) if outputs else work


def _for_the_cpu(group):
    """The same ranks and connections."""
    gloo = dist.ProcessGroup.BackendType.GLOO
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._set_default_backend(gloo)
    twin._register_backend(CPU, gloo, group._get_backend(torch.device(NAME)))
    return twin
