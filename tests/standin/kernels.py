"""The stand-in's operations: the CPU's kernels, under CUDA's rules."""

import warnings
from functools import cache, partial

import torch
from torch import Tensor

from tests.standin import NAME, graphs, hooks, syncs
from tests.standin.memory import CPU, as_on_a_cpu, is_ours, on_device, on_host, point_at

aten = torch.ops.aten

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their results, or the sizes of those, are read by the host.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique"}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive"}
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_libraries = []


def register():
    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, own])
    everything.fallback(run, "PrivateUse1")
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU")}
    for name in names | {"aten::copy_", "aten::_to_copy", "aten::_grouped_mm", "aten::convolution"}:
        if name.startswith("aten::"):
            own.impl(name, partial(_run_by_name, name), "PrivateUse1")
    with warnings.catch_warnings(action="ignore"):
        # Or `parameter.data = parameter.to(device)` would be refused.
        own.impl("_has_compatible_shallow_copy_type", lambda *_: True, "CompositeImplicitAutograd")
    own.impl("record_stream", lambda *_: None, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        own.impl("scaled_dot_product_attention", _fused_attention, key)


def _run_by_name(name, /, *args, **kwargs):
    op, is_view = _look_up(name)
    return as_on_a_cpu(op, *args, **kwargs) if is_view else run(op, *args, **kwargs)


@cache
def _look_up(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    return op, op.is_view or packet in ("set_", "is_set_to")


class _Operands:
    """Takes one call's arguments to the host, and its results back."""

    def __init__(self):
        self.pairs, self.strangers = [], []

    def lower(self, value):
        if is_ours(value):
            self.pairs.append((value, host := on_host(value)))
            return host
        if isinstance(value, Tensor):
            self.strangers.append(value)
        elif isinstance(value, list | tuple):
            return [self.lower(each) for each in value]
        return CPU if isinstance(value, torch.device) and value.type == NAME else value

    def lift(self, value):
        if isinstance(value, Tensor):
            given = next((ours for ours, host in self.pairs if host is value), None)
            return on_device(value) if given is None else given
        return type(value)(map(self.lift, value)) if isinstance(value, list | tuple) else value


def run(op, /, *args, **kwargs):
    hooks.raise_held()
    operands = _Operands()
    host_args = operands.lower(args)
    host_kwargs = {key: operands.lower(each) for key, each in kwargs.items()}
    name, kernel = _kernel_for(op)
    leaves = name == "_to_copy" and kwargs.get("device", args[0].device).type != NAME
    _check(op, name, args, kwargs, operands.strangers, leaves)
    graph = graphs.capturing()
    given = graph and graph.addresses(args, kwargs)
    result = kernel(*host_args, **host_kwargs)
    if leaves or (name == "copy_" and not is_ours(args[0])):
        return result
    if op._schema.is_mutable:
        for ours, host in operands.pairs:
            if ours.shape != host.shape:  # an `out` that has been resized
                point_at(ours, host)
    result = operands.lift(result)
    if graph:
        graph.add(partial(_on_cpu, kernel), given, result)
    return result


def _on_cpu(kernel, /, *args, **kwargs):
    return kernel(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))


def _check(op, name, args, kwargs, strangers, leaves):
    if name in _COPIES:
        blocks = not (kwargs.get("non_blocking") or args[2:] == (True,))
        if (strangers or leaves) and (blocks or graphs.capturing()) and args[0].numel():
            syncs.note("a copy between host and device")
    elif name in _INDEXING:
        indices = [each for each in args[1] if each is not None]
        if not is_ours(args[0]) or any(not is_ours(each) and each.ndim for each in args[2:3]):
            raise RuntimeError(f"Expected all tensors to be on the same device: {op}")
        fills = name != "index" and len(indices) == 1 and not is_ours(args[2])
        if any(not is_ours(i) or (i.dtype == torch.bool and not fills) for i in indices):
            syncs.note("indexing by a mask or from the host")
    elif any(each.ndim for each in strangers) or (name[-1] == "_" and _is_stranger(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device: {op}")
    elif name in _SYNCING or (name == "repeat_interleave" and not kwargs.get("output_size")):
        syncs.note(name)


def _is_stranger(value):
    return isinstance(value, Tensor) and not is_ours(value)


@cache
def _kernel_for(op):
    name = op._schema.name.partition("::")[2]
    if name in _FACTORS:
        return name, partial(_product, op, _FACTORS[name])
    if name == "histc":  # only CUDA's takes integers
        return name, lambda x, *args, **kwargs: op(x.float(), *args, **kwargs).to(x.dtype)
    if name.startswith("bitwise_"):  # a wrapped number arrives as a plain one
        return name, op.overloadpacket
    if name in ("empty", "empty_strided"):
        return name, partial(_uninitialised, op)
    return name, op


def _uninitialised(op, *args, **kwargs):
    """A device hands out used memory, so a small tensor that is read too early shows NaNs."""
    made = op(*args, **kwargs)
    if made.is_floating_point() and made.nbytes <= 2**20:
        made.untyped_storage().fill_(255)
    return made


def _product(op, factors, *args, **kwargs):
    """Adds up in float32, as tensor cores do. Most CPUs are also far faster so."""
    dtype = args[factors[0]].dtype
    if dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
        args = [to_tf32(each) if n in factors else each for n, each in enumerate(args)]
    if dtype == torch.float32 and op is aten.mm.default:
        return _mm(*args)
    if dtype not in (torch.float16, torch.bfloat16) or "out" in kwargs:
        return op(*args, **kwargs)
    if any(isinstance(each, Tensor) and each.dtype != dtype for each in args):
        raise RuntimeError(f"expected the factors of {op} to have the same dtype")
    wanted = next((each for each in args if isinstance(each, torch.dtype)), dtype)
    wide = [each.float() for each in args if isinstance(each, Tensor)]
    return (_mm if op.overloadpacket is aten.mm else op.overloadpacket)(*wide, **kwargs).to(wanted)


def _mm(left, right):
    from rollstream.model.products import product  # twice as fast as torch's on some processors

    suits = left.ndim == right.ndim == 2 and left.shape[1] == len(right) and right.numel() > 2**16
    return product(left, right.T) if suits and right.dtype == left.dtype else aten.mm(left, right)


def to_tf32(tensor):
    """Keeps ten bits of each mantissa."""
    return tensor.view(torch.int32).add(1 << 12).bitwise_and_(-(1 << 13)).view(torch.float32)


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """As on a GPU, the scores take no memory, where torch would use its plain formula."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    suits = query.ndim == 4 and query.numel() and key.numel() and key.shape == value.shape
    if not suits or len(query) != len(key) or (attn_mask is not None and attn_mask.requires_grad):
        plain = aten._scaled_dot_product_attention_math
        return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    if query.shape[1] != key.shape[1] and not options.get("enable_gqa"):
        key, value = (each.expand(*query.shape[:2], -1, -1) for each in (key, value))
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    qkv = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *qkv, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]
