"""What kind of model this is: its attention, its windows, and its experts and their routers."""

from typing import Any

import torch
from transformers import PreTrainedModel

from rollstream.images.vision import Vision

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "attention", "mlp", "moe"}
ROUTED_TYPES = ("qwen3_moe", "qwen3_next", "qwen2_moe", "mixtral", "olmoe")
"""Their routers take a softmax and then its top k, which is what replay computes again."""


def mixes_by_attention_alone(model: PreTrainedModel) -> bool:
    """False for recurrent or convolutional layers, and for attention written by hand."""
    return model.is_backend_compatible() and _layer_types(model) <= _ATTENTION_LAYERS


def has_known_layers(model: PreTrainedModel) -> bool:
    """False where layers may choose their own keys, which a short probe would not show."""
    return _layer_types(model) <= _ATTENTION_LAYERS | _OTHER_LAYERS


def is_blind_to_padding(model: PreTrainedModel, context_length: int) -> bool:
    """False where a row's padding or its neighbours matter only beyond a short probe's length."""
    rescales = (rescaling_length(model) or context_length) < context_length
    return has_known_layers(model) and not (rescales or "chunked_attention" in _layer_types(model))


def recurrent_numbers(model: PreTrainedModel) -> int:
    """About how many numbers the layers that have a short convolution keep for a sequence."""
    total = 0
    for layer in model.modules():
        if isinstance(convolution := getattr(layer, "conv1d", None), torch.nn.Conv1d):
            # The state is a matrix: a delta rule's keys by values, or Mamba's state by channels.
            rows = getattr(layer, "head_k_dim", 0) or getattr(layer, "ssm_state_size", 0)
            columns = getattr(layer, "value_dim", 0) or convolution.in_channels
            total += rows * columns + convolution.in_channels * convolution.kernel_size[0]
    return total


def vision_of(model: torch.nn.Module) -> Vision | None:
    """The image processor of a model that was loaded to read images."""
    return getattr(model, "image_reader", None)


def patches_per_token(model: PreTrainedModel) -> float:
    """How many of a vision tower's patches make one of the prompt's tokens."""
    config, tower = model.config, model.config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return float((tower.image_size // tower.patch_size) ** 2 / tokens)
    return float(getattr(config, "scale_factor", 0) or getattr(tower, "spatial_merge_size", 1)) ** 2


def head_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """How many query heads and key heads there are, and how wide each is, in the widest layer."""
    config = model.config.get_text_config()
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return max(map(_head_shape, layers), key=lambda shape: shape[1] * shape[2])


def _head_shape(config: Any) -> tuple[int, int, int]:
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", 0) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


def feed_forward_width(model: PreTrainedModel) -> int:
    """Of the widest layer."""
    config = model.config.get_text_config()
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return int(max(width) if isinstance(width, list) else width)


def experts_per_token(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts"))
    return next(filter(None, counts), 1)


def attention_window(model: PreTrainedModel) -> int | None:
    """The length beyond which some layer stops seeing the whole sequence, if there is one."""
    if _layer_types(model) == {"full_attention"}:
        return None
    config = model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return min(filter(None, windows), default=None)


def rescaling_length(model: PreTrainedModel) -> int | None:
    """The length beyond which one sequence changes the position encoding of its whole batch."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    switches = rope.get("rope_type") == "longrope"
    return rope.get("original_max_position_embeddings") if switches else None


def _layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def experts_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules of transformers' experts interface: each parameter's first axis is the expert."""
    return [each for each in model.modules() if hasattr(each, "is_concatenated")]


def routers_in(model: PreTrainedModel) -> dict[int, torch.nn.Module]:
    """The routers by the number of their layer. Empty if they are of a kind that we do not know."""
    if model.config.model_type not in ROUTED_TYPES:
        return {}
    layers = enumerate(model.base_model.get_submodule("layers").children())
    blocks = {number: getattr(layer, "mlp", None) for number, layer in layers}
    return {n: block.gate for n, block in blocks.items() if block and hasattr(block, "experts")}


def route_shape(model: PreTrainedModel) -> tuple[int, int]:
    """The layers, dense ones included, and the experts in each that a token's route names."""
    return model.config.num_hidden_layers, model.config.num_experts_per_tok
