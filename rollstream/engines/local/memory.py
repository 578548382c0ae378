"""What the engine holds beside its weights. The memory plan asks the same of a model's skeleton."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from transformers import PreTrainedModel

from rollstream.model.architecture import (
    experts_in,
    experts_per_token,
    feed_forward_width,
    head_shape,
    recurrent_numbers,
)
from rollstream.model.device import allowed_memory

PREFILL_TOKENS = 2048
"""One pass prefills at most this many, so a longer prompt takes several."""
LEAST_TOKENS = 2048
"""The budget is never smaller, since the working room is an estimate that errs on the high side."""
USABLE = 0.92
"""Of the memory that a process is allowed. The rest is for the allocator's gaps."""
CACHE_SHARE = 0.1
"""The pages grow until this much of the device's memory holds prefixes that no request uses."""


def slice_size(on_cpu: bool) -> int:
    """How many numbers a decode step gathers from the pages at a time: about a cache's worth."""
    return 2**18 if on_cpu else 2**24


@dataclass(frozen=True)
class Footprint:
    """The engine's memory beside its weights, in bytes."""

    token: float
    """A live token's keys and values, and its part of the one layer that a prefill gathers."""
    activations: int
    logits: int
    state: int
    """What a running reply's recurrent layers keep, whatever its length."""

    @classmethod
    def of(cls, model: PreTrainedModel, width: int, max_batch: int, on_cpu: bool) -> Self:
        """`width` is the number type's, in bytes."""
        config = model.config.get_text_config()
        hidden, attends = config.hidden_size, hasattr(config, "num_attention_heads")
        heads, key_heads, head_width = head_shape(model) if attends else (0, 0, 0)
        inner = feed_forward_width(model)
        if experts := experts_in(model):  # each of a token's experts has a copy of it
            own = sum(each[0].numel() for each in experts[0].parameters()) // (3 * hidden)
            inner = max(inner, experts_per_token(model) * (own + hidden))
        fed = width * (4 * inner + 4 * heads * head_width + 4 * hidden) + 8 * hidden
        return cls(
            # The mask of a prefill takes up to a sixteenth as much as the keys and values.
            token=2 * key_heads * head_width * width * (config.num_hidden_layers * 17 / 16 + 1),
            activations=(PREFILL_TOKENS + max_batch) * fed + 16 * slice_size(on_cpu),
            # Sampling with top-p sorts them in float32, with 8 bytes for each index.
            logits=max_batch * config.vocab_size * (2 * width + 28),
            state=4 * recurrent_numbers(model),
        )

    def tokens_within(self, allowed: float, weights: float) -> int:
        room = USABLE * allowed - weights - self.activations - self.logits
        return max(int(room / max(self.token, 1)), LEAST_TOKENS)

    def allowance_for(self, tokens: int, weights: float) -> float:
        """The memory that a process must be allowed for a budget of so many live tokens."""
        return (weights + self.activations + self.logits + tokens * self.token) / USABLE


def default_budget(model: PreTrainedModel, max_batch: int) -> int:
    """How many tokens' keys and values fit beside the weights and the working room."""
    device = model.device
    footprint = Footprint.of(model, model.dtype.itemsize, max_batch, device.type == "cpu")
    held = sum(each.nbytes for each in chain(model.parameters(), model.buffers()))
    if allocated := getattr(torch.get_device_module(device.type), "memory_allocated", None):
        held = max(held, allocated(device))  # the process may hold a reward model or a judge too
    return footprint.tokens_within(allowed_memory(device), held)
