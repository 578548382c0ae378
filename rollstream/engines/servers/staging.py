"""Laying a version out for a server, which loads an incomplete checkpoint without a word."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers.core_model_loading import revert_weight_conversion

from rollstream.engines.servers.adapters import padded
from rollstream.model.adapter_files import AdapterLayout
from rollstream.model.adapters import whole_model
from rollstream.model.loading import model_class, named_weights
from rollstream.model.weight_names import Shapes, shapes_of
from rollstream.schemas.errors import InputError, WeightsGone, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion
from rollstream.store.offers import Tensors
from rollstream.store.run_files import link_or_copy
from rollstream.store.tensors import TensorFile, read_tensors, write_tensors


class Staging:
    """Gives each version a folder that nothing else deletes while the server reads it."""

    def __init__(self, model: Path, folder: Path, recipe: Recipe | None = None) -> None:
        """With a `recipe` that has LoRA, versions are adapters, which `prepare` merges."""
        self._folder = folder
        self._server = recipe.servers.title if recipe else "the server"
        self.adapter = AdapterLayout(recipe, model) if recipe and recipe.lora else None
        self._merge = partial(whole_model, recipe, model) if recipe and recipe.lora else None
        trusted = bool(recipe and recipe.model.trust_remote_code)
        images = bool(recipe and recipe.model.images)
        kind, config, options = model_class(model, "tokens", images, trusted)
        with torch.device("meta"):
            self._skeleton = kind.from_config(config, **options)
        parameters = named_weights(self._skeleton)
        self._in_memory = shapes_of(parameters)
        # transformers fuses experts in memory, and a server knows only the names in a checkpoint.
        self._saved = shapes_of(revert_weight_conversion(self._skeleton, parameters))
        self._require_whole(model)

    def prepare(self, weights: StoredVersion) -> Path:
        target = self._folder / f"v{weights.version:06d}"
        shutil.rmtree(target, ignore_errors=True)
        try:
            stored = read_tensors(weights.uri, weights.checksum)
            tensors = named_weights(self._merge(stored)) if self._merge else stored
            if self._needs_renaming(weights, tensors):
                write_tensors(target, self._renamed(tensors))
            else:
                shutil.copytree(weights.uri, target, copy_function=link_or_copy)
            # The source may have been half deleted by the time that it was linked.
            if misfit := _first_misfit(self._saved, _shapes_in(target)):
                raise WeightsGone(f"the weights at {weights.uri} have lost {misfit}")
        except (OSError, SafetensorError) as error:
            raise WeightsUnreadable(
                f"cannot prepare {weights.uri} for {self._server}: {error}"
            ) from error
        return target

    def for_server(self, weights: StoredVersion, tensors: Tensors) -> Tensors:
        """Like `prepare`, in memory. Each layer's tensors come together, as in a checkpoint."""
        named = self._renamed(tensors) if self._needs_renaming(weights, tensors) else tensors
        return dict(sorted(named.items()))

    def prepare_adapter(self, weights: StoredVersion | None) -> Path:
        """Writes an adapter. None is version 0, all zeros, to see that the server takes one."""
        layout = self.adapter
        assert layout is not None
        target = self._folder / f"v{weights.version if weights else 0:06d}"
        shutil.rmtree(target, ignore_errors=True)
        tensors: Mapping[str, torch.Tensor] = layout.zeros(layout.adapted, torch.float32)
        try:
            if weights:
                tensors = stored = read_tensors(weights.uri, weights.checksum)
                _require_fit(weights, layout.shapes, stored.shapes)
            layout.write(padded(layout, tensors), target)
        except (OSError, SafetensorError) as error:
            raise WeightsUnreadable(f"cannot write {target} for {self._server}: {error}") from error
        return target

    def keep_only(self, loaded: Path) -> None:
        """Deletes all but the last good folder, which SGLang reads again after a failed update."""
        for folder in self._folder.glob("v*"):
            if folder != loaded:
                shutil.rmtree(folder, ignore_errors=True)

    def _needs_renaming(self, weights: StoredVersion, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Raises unless the tensors are the whole model."""
        found = shapes_of(tensors)
        # A merged adapter, and a dense model, have the names of transformers' parameters.
        wanted = self._in_memory if self._merge or found == self._in_memory else self._saved
        _require_fit(weights, wanted, found)
        return bool(self._merge) or wanted != self._saved

    def _renamed(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        saved = revert_weight_conversion(self._skeleton, dict(tensors))
        return {name: each.contiguous() for name, each in saved.items()}

    def _require_whole(self, model: Path) -> None:
        try:
            found = dict(_shapes_in(model))
        except (OSError, SafetensorError) as error:
            raise InputError(f"a weight file in {model} is damaged: {error}") from error
        found |= {f"{self._skeleton.base_model_prefix}.{name}": s for name, s in found.items()}
        if (misfit := _first_misfit(self._saved, found)) and _first_misfit(self._in_memory, found):
            raise InputError(
                f"the weights in {model} lack {misfit} under that name, so {self._server} would "
                "not take all of an update"
            )


def _shapes_in(folder: Path) -> Shapes:
    return TensorFile(list(folder.glob("*.safetensors"))).shapes


def _require_fit(weights: StoredVersion, wanted: Shapes, found: Shapes) -> None:
    if misfit := _first_misfit(wanted, found) or _first_misfit(found, wanted):
        raise WeightsUnreadable(f"the weights at {weights.uri} lack or misshape {misfit}")


def _first_misfit(wanted: Shapes, found: Shapes) -> str | None:
    return next((name for name, shape in wanted.items() if found.get(name) != shape), None)
