"""Reading a quantised checkpoint as a plain one, a tensor at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollstream.model.quantization import require_bitsandbytes
from rollstream.store.tensors import LazyTensors, TensorFile

_BITSANDBYTES = ".quant_state.bitsandbytes__"
_BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_PACKED_FP4 = ("torch.int8", "torch.float4_e2m1fn_x2")


class _Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    parts: list[str]
    """The stored tensors that it is made of."""
    read: Callable[[], Tensor]


def dequantized(stored: TensorFile, model: PreTrainedModel) -> LazyTensors:
    """The tensors that the original's files would have, as a `model` of its type computes them."""
    found = [*_from_4_bits(stored, model), *_from_fp8(stored), *_from_mxfp4(stored)]
    parts, weights = {part for each in found for part in each.parts}, {w.name: w for w in found}
    shapes = {name: shape for name, shape in stored.shapes.items() if name not in parts}
    shapes |= {name: torch.Size(each.shape) for name, each in weights.items()}
    return LazyTensors(shapes, lambda n: weights[n].read() if n in weights else stored[n])


def _from_4_bits(stored: TensorFile, model: PreTrainedModel) -> Iterator[_Weight]:
    dtype = model.dtype
    transposed = {f"{n}.weight" for n, each in model.named_modules() if isinstance(each, Conv1D)}

    def state_of(parts: list[str]) -> Any:
        require_bitsandbytes("a model in 4 bits")
        from bitsandbytes.functional import QuantState

        return QuantState.from_dict({part: stored[part] for part in parts}, torch.device("cpu"))

    def read(name: str, parts: list[str], transposes: bool) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        (state := state_of(parts)).dtype = dtype
        weight: Tensor = dequantize_4bit(stored[name], state)
        return weight.T if transposes else weight

    for key in (each for each in stored if _BITSANDBYTES in each):
        name = key.partition(_BITSANDBYTES)[0]
        parts = [key, *(p for each in _BITSANDBYTES_PARTS if (p := f"{name}.{each}") in stored)]
        transposes = not transposed.isdisjoint({name, f"{model.base_model_prefix}.{name}"})
        shape = tuple(state_of(parts).shape)[:: -1 if transposes else 1]
        yield _Weight(name, shape, parts, partial(read, name, parts, transposes))


def _from_fp8(stored: TensorFile) -> Iterator[_Weight]:
    def read(name: str, scales: str) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        factors = stored[scales]
        # The result takes their type, and is to be rounded only once. Bytes are exponents.
        factors = factors.float() if factors.is_floating_point() else factors
        pair: Any = {"weight$": stored[name], "weight_scale_inv": factors}
        found: Any = Fp8Dequantize(None).convert(pair)
        return torch.as_tensor(found["weight"])

    for name, shape in stored.shapes.items():
        names = (f"{name}_scale_inv", *[f"{name[:-6]}scale"] * name.endswith(".weight"))
        if scales := next((each for each in names if each in stored), None):
            width = shape[-1] * (2 if stored.stored[name].dtype in _PACKED_FP4 else 1)
            yield _Weight(name, (*shape[:-1], width), [scales], partial(read, name, scales))


def _from_mxfp4(stored: TensorFile) -> Iterator[_Weight]:
    def read(blocks: str, scales: str) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(stored[blocks], stored[scales])

    for blocks, shape in stored.shapes.items():
        name = blocks.removesuffix("_blocks")
        if name != blocks and (scales := f"{name}_scales") in stored:
            experts, rows, groups, pairs = shape
            whole = experts, 2 * groups * pairs, rows
            yield _Weight(name, whole, [blocks, scales], partial(read, blocks, scales))
