"""Passing an image through the vision tower once, however many of a pass's rows have it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from rollstream.store.tensors import digests

_TOWERS = {
    *("SiglipVisionModel", "Idefics3VisionTransformer", "SmolVLMVisionTransformer"),
    *("Qwen2VisionTransformerPretrainedModel", "Qwen2_5_VisionTransformerPretrainedModel"),
    *("Qwen3VLVisionModel", "Qwen3VLMoeVisionModel", "Qwen3_5VisionModel", "Qwen3_5MoeVisionModel"),
}
"""Those whose tensors have one image or tile after the other, each computed apart."""
_BY_IMAGE = ("pixel_values", "patch_attention_mask", "grid_thw")


def share_repeated_images(model: PreTrainedModel) -> None:
    tower = model.get_encoder("image")
    if type(tower).__name__ in _TOWERS:  # the `model_type` in published configs varies
        tower.forward = partial(_once_each, tower.forward)


def _once_each(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = {name: kwargs[name] for name in _BY_IMAGE if kwargs.get(name) is not None}
    tensors = [*args, *named.values()]
    grid = kwargs.get("grid_thw")  # Qwen's images are runs of patches, of any length
    sizes = [1] * len(tensors[0]) if grid is None else grid.prod(-1).tolist()
    if len(sizes) == 1:
        return forward(*args, **kwargs)

    def of_inputs(tensor: Tensor) -> Sequence[Tensor]:
        return torch.split(tensor, 1) if tensor is grid else _by_image(tensor, sizes)

    firsts: dict[tuple[str, ...], int] = {}
    sources = []
    for image, parts in enumerate(zip(*map(of_inputs, tensors), strict=True)):
        own = digests({str(n): part for n, part in enumerate(parts)})
        sources.append(firsts.setdefault(tuple(own.values()), image))
    if len(distinct := list(firsts.values())) == len(sizes):
        return forward(*args, **kwargs)

    def without_repeats(tensor: Tensor) -> Tensor:
        parts = of_inputs(tensor)
        return torch.cat([parts[image] for image in distinct])

    def with_repeats(tensor: Tensor) -> Tensor:
        parts = _by_image(tensor, [sizes[image] for image in distinct])
        by_source = dict(zip(distinct, parts, strict=True))
        return torch.cat([by_source[image] for image in sources])

    args, named = tree_map_only(Tensor, without_repeats, (args, named))
    return tree_map_only(Tensor, with_repeats, forward(*args, **kwargs | named))


def _by_image(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Splits it in proportion to the images' sizes, since a tower may merge patches."""
    total = sum(sizes)
    return torch.split(tensor, [size * len(tensor) // total for size in sizes])
