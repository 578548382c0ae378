"""A model's weights have two sets of names: its parameters', and those in its files.

transformers joins a layer's experts as it loads them. Engines know only the files' names.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rollstream.model.architecture import vision_of
from rollstream.model.experts import experts_in

Shapes = Mapping[str, torch.Size]


def is_published_under_file_names(model: torch.nn.Module) -> bool:
    """An adapter is in no file, and a dense text model's names are the same in both."""
    return bool(experts_in(model) or vision_of(model)) and not hasattr(model, "peft_config")


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    """A weight file knows its shapes without reading the tensors."""
    return getattr(tensors, "shapes", None) or {name: tensors[name].shape for name in tensors}


def meta_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """Without memory, and whole however `model` is spread over ranks."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


class ByParameter(Mapping[str, Tensor]):
    """Stored tensors under a model's own names, each read and joined when it is asked for."""

    def __init__(self, model: PreTrainedModel, stored: Mapping[str, Tensor]) -> None:
        self._model, self._stored = model, stored
        rules = get_model_conversion_mapping(model)
        renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        converters = [each for each in rules if isinstance(each, WeightConverter)]
        self._converters = {p: each for each in converters for p in each.source_patterns}
        own, shapes = model.state_dict(), shapes_of(stored)
        self._pieces: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        for key in sorted(shapes, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, own
            )
            if name not in own and key in own:
                name, pattern = key, None
            self._pieces[name].append((key, pattern))
        self.shapes: dict[str, torch.Size] = {}
        self._first_of: dict[str, str] = {}
        for first in self._pieces:
            try:
                found = self._join(first, lambda key: torch.empty(shapes[key], device="meta"))
            except (RuntimeError, ValueError, KeyError):  # pieces are missing, and so is the whole
                continue
            self.shapes |= {name: tensor.shape for name, tensor in found.items()}
            self._first_of |= dict.fromkeys(found, first)

    def __getitem__(self, name: str) -> Tensor:
        return self._join(self._first_of[name], self._stored.__getitem__)[name]

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def _join(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        key, pattern = self._pieces[first][0]
        if pattern is None:
            return {first: read(key)}
        converter: Any = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._pieces[first]:
            converter.add_tensor(first, key, pattern, read(key))
        joined = converter.convert(first, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in joined.items()}


class Publication:
    """The tensors of a version in the order of their names, with few in memory at a time."""

    def __init__(self, plan: Mapping[str, Tensor], twin: PreTrainedModel | None) -> None:
        """`plan` has the parameters, without memory. With a `twin` they take the files' names."""
        self._twin = twin
        blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in plan.items():
            # Neighbours may share a tensor in the files, as queries, keys and values do.
            blocks[name.rsplit(".", 2)[0] if twin else name][name] = tensor
        self._made_of: dict[str, tuple[str, ...]] = {}
        found: dict[str, Tensor] = {}
        for block in blocks.values():
            found |= (renamed := self._renamed(block))
            self._made_of |= dict.fromkeys(renamed, tuple(block))
        self.plan = dict(sorted(found.items()))

    def tensors(self, gather: Callable[[str], Tensor | None]) -> Iterator[tuple[str, Tensor]]:
        """Where `gather` gives nothing it yields nothing, but makes the same calls."""
        waiting: dict[str, Tensor] = {}
        gathered: set[str] = set()
        for name in self.plan:
            if (parameters := self._made_of[name])[0] not in gathered:
                gathered.add(parameters[0])
                waiting |= self._renamed(
                    {each: whole for each in parameters if (whole := gather(each)) is not None}
                )
            if name in waiting:
                yield name, waiting.pop(name).contiguous()

    def _renamed(self, block: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._twin, block) if self._twin and block else block
