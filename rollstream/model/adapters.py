"""LoRA through PEFT. The model stays the one that was loaded, with some layers wrapped."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollstream.images.vision import vision_for
from rollstream.model.loading import Head, assign_weights, load_model, named_weights
from rollstream.model.quantization import dequantize
from rollstream.model.saved_adapter import (
    ADAPTER_NAME,
    embedding_layers,
    load_saved_adapter,
    merge_adapters,
)
from rollstream.model.weight_names import Publication, meta_model_for_names
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.tensors import write_tensors
from rollstream.text.adapter_folder import adapter_in


def load_policy(
    recipe: Recipe, folder: Path, device: torch.device, dtype: torch.dtype, *, critic: bool = False
) -> PreTrainedModel:
    """Loads version 0, in the shape that the run's versions are assigned to."""
    model = load_base(recipe, folder, device, dtype, critic=critic)
    if recipe.lora:
        add_adapters(model, recipe, head_of(recipe, critic), folder)
    return model


def load_base(
    recipe: Recipe, folder: Path, device: torch.device, dtype: torch.dtype, *, critic: bool = False
) -> PreTrainedModel:
    """Loads the model without the run's adapters. A run that has none merges the folder's own."""
    head, vision = head_of(recipe, critic), vision_for(recipe, folder)
    quantize = bool(recipe.lora and recipe.lora.quantize)
    trusted = recipe.model.trust_remote_code
    model = load_model(
        folder,
        device,
        dtype,
        head,
        vision,
        quantize=quantize,
        trusted=trusted,
        with_adapter=not recipe.lora,
    )
    if hasattr(model, "peft_config"):
        merge_adapters(model)
        model.requires_grad_(True)
    return model


def head_of(recipe: Recipe, critic: bool = False) -> Head:
    return "scalar or new" if critic or recipe.algorithm == "reward_model" else "tokens"


class RoundingError:
    """How far a merge is from the adapter's update once the weights are rounded to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._of_error = self._of_update = 0.0

    def add(self, before: torch.Tensor, after: torch.Tensor) -> None:
        left = after.to(self._dtype).float() - before.to(self._dtype).float()
        self._of_error += float((left - (after - before)).norm()) ** 2
        self._of_update += float((after - before).norm()) ** 2

    @property
    def share(self) -> float:
        """The error as a share of the update's norm: 1 if all of the update is rounded away."""
        return math.sqrt(self._of_error / self._of_update) if self._of_update else 0.0


@torch.no_grad()
def whole_model(
    recipe: Recipe,
    folder: Path,
    tensors: Mapping[str, torch.Tensor],
    rounding: RoundingError | None = None,
) -> PreTrainedModel:
    """A version as a plain model on the CPU, with any adapter merged.

    The merge is in float32, since 16 bits round small updates away.
    """
    # In the published type, which is the one that the trainer held the base model in.
    model = load_base(recipe, folder, torch.device("cpu"), next(iter(tensors.values())).dtype)
    if not recipe.lora:
        assign_weights(model, tensors)
        return model
    if getattr(model, "is_quantized", False):
        try:
            dequantize(model)
        except NotImplementedError:
            raise InputError(
                f"transformers cannot dequantise {folder}, so no adapter can be merged into it: "
                "`export --adapter` writes the adapter alone"
            ) from None
    model.float()
    add_adapters(model, recipe, head_of(recipe), folder)
    assign_weights(model, tensors)
    merge_adapters(model, rounding.add if rounding else None)
    return model


def write_version(model: PreTrainedModel, target: Path, shard_bytes: float = math.inf) -> str:
    """Writes the weights under the names that the trainer publishes, and returns the checksum."""
    weights = named_weights(model)
    publication = Publication(weights, meta_model_for_names(model))
    return write_tensors(target, dict(publication.tensors(weights.get)), shard_bytes)


@torch.no_grad()
def add_adapters(model: PreTrainedModel, recipe: Recipe, head: Head, folder: Path) -> None:
    """Adds the adapter that the model's folder has, or else new ones."""
    if adapter := adapter_in(folder):
        load_saved_adapter(model, adapter)
    else:
        _add_new_adapters(model, recipe)
    if recipe.lora and recipe.lora.embeddings:
        for layer in embedding_layers(model):
            layer.requires_grad_(True)
    if head != "tokens":
        model.get_submodule("score").requires_grad_(True)
    model.eval()


def _add_new_adapters(model: PreTrainedModel, recipe: Recipe) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds

    settings = recipe.lora
    assert settings is not None
    # Not the output layer, which the scorer and the engine read without calling it.
    layers = {
        name.rpartition(".")[2]: layer
        for name, layer in model.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        # One in a list goes by its number, which PEFT would take for a decoder layer's too.
        if not name.rpartition(".")[2].isdigit()
    }
    for name in sorted(set(settings.target_modules) - layers.keys()):
        raise InputError(
            f"lora.target_modules names {name!r}, but the linear layers of "
            f"{type(model).__name__} are {', '.join(layers)}"
        )
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        target_modules=settings.target_modules or list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    with torch.random.fork_rng(devices=[]):  # a replay must begin with the same random half
        torch.default_generator.manual_seed(recipe.run.seed)
        inject_adapter_in_model(config, model, ADAPTER_NAME)
