"""A run's adapter as a folder that PEFT and inference engines read."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from rollstream.model.adapters import add_adapters, head_of
from rollstream.model.loading import named_weights
from rollstream.model.saved_adapter import ADAPTER_NAME, as_saved
from rollstream.model.skeleton import skeleton
from rollstream.model.weight_names import shapes_of
from rollstream.schemas.recipe import Recipe
from rollstream.text.adapter_folder import ADAPTER_WEIGHTS, adapter_in, base_of


class AdapterLayout:
    """Where a recipe's adapters sit in its model. It reads only the model's config."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        head, trusted = head_of(recipe), recipe.model.trust_remote_code
        model: Any = skeleton(folder, torch.float32, head, recipe.model.images, trusted)
        self.linear: dict[str, tuple[int, ...]] = {
            name: tuple(layer.weight.shape)[:: -1 if isinstance(layer, Conv1D) else 1]
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        """By name, each linear layer's number of outputs and of inputs."""
        decoder = set((model.get_decoder() if recipe.model.images else model).modules())
        outside = {name for name, layer in model.named_modules() if layer not in decoder}
        self.vision = [name for name in self.linear if name in outside and name != "lm_head"]
        """The linear layers that read images."""
        add_adapters(model, recipe, head, folder)
        self.shapes = shapes_of(named_weights(model))
        """Of a version's tensors."""
        self.adapted = [name.partition(".lora_A.")[0] for name in self.shapes if ".lora_A." in name]
        self._config = model.peft_config[ADAPTER_NAME]
        self.base = base_of(saved.resolve()) if (saved := adapter_in(folder)) else recipe.model.path
        self._config.base_model_name_or_path, self._config.inference_mode = self.base, True
        first: dict[int, str] = {}
        self._whole = {
            name: first.setdefault(id(each), name)
            for name, each in model.named_parameters(remove_duplicate=False)
            if each.requires_grad and ".lora_" not in name and ".base_layer." not in name
        }
        """What is trained outside the adapters, and its name in a version: tied ones share one."""
        self.whole_layers = [name.rpartition(".")[0] for name in self._whole]
        self._config.task_type = "SEQ_CLS" if recipe.algorithm == "reward_model" else "CAUSAL_LM"
        self.rank: int = self._config.r

    def zeros(self, layers: Iterable[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """An adapter that changes nothing, under a version's names."""
        tensors = {}
        for layer in layers:
            outputs, inputs = self.linear[layer]
            for half, shape in (("A", (self.rank, inputs)), ("B", (outputs, self.rank))):
                name = f"{layer}.lora_{half}.{ADAPTER_NAME}.weight"
                tensors[name] = torch.zeros(shape, dtype=dtype)
        return tensors

    def write(self, tensors: Mapping[str, torch.Tensor], target: Path) -> None:
        """Writes a version's adapter as `PeftModel.from_pretrained` reads it."""
        self._config.save_pretrained(target)
        # Whole layers go under their own names: transformers' loader passes over modules_to_save.
        tied = {name: tensors[own].clone() for name, own in self._whole.items() if own != name}
        renamed = {
            f"base_model.model.{as_saved(name)}": each for name, each in {**tensors, **tied}.items()
        }
        save_file(renamed, target / ADAPTER_WEIGHTS, {"format": "pt"})
