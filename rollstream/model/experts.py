"""Finding the experts and the routers of a mixture of experts."""

import torch
from transformers import PreTrainedModel

ROUTED_TYPES = ("qwen3_moe", "qwen3_next", "qwen2_moe", "mixtral", "olmoe")
"""Their routers take a softmax and then its top k, which is what replay computes again."""


def experts_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules of transformers' experts interface: each parameter's first axis is the expert."""
    return [each for each in model.modules() if hasattr(each, "is_concatenated")]


def routers_in(model: PreTrainedModel) -> dict[int, torch.nn.Module]:
    """By the number of their layer. None, if they are of a kind that we do not know."""
    if model.config.model_type not in ROUTED_TYPES:
        return {}
    layers = enumerate(model.base_model.get_submodule("layers").children())
    blocks = {number: getattr(layer, "mlp", None) for number, layer in layers}
    return {n: block.gate for n, block in blocks.items() if block and hasattr(block, "experts")}


def route_shape(model: PreTrainedModel) -> tuple[int, int]:
    """A token's route names this many experts for each layer, dense ones included."""
    return model.config.num_hidden_layers, model.config.num_experts_per_tok
