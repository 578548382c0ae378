"""What a pass over tokens holds beside the weights. `width` is the compute type's, in bytes."""

import math

from rollstream.model.logprobs import logit_bytes
from rollstream.model.recomputed_attention import score_bytes
from rollstream.planning.memory.sizes import Sizes
from rollstream.schemas.recipe.training import TrainSettings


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


def activations(model: Sizes, width: int, tokens: int, train: TrainSettings) -> float:
    parallel = train.parallel
    layer = in_a_layer(model, width, parallel.tensor)
    kept = width * model.hidden if train.gradient_checkpointing else layer
    # A pipeline's first stage has as many passes under way as there are stages.
    layers = math.ceil(model.layers / parallel.pipeline) * parallel.pipeline
    # One more layer is being computed again, or has its gradients beside it.
    return tokens / parallel.context * (layers * kept + layer) + scores(model, tokens)


def scores(model: Sizes, tokens: int) -> int:
    return score_bytes(model.heads, tokens) if model.is_eager else 0


def logits(model: Sizes, tokens: float, trains: bool, memory: float | None) -> float:
    """`memory` is what the process may use of its GPU, by which the chunks are sized."""
    return logit_bytes(model.outputs, tokens, trains=trains, memory=memory) if model.outputs else 0
