"""Loading a model from a folder, and moving its weights in and out."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.utils import logging

from rollstream.model.products import use_fast_products
from rollstream.schemas.errors import InputError, RollstreamError

Head = Literal["tokens", "scalar", "scalar or new"]
_SCALAR_HEAD = {"score.weight", "score.bias"}


def load_model(
    folder: Path, device: torch.device, dtype: torch.dtype, head: Head = "tokens"
) -> PreTrainedModel:
    """Loads in eval mode, so without dropout. Never runs a pickle or the folder's own code."""
    _check_files(folder)
    try:
        with _quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            # The default attention kernel silently skips a cap on attention scores.
            capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            kind = AutoModelForCausalLM if head == "tokens" else AutoModelForSequenceClassification
            loaded: Any = kind.from_pretrained(
                folder,
                **({} if head == "tokens" else {"num_labels": 1}),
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
    missing = set(report["missing_keys"])
    if head == "tokens" and _SCALAR_HEAD & set(report["unexpected_keys"]):
        raise InputError(f"{folder} is a reward model, which writes no text: see reward.model")
    if head != "tokens":
        _settle_scalar_head(model, folder, missing, may_be_new=head == "scalar or new")
        missing -= _SCALAR_HEAD
    if missing:
        raise InputError(f"the weights in {folder} are incomplete: they lack {_some(missing)}")
    if misshapen := [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(f"the weights in {folder} do not fit its config.json: {_some(misshapen)}")
    use_fast_products(model.to(device).eval())
    return cast(PreTrainedModel, model)


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """By name, tied ones once. Under LoRA they are the adapters, and a scalar head."""
    adapted = hasattr(model, "peft_config")
    return {name: p for name, p in model.named_parameters() if p.requires_grad or not adapted}


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What is published, as views of the live parameters."""
    return {name: parameter.detach() for name, parameter in trained_parameters(model).items()}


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


def _settle_scalar_head(model: Any, folder: Path, missing: set[str], may_be_new: bool) -> None:
    if not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise InputError(
            f"{folder} is a {type(model).__name__}, but a reward model or a critic must be a "
            "decoder with one linear layer on its last token"
        )
    if missing & _SCALAR_HEAD and not may_be_new:
        raise InputError(
            f"{folder} is no reward model: train one with `algorithm: reward_model`, and export it"
        )
    for name in missing & _SCALAR_HEAD:  # a random head would begin by ranking at random
        torch.nn.init.zeros_(model.get_parameter(name))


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
