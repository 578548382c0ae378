"""Putting an adapter that PEFT saved into a model, and merging adapters into their layers."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from rollstream.schemas.errors import InputError, one_line
from rollstream.text.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rollstream.text.model_folder import read_json

ADAPTER_NAME = "default"
Compare = Callable[[torch.Tensor, torch.Tensor], None]

# The other ways to begin, such as PiSSA, change the base model's weights too.
_PLAIN_BEGINNINGS = (True, False, "gaussian", "eva", "orthogonal")
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "lora_bias")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def add_saved_adapter(model: Any, adapter: Path) -> dict[str, torch.Tensor]:
    """Adds its layers. Returns the values, by name, of all that it trained, which stays trained."""
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds

    named = f"the adapter in {adapter.resolve()}"
    _require_supported(read_json(adapter / ADAPTER_CONFIG), model, named)
    try:
        config: Any = LoraConfig.from_pretrained(str(adapter))
        stored = load_file(adapter / ADAPTER_WEIGHTS)
        # The scorer and the engine read these layers directly, so they are trained unwrapped.
        rows = config.trainable_token_indices
        config.modules_to_save = config.trainable_token_indices = config.task_type = None
        config.inference_mode, config.ensure_weight_tying, config.lora_dropout = False, False, 0.0
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"cannot load {named}: {one_line(error)}") from error
    if any(hasattr(layer, "base_layer") for layer in embedding_layers(model)):
        raise InputError(f"{named} adapts the embedding or the output layer: merge it with PEFT")
    model.eval()

    parameters = dict(model.named_parameters(remove_duplicate=False))
    by_saved_name = {as_saved(name): name for name in parameters}
    values: dict[str, torch.Tensor] = {}
    for name, value in _whole_tensors(stored, rows, parameters):
        if name.startswith("lm_head.") and model.get_output_embeddings() is None:
            continue  # a critic or a reward model has none
        if (own := by_saved_name.get(as_saved(name))) is None:
            raise InputError(f"{named} has {name}, which its base model lacks")
        if value.shape != parameters[own].shape:
            raise InputError(
                f"{named} has {name} as {list(value.shape)}, and its base model as "
                f"{list(parameters[own].shape)}: name the base that it was trained over in "
                "base_model_name_or_path, resized if tokens were added"
            )
        tied = (each for other, each in values.items() if parameters[other] is parameters[own])
        if not all(torch.equal(value, each) for each in tied):
            raise InputError(f"{named} unties {name} from the embedding: merge it with PEFT")
        values[own] = value
        parameters[own].requires_grad_(True)
    if lacking := [name for name in parameters if ".lora_" in name and name not in values]:
        raise InputError(f"{named} lacks {as_saved(lacking[0])}")
    return values


@torch.no_grad()
def load_saved_adapter(model: Any, adapter: Path) -> None:
    for name, value in add_saved_adapter(model, adapter).items():
        if not (parameter := model.get_parameter(name)).is_meta:
            parameter.copy_(value)


def embedding_layers(model: Any) -> list[Any]:
    """The embedding, and the output layer if the model writes tokens."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [each for each in layers if each is not None]


def merge_adapters(model: Any, compare: Compare | None = None) -> None:
    """Merges each adapter into its layer. `compare` gets each weight before and after."""
    for layer, weight in unwrap_adapters(model):
        merge_adapter(layer, weight, compare)


@torch.no_grad()
def merge_adapter(layer: Any, weight: torch.Tensor, compare: Compare | None) -> None:
    before = weight.clone()
    layer.merge()
    if compare:
        compare(before, weight)


def unwrap_adapters(model: Any) -> list[tuple[Any, torch.nn.Parameter]]:
    """Takes the adapters out of the model. Returns each with the weight that it changes."""
    from peft.tuners.lora import LoraLayer  # takes seconds

    adapters = []
    # Innermost first: the adapters of fused experts wrap each other.
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            adapters.append((layer, base.get_parameter(getattr(layer, "parameter_name", "weight"))))
            model.set_submodule(name, base)
    del model.peft_config
    return adapters


def _require_supported(config: dict[str, Any], model: Any, named: str) -> None:
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_BEGINNINGS:
        unsupported.append("init_lora_weights")
    for key in unsupported:
        raise InputError(f"{named} has {key}={config[key]}: merge it with PEFT")
    if config.get("task_type") == "SEQ_CLS" and model.get_output_embeddings() is not None:
        raise InputError(f"{named} is a reward model's, which writes no text")


def _whole_tensors(
    stored: dict[str, torch.Tensor], rows: Any, parameters: dict[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the stored tensors, and fills in an embedding of which PEFT stored only some rows."""
    tensors = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
    for name in [each for each in tensors if each.endswith(_TOKEN_ROWS)]:
        layer, part = name.removesuffix(_TOKEN_ROWS), tensors.pop(name)
        if (weight := parameters.get(f"{layer}.weight")) is None:
            continue
        whole = tensors.pop(f"{layer}.token_adapter.base_layer.weight", weight.detach())
        own = rows
        if isinstance(rows, dict):  # a tied output layer goes by the embedding's entry
            own = next((v for k, v in rows.items() if layer.endswith(k)), next(iter(rows.values())))
        index = torch.tensor(own, device=whole.device)
        tensors[f"{layer}.weight"] = whole.index_copy(0, index, part.to(whole))
    yield from tensors.items()


def as_saved(name: str) -> str:
    """A parameter's name in PEFT's files, without their prefix."""
    name = name.replace(f".{ADAPTER_NAME}.", ".")
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
