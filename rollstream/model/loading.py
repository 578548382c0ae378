"""Loading a model from a folder, and moving its weights in and out."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from rollstream.schemas.errors import InputError, RollstreamError


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Loads in eval mode, so without dropout. Never runs a pickle or the folder's own code."""
    _check_files(folder)
    try:
        with _quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            # The default attention kernel silently skips a cap on attention scores.
            capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager" if capped else None,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # a bad folder surfaces as almost any type
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model in {folder}: {cause}") from error
    model, report = loaded
    # transformers fills such weights with random numbers and carries on.
    if missing := report["missing_keys"]:
        raise InputError(f"the weights in {folder} are incomplete: they lack {_some(missing)}")
    if misshapen := [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(f"the weights in {folder} do not fit its config.json: {_some(misshapen)}")
    return cast(PreTrainedModel, model.to(device).eval())


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What is published: the live parameters by name, tied ones once."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def assign_weights(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Copies in place, casting as needed. If the tensors do not fit, nothing is changed."""
    weights = named_weights(model)
    # A weight file knows its shapes without reading the tensors.
    shapes = getattr(tensors, "shapes", None) or {name: tensors[name].shape for name in tensors}
    faults = {
        "missing": weights.keys() - shapes.keys(),
        "unknown": shapes.keys() - weights.keys(),
        "of another shape": {
            name for name in weights.keys() & shapes.keys() if weights[name].shape != shapes[name]
        },
    }
    if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise RollstreamError(f"the weights do not fit the model ({'; '.join(found)})")
    for name, weight in weights.items():
        weight.copy_(tensors[name])


def _check_files(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a model folder: it has no config.json")
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise InputError(f"{folder} has no .safetensors file; pickled weights are never loaded")
    for file in files:
        try:
            safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"the weight file {file} is damaged or cut short: {error}") from error


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
