"""LoRA through PEFT. The model stays the one that was loaded, with some layers wrapped."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollstream.images.vision import vision_for
from rollstream.model.loading import Head, assign_weights, load_model, named_weights
from rollstream.model.weight_names import Publication, is_published_under_file_names, twin_of
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.tensors import write_tensors

_NAME = "default"


def load_policy(
    recipe: Recipe, folder: Path, device: torch.device, dtype: torch.dtype, *, critic: bool = False
) -> PreTrainedModel:
    """Version 0, in the shape that the run's versions are assigned to."""
    head = head_of(recipe, critic)
    model = load_model(folder, device, dtype, head, vision_for(recipe, folder))
    if recipe.lora:
        add_adapters(model, recipe, head)
    return model


def head_of(recipe: Recipe, critic: bool = False) -> Head:
    return "scalar or new" if critic or recipe.algorithm == "reward_model" else "tokens"


def whole_model(
    recipe: Recipe, folder: Path, tensors: Mapping[str, torch.Tensor]
) -> PreTrainedModel:
    """A version as a plain model on the CPU. An adapter is merged into a base read anew."""
    # In the published type: the base model's narrower one would round the training away.
    model = load_policy(recipe, folder, torch.device("cpu"), next(iter(tensors.values())).dtype)
    assign_weights(model, tensors)
    if recipe.lora:
        from peft.tuners.lora import LoraLayer

        for name, layer in list(model.named_modules()):
            if isinstance(layer, LoraLayer):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
        del model.peft_config
    return model


def write_version(model: PreTrainedModel, target: Path, shard_bytes: float = math.inf) -> str:
    """Under the names that the trainer would publish it with. Returns the checksum."""
    weights = named_weights(model)
    twin = twin_of(model) if is_published_under_file_names(model) else None
    return write_tensors(target, dict(Publication(weights, twin).tensors(weights.get)), shard_bytes)


def write_adapter(
    recipe: Recipe, folder: Path, tensors: Mapping[str, torch.Tensor], target: Path
) -> None:
    """As `PeftModel.from_pretrained` reads it."""
    from safetensors.torch import save_file

    model: Any = load_policy(recipe, folder, torch.device("cpu"), torch.bfloat16)
    config = model.peft_config[_NAME]
    config.base_model_name_or_path, config.inference_mode = recipe.model.path, True
    config.task_type = "SEQ_CLS" if recipe.algorithm == "reward_model" else "CAUSAL_LM"
    config.save_pretrained(target)
    renamed = {f"base_model.model.{n.replace(f'.{_NAME}.', '.')}": tensors[n] for n in tensors}
    save_file(renamed, target / "adapter_model.safetensors", {"format": "pt"})


def add_adapters(model: PreTrainedModel, recipe: Recipe, head: Head) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds

    settings = recipe.lora
    assert settings is not None
    # Not the output layer, which the scorer and the engine read without calling it.
    layers = {
        name.rpartition(".")[2]: layer
        for name, layer in model.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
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
        inject_adapter_in_model(config, model, _NAME)
    if head != "tokens":
        model.get_submodule("score").requires_grad_(True)
    model.eval()
