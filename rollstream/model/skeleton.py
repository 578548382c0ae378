"""A model without its weights, for ranks that each load only their share of them."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.images.vision import vision_for
from rollstream.model.adapters import add_adapters
from rollstream.model.dequantizing import dequantized
from rollstream.model.loading import Head, check_files, loading, model_class, require_whole
from rollstream.model.vision_tower import share_repeated_images
from rollstream.model.weight_names import by_parameter, meta_model_of
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.layout import SINGLE_FILE, shards_in
from rollstream.store.tensors import LazyTensors, TensorFile
from rollstream.text.adapter_folder import adapter_in
from rollstream.text.model_files import stored_quantization
from rollstream.text.model_folder import CONFIG, read_json


def skeleton(
    folder: Path,
    dtype: torch.dtype,
    head: Head = "tokens",
    images: bool = False,
    trusted: bool = False,
) -> PreTrainedModel:
    """Builds a model from its config alone, with parameters on the meta device and real buffers."""
    from accelerate import init_empty_weights

    with loading(folder):
        kind, config, options = model_class(folder, head, images, trusted)
        with init_empty_weights(include_buffers=False):
            model = kind.from_config(config, dtype=dtype, **options)
        model.tie_weights()
    return cast(PreTrainedModel, model.eval())


def open_model(
    folder: Path, dtype: torch.dtype, head: Head, recipe: Recipe, *, widens: bool = False
) -> tuple[PreTrainedModel, Mapping[str, Tensor]]:
    """A skeleton with the recipe's adapters, and its parameters' values, read when asked for.

    One that `widens` dequantises stored weights, and leaves a saved adapter to its caller.
    """
    check_files(folder)
    model: Any = skeleton(folder, dtype, head, recipe.model.images, recipe.model.trust_remote_code)
    model.image_reader = vision_for(recipe, folder)
    if model.image_reader:
        share_repeated_images(model)
    if not widens:
        require_shareable(folder)
    files = stored_tensors(folder)
    plain = dequantized(files, model) if stored_quantization(folder) else files
    stored = by_parameter(meta_model_of(model), plain)
    own, sources = model.state_dict(keep_vars=True), dict[int, str]()
    for name, tensor in own.items():
        if name in stored:  # a tied weight may be stored under either name
            sources.setdefault(id(tensor), name)
    missing = {name for name, tensor in own.items() if id(tensor) not in sources}
    misshapen = {name for name in sources.values() if stored.shapes[name] != own[name].shape}
    for name in require_whole(model, folder, head, missing, set(stored) - set(own), misshapen):
        replace(model.get_parameter(name), torch.zeros_like(own[name], device="cpu"))
    for buffer in model.buffers():
        if id(buffer) in sources:
            buffer.copy_(stored[sources[id(buffer)]])
    if recipe.lora:
        _add_real_adapters(model, recipe, head, folder, sources)
    parameters = dict(model.named_parameters())
    new: dict[str, Any] = {n: p.data for n, p in parameters.items() if id(p) not in sources}
    for name in new:
        replace(parameters[name], new[name].to("meta"))
    names = {n: sources[id(p)] for n, p in parameters.items() if id(p) in sources}
    shapes = {name: stored.shapes[source] for name, source in names.items()}
    return model, ChainMap(new, cast(Any, LazyTensors(shapes, lambda name: stored[names[name]])))


def stored_tensors(folder: Path) -> TensorFile:
    """Those that transformers would read. A folder may hold other copies of the weights."""
    single = folder / SINGLE_FILE
    return TensorFile([single] if single.exists() else shards_in(folder))


def why_unshareable(folder: Path) -> str | None:
    """Why ranks cannot each load a share of this model, if they cannot."""
    if adapter := adapter_in(folder):
        return f"{adapter.resolve()} is an adapter, and cannot be loaded in shares: merge it"
    if read_json(folder / CONFIG).get("quantization_config"):
        return f"{folder} is quantised, and cannot be loaded in shares: use its original"
    return None


def require_shareable(folder: Path) -> None:
    if fault := why_unshareable(folder):
        raise InputError(fault)


def replace(parameter: torch.nn.Parameter, value: Tensor) -> None:
    """Sets a parameter in place, even from the meta device, so that what is tied to it stays so."""
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(value, parameter.requires_grad))


def _add_real_adapters(
    model: PreTrainedModel, recipe: Recipe, head: Head, folder: Path, stored: Mapping[int, str]
) -> None:
    """Adds adapters on the CPU.

    PEFT puts one where its layer is, so each is lent a number there.
    """
    base = [each for each in model.parameters() if id(each) in stored]
    for parameter in base:
        replace(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    add_adapters(model, recipe, head, folder)
    for parameter in base:
        replace(parameter, parameter.data.to("meta"))
