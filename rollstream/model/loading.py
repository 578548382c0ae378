"""Loading a model from a folder, and moving its weights in and out."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from rollstream.images.vision import Vision
from rollstream.model.fusion import fuse_norms
from rollstream.model.products import keep_angles_exact, use_fast_products
from rollstream.model.quantization import (
    as_plain_model,
    compute_in,
    loading_options,
    misshapen_in,
    require_bitsandbytes,
    require_quantizable,
)
from rollstream.model.saved_adapter import load_saved_adapter
from rollstream.model.vision_tower import share_repeated_images
from rollstream.model.weight_names import by_parameter, is_published_under_file_names, shapes_of
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.store.tensors import TensorFile
from rollstream.text.adapter_folder import adapter_in
from rollstream.text.model_files import stored_quantization
from rollstream.text.model_folder import require_trust

Head = Literal["tokens", "scalar", "scalar or new"]
_SCALAR_HEAD = {"score.weight", "score.bias"}


def load_model(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    head: Head = "tokens",
    vision: Vision | None = None,
    *,
    quantize: bool = False,
    trusted: bool = False,
    with_adapter: bool = True,
) -> PreTrainedModel:
    """Loads in eval mode, so without dropout. Runs no pickle, and only `trusted` code."""
    check_files(folder)
    stored = stored_quantization(folder)
    if stored == "4-bit":
        require_bitsandbytes(f"the 4-bit model in {folder}")
        quantize = False
    with loading(folder):
        kind, config, options = model_class(folder, head, vision is not None, trusted)
        if quantize:
            with torch.device("meta"):
                plain = kind.from_config(copy.deepcopy(config), **options)
            require_quantizable(plain)
        options |= loading_options(dtype) if quantize else {"dtype": dtype}
        if stored == "4-bit":
            options["device_map"] = {"": "cpu"}
        elif stored:
            config.quantization_config["dequantize"] = True
        model, report = kind.from_pretrained(
            folder,
            config=config,
            generation_config=GenerationConfig(),  # the folder's may be invalid, and is not used
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    # transformers fills such weights with random numbers and carries on.
    missing, unknown = set(report["missing_keys"]), set(report["unexpected_keys"])
    misshapen = {name for name, *_ in report["mismatched_keys"]}
    if quantize and not missing - _SCALAR_HEAD:
        misshapen |= misshapen_in(model, plain)
    for name in require_whole(model, folder, head, missing, unknown, misshapen):
        torch.nn.init.zeros_(model.get_parameter(name))
    if quantize or stored == "4-bit":
        compute_in(model, dtype)
    elif stored:
        as_plain_model(model, dtype)
    if with_adapter and (adapter := adapter_in(folder)):
        load_saved_adapter(model, adapter)
    model.image_reader = vision
    if vision:
        share_repeated_images(model)
    use_fast_products(model.to(device).eval())
    keep_angles_exact(model)
    fuse_norms(model)
    return cast(PreTrainedModel, model)


def read_config(folder: Path, trusted: bool) -> Any:
    require_trust(folder, trusted)
    return AutoConfig.from_pretrained(folder, trust_remote_code=trusted)


def model_class(
    folder: Path, head: Head, images: bool, trusted: bool = False
) -> tuple[Any, Any, dict[str, Any]]:
    """Its auto class, its config, and what it is built with."""
    config = read_config(folder, trusted)
    if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        raise ValueError(f"it is a {config.architectures[0]}, an encoder, which writes no text")
    # The default attention kernel silently skips a cap on attention scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager" if capped else None, "trust_remote_code": trusted}
    if head == "tokens" and images:
        return AutoModelForImageTextToText, config, options
    if head == "tokens":
        own = trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        if hasattr(config, "vision_config") and not (
            own or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise ValueError("it is a vision-language model, which needs model.images=true")
        return AutoModelForCausalLM, config, options
    config.num_labels = 1
    return AutoModelForSequenceClassification, config, options


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turns its warnings and progress bars off, and then back to what the process had."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Keeps transformers quiet, and names the folder in its errors."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # a bad folder surfaces as almost any type
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model in {folder}: {cause}") from error


def require_whole(
    model: Any, folder: Path, head: Head, missing: set[str], unknown: set[str], misshapen: set[str]
) -> set[str]:
    """Raises unless the files fit the model. Returns a new head's weights, which begin at 0."""
    if head == "tokens" and _SCALAR_HEAD & unknown:
        raise InputError(f"{folder} is a reward model, which writes no text: see reward.model")
    new = set() if head == "tokens" else missing & _SCALAR_HEAD
    if head != "tokens" and not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise InputError(
            f"{folder} is a {type(model).__name__}, but a reward model or a critic must be a "
            "decoder with one linear layer on its last token"
        )
    if new and head != "scalar or new":
        raise InputError(
            f"{folder} is no reward model: train one with `algorithm: reward_model`, and export it"
        )
    if lacking := missing - new:
        raise InputError(f"the weights in {folder} are incomplete: they lack {_some(lacking)}")
    if misshapen:
        raise InputError(f"the weights in {folder} do not fit its config.json: {_some(misshapen)}")
    return new


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The parameters of a version, tied ones once. Under LoRA, the adapters and a scalar head."""
    adapted = hasattr(model, "peft_config")
    return {name: p for name, p in model.named_parameters() if p.requires_grad or not adapted}


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What is published, as views of the live parameters."""
    return {name: parameter.detach() for name, parameter in trained_parameters(model).items()}


def assign_weights(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Copies in place, casting as needed. If the tensors do not fit, nothing is changed."""
    weights = named_weights(model)
    tensors = fitted(tensors, weights, model if is_published_under_file_names(model) else None)
    for name, weight in weights.items():
        if isinstance(tensors, TensorFile):
            tensors.copy_to(name, weight)
        else:
            weight.copy_(tensors[name])


def fitted(
    tensors: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor], model: Any
) -> Mapping[str, torch.Tensor]:
    """Checks the tensors against `weights`. With a `model`, they may have its files' names."""
    if model is not None and shapes_of(tensors) != shapes_of(weights):
        tensors = by_parameter(model, tensors)
    shapes = shapes_of(tensors)
    faults = {
        "missing": weights.keys() - shapes.keys(),
        "unknown": shapes.keys() - weights.keys(),
        "of another shape": {
            name for name in weights.keys() & shapes.keys() if weights[name].shape != shapes[name]
        },
    }
    if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise RollstreamError(f"the weights do not fit the model ({'; '.join(found)})")
    return tensors


def check_files(folder: Path) -> None:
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


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
