"""What a model's config says about whether its attention can be rearranged."""

import torch
from transformers import PreTrainedModel

from rollstream.images.vision import Vision

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def mixes_by_attention_alone(model: PreTrainedModel) -> bool:
    """False for recurrent or convolutional layers, and for attention written by hand."""
    return model.is_backend_compatible() and _layer_types(model) <= _ATTENTION_LAYERS


def vision_of(model: torch.nn.Module) -> Vision | None:
    """Set on a model that was loaded to read images."""
    return getattr(model, "image_reader", None)


def head_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """How many query heads and key heads there are, and how wide each is."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", 0) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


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


def probe_seeds(dtype: torch.dtype) -> range:
    """A fast path must agree on one probe: on some random tokens, a model magnifies rounding.

    The tolerance of a narrower type is too wide to give a wrong path several chances.
    """
    return range(3 if dtype == torch.float32 else 1)


def logprobs_agree(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a fast path differs from the stock forward pass by rounding only."""
    # Rounding alone gives SmolLM2-135M a mean gap of 5e-6 in float32 and 0.08 in bfloat16.
    tolerance = 2e-4 if dtype == torch.float32 else 0.25
    return bool((ours - stock).abs().mean() <= tolerance)


def _layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())
