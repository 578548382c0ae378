"""QLoRA's frozen model: linear layers in 4-bit NF4, through bitsandbytes.

Every role must hold the very same model. So it is quantised on the host, where no device's rounding
has a say, and from the values in its files, whatever type the role computes in.
"""

import logging
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from rollstream.model.architecture import experts_in
from rollstream.schemas.errors import InputError, to_install

BYTES_PER_QUANTIZED = 0.5 + 4 / 64
"""For each weight of a linear layer: 4 bits, and a float32 scale for every 64."""

# Whenever PEFT imports it, it asks for a package with the CPU kernel that `compute_in` turns off.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def require_bitsandbytes(user: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{user} needs bitsandbytes: {to_install('qlora')}")


def require_quantizable(skeleton: PreTrainedModel) -> None:
    require_bitsandbytes("lora.quantize")
    if stored := getattr(skeleton.config, "quantization_config", None):
        if stored.get("load_in_4bit"):
            return
        raise InputError("lora.quantize needs a model that is not quantised yet: use its original")
    if experts_in(skeleton):
        raise InputError(
            f"lora.quantize cannot shrink {type(skeleton).__name__}: its experts, which are most "
            "of it, are fused tensors and not linear layers. Share it out with train.zero_stage=3"
        )


def quantized_parameters(skeleton: PreTrainedModel) -> int:
    """How many are held in 4 bits. Embeddings, norms, biases and the output layer are not."""
    layers = skeleton.base_model.modules()
    return sum(each.weight.numel() for each in layers if isinstance(each, torch.nn.Linear | Conv1D))


def loading_options(dtype: torch.dtype) -> dict[str, Any]:
    """Options with which `from_pretrained` reads and quantises one tensor at a time."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        # Quantised scales begin with a mean, whose last bit depends on the number of threads.
        bnb_4bit_use_double_quant=False,
    )
    return {"quantization_config": config, "dtype": torch.float32, "device_map": {"": "cpu"}}


def layers_to_quantize(skeleton: PreTrainedModel) -> list[torch.nn.Module]:
    """Those that `from_pretrained` quantises under `loading_options`."""
    wide = list(skeleton._keep_in_fp32_modules or ())
    kept = HfQuantizer.get_modules_to_not_convert(skeleton, None, wide)
    return [
        layer
        for name, layer in skeleton.named_modules()
        if isinstance(layer, Conv1D) or type(layer) is torch.nn.Linear
        if should_convert_module(name, kept)
    ]


def rounded_to_4_bits(
    weight: torch.Tensor, layer: torch.nn.Module, dtype: torch.dtype
) -> torch.Tensor:
    """The weight that the layer computes with in `dtype`, once it is quantised."""
    require_bitsandbytes("lora.quantize")
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn.modules import Params4bit

    rows = (weight.T if isinstance(layer, Conv1D) else weight).float()
    packed: Any = Params4bit(rows, compress_statistics=False, quant_type="nf4")
    packed = packed.to("cpu")  # which quantises it
    packed.quant_state.dtype = dtype
    rounded: torch.Tensor = dequantize_4bit(packed.data, packed.quant_state)
    return rounded.T if isinstance(layer, Conv1D) else rounded


def misshapen_in(model: PreTrainedModel, skeleton: PreTrainedModel) -> set[str]:
    """The weights whose shape is not the config's, which transformers ignores as it quantises."""
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
    for name, layer in _quantized_layers(model).items():
        shape = tuple(layer.weight.quant_state.shape)
        shapes[f"{name}.weight"] = shape[::-1] if layer.source_cls is Conv1D else shape
    wanted = dict(skeleton.named_parameters(remove_duplicate=False))
    return {name for name, shape in shapes.items() if wanted[name].shape != shape}


def compute_in(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Gives a model that was loaded with `loading_options` the type that it computes in."""
    model.config.dtype = dtype
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for layer in _quantized_layers(model).values():
        layer.weight.quant_state.dtype = layer.compute_dtype = dtype
        # Or its first pass without gradients repacks the weight for a kernel that rounds to
        # bfloat16, has no backward pass, and cannot leave the CPU.
        layer.support_avx512bf16_for_cpu = False


def as_plain_model(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts a model that transformers has dequantised on reading, into a type of its own choice."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.config.dtype = dtype
    model.requires_grad_(True)
    _forget_stored_format(model)


def dequantize(model: PreTrainedModel) -> None:
    """Makes it a plain model with the weights that it computed with."""
    transposed = [n for n, each in _quantized_layers(model).items() if each.source_cls is Conv1D]
    model.dequantize()
    _forget_stored_format(model)
    model.is_loaded_in_4bit = False  # type: ignore[assignment]
    for name in transposed:  # transformers leaves a Linear, which would be saved the wrong way
        layer: Any = model.get_submodule(name)
        original = Conv1D(layer.out_features, layer.in_features)
        original.weight = torch.nn.Parameter(layer.weight.T.contiguous())
        original.bias = layer.bias
        model.set_submodule(name, original)


def _forget_stored_format(model: Any) -> None:
    """Keeps saving from turning the weights back into their stored format."""
    model._weight_conversions = None


def _quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if hasattr(each, "quant_state")}
