"""A model's weights have two sets of names: its parameters', and those in its files.

transformers joins a layer's experts as it loads them. Engines know only the files' names.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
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

from rollstream.model.architecture import experts_in, vision_of
from rollstream.store.tensors import LazyTensors

Shapes = Mapping[str, torch.Size]


def is_published_under_file_names(model: torch.nn.Module) -> bool:
    """Whether the two sets differ. A dense text model's do not, and an adapter is in no file."""
    return bool(experts_in(model) or vision_of(model)) and not hasattr(model, "peft_config")


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    """Their shapes, which a weight file knows without reading the tensors."""
    return getattr(tensors, "shapes", None) or {name: tensors[name].shape for name in tensors}


def meta_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """The same model on the meta device: whole, however `model` is spread over ranks."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def meta_model_for_names(model: PreTrainedModel) -> PreTrainedModel | None:
    """What translates between the two sets of names, if this model's versions need that."""
    return meta_model_of(model) if is_published_under_file_names(model) else None


def by_parameter(model: PreTrainedModel, stored: Mapping[str, Tensor]) -> LazyTensors:
    """Stored tensors under a model's own names, each read and joined when it is asked for."""
    rules = get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own, stored_shapes = model.state_dict(), shapes_of(stored)
    pieces: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for key in sorted(stored_shapes, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        pieces[name].append((key, pattern))

    def join(first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        key, pattern = pieces[first][0]
        if pattern is None:
            return {first: read(key)}
        converter: Any = copy.deepcopy(by_pattern[pattern])
        for key, pattern in pieces[first]:
            converter.add_tensor(first, key, pattern, read(key))
        joined = converter.convert(first, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in joined.items()}

    shapes: dict[str, torch.Size] = {}
    first_of: dict[str, str] = {}
    for first in pieces:
        with suppress(RuntimeError, ValueError, KeyError):  # pieces are missing, so the whole is
            found = join(first, lambda key: torch.empty(stored_shapes[key], device="meta"))
            shapes |= {name: tensor.shape for name, tensor in found.items()}
            first_of |= dict.fromkeys(found, first)
    return LazyTensors(shapes, lambda name: join(first_of[name], stored.__getitem__)[name])


class Publication:
    """The tensors of a version in the order of their names, with few in memory at a time."""

    def __init__(self, plan: Mapping[str, Tensor], meta_model: PreTrainedModel | None) -> None:
        """`plan` has the parameters on the meta device. A `meta_model` gives them files' names."""
        self._meta_model = meta_model
        blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in plan.items():
            # Neighbours may share a tensor in the files, as queries, keys and values do.
            blocks[name.rsplit(".", 2)[0] if meta_model else name][name] = tensor
        self.made_of: dict[str, tuple[str, ...]] = {}
        """By tensor, the parameters that are converted together with it."""
        found: dict[str, Tensor] = {}
        for block in blocks.values():
            found |= (renamed := self._renamed(block))
            self.made_of |= dict.fromkeys(renamed, tuple(block))
        self.plan = dict(sorted(found.items()))

    def tensors(self, gather: Callable[[str], Tensor | None]) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors. On a rank where `gather` gives None, it only makes the same calls."""
        waiting: dict[str, Tensor] = {}
        gathered: set[str] = set()
        for name in self.plan:
            if (parameters := self.made_of[name])[0] not in gathered:
                gathered.add(parameters[0])
                waiting |= self._renamed(
                    {each: whole for each in parameters if (whole := gather(each)) is not None}
                )
            if name in waiting:
                yield name, waiting.pop(name).contiguous()

    def _renamed(self, block: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._meta_model and block:
            block = revert_weight_conversion(self._meta_model, block)
        return block
