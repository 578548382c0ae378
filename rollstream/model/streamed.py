"""Saving a version as a plain model a few tensors at a time, with any adapter merged."""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from rollstream.model.adapters import RoundingError, add_adapters, head_of
from rollstream.model.loading import fitted, named_weights
from rollstream.model.quantization import layers_to_quantize, rounded_to_4_bits
from rollstream.model.saved_adapter import merge_adapter, unwrap_adapters
from rollstream.model.skeleton import open_model, replace, stored_tensors
from rollstream.model.weight_names import Publication, is_published_under_file_names
from rollstream.schemas.recipe import Recipe
from rollstream.store.tensors import write_stream
from rollstream.text.model_files import stored_quantization

SHARD_BYTES = 50e9
"""As in transformers' `save_pretrained`."""


class StreamedModel:
    """What `whole_model` gives, with parameters that are read and merged as they are written."""

    def __init__(
        self, recipe: Recipe, folder: Path, tensors: Mapping[str, Tensor], rounding: RoundingError
    ) -> None:
        self._dtype, self._rounding = next(iter(tensors.values())).dtype, rounding
        model: Any
        head, plain = head_of(recipe), recipe.model_copy(update={"lora": None})
        model, self._base = open_model(folder, self._dtype, head, plain, widens=True)
        self._base_names = {id(each): name for name, each in model.named_parameters()}
        if recipe.lora:  # or else a version has all that a saved adapter has changed
            add_adapters(model, recipe, head, folder)
        renamed = model if is_published_under_file_names(model) else None
        self._version = fitted(tensors, named_weights(model), renamed)
        self._names = {id(each): name for name, each in model.named_parameters()}
        self._adapters: defaultdict[int, list[Any]] = defaultdict(list)
        """By the weight that they change."""
        for layer, weight in unwrap_adapters(model) if recipe.lora else ():
            self._adapters[id(weight)].append(layer)
        self._quantized: dict[int, torch.nn.Module] = {}
        if was_quantized := stored_quantization(folder):
            for config in (model.config, model.config.get_text_config()):
                vars(config).pop("quantization_config", None)
        elif recipe.lora and recipe.lora.quantize:
            self._quantized = {id(layer.weight): layer for layer in layers_to_quantize(model)}
        else:
            model._weight_conversions = _conversions_for(model, stored_tensors(folder))
        wide = {} if was_quantized else model._get_dtype_plan(self._dtype)
        for name, parameter in model.named_parameters():
            if any(re.search(pattern.replace("*", ".*"), name) for pattern in wide):
                parameter.data = parameter.data.float()
        self._loaded_as = {id(each): each.dtype for each in model.parameters()}
        self.model = model.float() if recipe.lora else model
        """It has no values. The files take its config and its parameters' types."""

    @torch.no_grad()
    def save_pretrained(self, folder: Path) -> None:
        model = self.model
        model.save_pretrained(folder, state_dict={})
        own = remove_tied_weights_from_state_dict(model.state_dict(keep_vars=True), model)
        ignored = model._keys_to_ignore_on_save or ()
        plan = {name: each.detach().to("meta") for name, each in own.items() if name not in ignored}
        files = Publication(plan, model)
        tensors = files.tensors(lambda name: self._value(own[name]).to(plan[name].dtype))
        write_stream(draft := folder / "weights", files.plan, tensors, SHARD_BYTES)
        for file in list(draft.iterdir()):
            shutil.move(file, folder)
        draft.rmdir()

    def _value(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor
        if (name := self._names[id(tensor)]) in self._version:
            value = self._version[name]
        else:
            value = self._base[self._base_names[id(tensor)]]
        if layer := self._quantized.get(id(tensor)):
            value = rounded_to_4_bits(value, layer, self._dtype)
        value = value.to(self._loaded_as[id(tensor)])
        return self._merged(tensor, value) if id(tensor) in self._adapters else value

    def _merged(self, weight: torch.nn.Parameter, value: Tensor) -> Tensor:
        """Lends the weight and its adapters their values, so that PEFT merges them."""
        layers = self._adapters.pop(id(weight))
        empty = weight.data
        replace(weight, value.float())
        for layer in layers:
            for name, half in layer.named_parameters():
                if name.startswith("lora_"):
                    replace(half, self._version[self._names[id(half)]].float())
            merge_adapter(layer, weight, self._rounding.add)
        merged = weight.data
        replace(weight, empty)
        return merged


def _conversions_for(model: Any, stored: Mapping[str, Tensor]) -> list[Any]:
    """Those that loading these tensors would use. Saving undoes them, to keep the files' names."""
    rules = get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    own = model.state_dict()
    for name in stored:
        rename_source_key(name, renamings, converters, model.base_model_prefix, own)
    return [each for each in rules if each.was_used()]
