"""A model's sizes, counted on its skeleton, and what a pass over tokens holds beside its weights.

`width` is the compute type's, in bytes.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rollstream.model.architecture import (
    experts_in,
    experts_per_token,
    feed_forward_width,
    head_shape,
    mixes_by_attention_alone,
    patches_per_token,
)
from rollstream.model.layouts import LEAST_PLACES
from rollstream.model.logprobs import logit_bytes
from rollstream.model.quantization import BYTES_PER_QUANTIZED, quantized_parameters
from rollstream.model.recomputed_attention import score_bytes
from rollstream.model.saved_adapter import embedding_layers
from rollstream.model.sparse_attention import stock_name
from rollstream.schemas.recipe.algorithm import LoraSettings
from rollstream.schemas.recipe.training import TrainSettings


@dataclass(frozen=True)
class Sizes:
    """A model's sizes in numbers, not bytes. Layers that differ count as their mean."""

    layers: int
    dense: int
    """The parameters of all layers, but for their experts."""
    experts: int
    rest: int
    """Outside the layers: the embedding and the output layer."""
    embedding: int
    largest: int
    """The largest single parameter."""
    outputs: int
    """Logits for each token. A scalar head has none."""
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    norms_heads: bool
    is_eager: bool
    """Whether its attention makes its scores, which a fused kernel does not."""
    inner: int
    """The width of the feed-forward block that every token goes through."""
    expert_inner: int
    experts_per_token: int
    is_padded: bool
    """Whether each rollout is a row of its own, with its whole prompt."""
    tower: tuple[float, ...]
    """What each layer of a vision tower saves for the backward pass, for an image's token."""
    adapters: int = 0
    """What LoRA would add."""
    quantized: int = 0
    """Those of the parameters that QLoRA would hold in 4 bits."""

    @property
    def parameters(self) -> int:
        return self.dense + self.experts + self.rest

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.key_heads * self.head_width

    def weight_bytes(self, width: int) -> float:
        """The weights' size, without adapters."""
        return width * (self.parameters - self.quantized) + BYTES_PER_QUANTIZED * self.quantized

    @staticmethod
    def of(model: PreTrainedModel, lora: LoraSettings | None = None) -> "Sizes":
        if lora is None:
            return Sizes._counted(model)
        tables = {id(each.weight): each.weight.numel() for each in embedding_layers(model)}
        whole = sum(tables.values()) if lora.embeddings else 0
        return replace(
            Sizes._counted(model),
            adapters=lora.rank * _adapted_widths(model, tuple(lora.target_modules)) + whole,
            quantized=quantized_parameters(model) if lora.quantize else 0,
        )

    @staticmethod
    @cache
    def _counted(model: PreTrainedModel) -> "Sizes":
        config = model.config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        blocks = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        embedding = _count(model.get_input_embeddings())
        in_layers = sum(map(_count, blocks)) or _count(model.base_model) - embedding
        experts = experts_in(model)
        inner = feed_forward_width(model)
        expert_inner = 0
        if experts:  # each has a gate, an up and a down projection
            expert_inner = _count(experts[0]) // (3 * hidden * len(next(experts[0].parameters())))
            if not getattr(config, "enable_moe_block", False):  # Gemma 4 keeps its dense layer
                inner = getattr(config, "shared_expert_intermediate_size", 0)
        in_experts = sum(map(_count, experts))
        heads, key_heads, head_width = head_shape(model)
        return Sizes(
            layers=layers,
            dense=in_layers - in_experts,
            experts=in_experts,
            rest=_count(model) - in_layers,
            embedding=embedding,
            largest=max(each.numel() for each in model.parameters()),
            outputs=config.vocab_size if model.get_output_embeddings() is not None else 0,
            hidden=hidden,
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            is_eager=stock_name(model) == "eager",
            norms_heads=any(name.endswith("q_norm") for name, _ in model.named_modules()),
            inner=int(inner),
            expert_inner=expert_inner,
            experts_per_token=experts_per_token(model) if experts else 0,
            is_padded=bool(tower := _tower_layers(model)) or not mixes_by_attention_alone(model),
            tower=tower,
        )


def _tower_layers(model: PreTrainedModel) -> tuple[float, ...]:
    if not hasattr(model.config, "vision_config") or (tower := model.get_encoder("image")) is model:
        return ()
    blocks = (each for each in tower.modules() if isinstance(each, GradientCheckpointingLayer))
    return tuple(patches_per_token(model) * _saved_of_a_patch(block) for block in blocks)


def _saved_of_a_patch(block: torch.nn.Module) -> int:
    """The feed-forward block's inputs and outputs, and ten states for attention and norms."""
    layers = getattr(block, "mlp", block).modules()
    shapes = [each.weight.shape for each in layers if isinstance(each, torch.nn.Linear)]
    return sum(map(sum, shapes)) + 10 * min(map(min, shapes), default=0)


def _count(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


@cache
def _adapted_widths(model: PreTrainedModel, targets: tuple[str, ...]) -> int:
    return sum(
        sum(layer.weight.shape)
        for name, layer in model.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        if not targets or name.rpartition(".")[2] in targets
    )


def in_a_layer(model: Sizes, width: int, tensor: int = 1) -> float:
    """What one layer saves of each token for the backward pass."""
    queries, keys = model.heads * model.head_width, model.key_heads * model.head_width
    # Each of two norms keeps its input in float32, that input scaled, and its output.
    norms = 2 * (4 + 2 * width) * model.hidden
    attention = width * 2 * (queries + keys) + model.norms_heads * (4 + width) * (queries + keys)
    # The gate, its activation, the up projection and their product. An expert has copies of the
    # token as it comes and goes.
    experts = model.experts_per_token * (4 * model.expert_inner + 2 * model.hidden)
    return norms + (attention + width * (4 * model.inner + experts)) / tensor


def activations(
    model: Sizes, width: int, tokens: int, train: TrainSettings, group_size: int = 1
) -> float:
    """Of a pass over so many packed tokens. With a vision tower, all count as images' tokens."""
    parallel = train.parallel
    tower = max(model.tower, default=0) * 2 if train.gradient_checkpointing else sum(model.tower)
    of_images = tokens * width * tower
    if model.is_padded:
        tokens = min(tokens * group_size, max(tokens, LEAST_PLACES))
    layer = in_a_layer(model, width, parallel.tensor)
    kept = width * model.hidden if train.gradient_checkpointing else layer
    # A pipeline's first stage has as many passes under way as there are stages.
    layers = math.ceil(model.layers / parallel.pipeline) * parallel.pipeline
    # One more layer is being computed again, or has its gradients beside it.
    return tokens / parallel.context * (layers * kept + layer) + scores(model, tokens) + of_images


def scores(model: Sizes, tokens: int) -> int:
    return score_bytes(model.heads, tokens) if model.is_eager else 0


def logits(model: Sizes, tokens: float, trains: bool, memory: float | None) -> float:
    """`memory` is what the process may use of its GPU, by which the chunks are sized."""
    return logit_bytes(model.outputs, tokens, trains=trains, memory=memory) if model.outputs else 0
