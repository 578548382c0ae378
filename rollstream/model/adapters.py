"""LoRA through PEFT. The model stays the one that was loaded, with some layers wrapped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollstream.model.loading import assign_weights, load_model, named_weights
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_algorithm import LoraSettings
from rollstream.store.tensors import write_tensors

_NAME = "default"


def load_policy(
    recipe: Recipe, folder: Path, device: torch.device, dtype: torch.dtype, *, critic: bool = False
) -> PreTrainedModel:
    """Version 0, in the shape that the run's versions are assigned to."""
    scalar = critic or recipe.algorithm == "reward_model"
    model = load_model(folder, device, dtype, head="scalar or new" if scalar else "tokens")
    if recipe.lora:
        _add_adapters(model, recipe.lora, recipe.run.seed)
        if scalar:
            model.get_submodule("score").requires_grad_(True)
    return model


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


def write_merged(
    recipe: Recipe, folder: Path, tensors: Mapping[str, torch.Tensor], target: Path
) -> str:
    """For an engine that knows nothing of adapters. Returns the checksum."""
    return write_tensors(target, named_weights(whole_model(recipe, folder, tensors)))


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


def _add_adapters(model: PreTrainedModel, settings: LoraSettings, seed: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds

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
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model, _NAME)
    model.eval()
