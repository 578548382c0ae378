"""Copying, joining and measuring transformers' caches, in which each sequence is a row.

Rows of different lengths end together, so the shorter ones begin with padding.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

# Not their subclasses, which keep more.
_JOINABLE = {
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
}


def copied(cache: Cache) -> Cache:
    """A copy that shares no memory, since recurrent layers write in place."""
    clones = {id(each): each.clone() for layer in cache.layers for _, each in _tensors_of(layer)}
    return copy.deepcopy(cache, clones)


def select(cache: Any, rows: Tensor) -> None:
    """Keeps these rows, as beam search does. One may be named several times."""
    cache.reorder_cache(rows)
    if hasattr(cache, "position_ids"):  # Qwen's sparse attention keeps them beside the layers
        cache.position_ids = cache.position_ids.index_select(1, rows)


def compact(cache: Cache) -> None:
    """Frees the keys and values that a sliding window has passed, which its view keeps alive."""
    for layer in _attention_layers(cache):
        if layer.is_sliding:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def trim(cache: Cache, length: int) -> None:
    """Drops the padding before the last `length` tokens."""
    for layer in _attention_layers(cache):
        layer.keys, layer.values = layer.keys[..., -length:, :], layer.values[..., -length:, :]
        if layer.is_sliding:
            layer.cumulative_length = length


def joined(caches: Sequence[Cache]) -> Cache:
    """All their rows in one cache. It uses them up, a layer at a time, to need little more room."""
    first = caches[0]
    if type(first) is not DynamicCache or not {*map(type, first.layers)} <= _JOINABLE:
        raise NotImplementedError("a cache of its own kind")
    for number in range(len(first.layers)):
        layers: list[Any] = [cache.layers[number] for cache in caches]
        for cache in caches[1:]:
            cache.layers[number] = layers[0]
        _join_into_first(layers)
    return first


def _join_into_first(layers: list[Any]) -> None:
    first = layers[0]
    if isinstance(first, DynamicLayer) and first.is_initialized:
        first.keys = _padded([each.keys for each in layers])
        first.values = _padded([each.values for each in layers])
        if isinstance(first, DynamicSlidingWindowLayer):
            first.cumulative_length = max(each.cumulative_length for each in layers)
    if isinstance(first, LinearAttentionLayer):
        for name in ("conv_states", "recurrent_states"):
            for index, state in (states := getattr(first, name)).items():
                if state is not None:
                    states[index] = torch.cat([getattr(each, name)[index] for each in layers])


def _padded(parts: list[Tensor]) -> Tensor:
    """Their axes are row, head, token and feature. Zeros, because a mask does not hide a NaN."""
    longest = max(parts, key=lambda part: part.shape[-2])
    whole = longest.new_zeros(sum(map(len, parts)), *longest.shape[1:])
    for rows, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        rows[..., -part.shape[-2] :, :] = part
    return whole


@dataclass(frozen=True)
class RowSize:
    """The bytes that a row takes in a decode step."""

    fixed: int
    by_window: dict[int | None, int]
    """For each token within a sliding window of that length, or for every token."""

    @classmethod
    def of(cls, cache: Cache, query_heads: int) -> Self:
        """Measures a cache that holds one token."""
        by_window: dict[int | None, int] = {None: 0}
        states, working = [], 0
        for layer in cache.layers:
            tensors = list(_tensors_of(layer))
            token = sum(each.nbytes for name, each in tensors if name.endswith(("keys", "values")))
            states.append(sum(each.nbytes for _, each in tensors) - token)
            window = getattr(layer, "sliding_window", None)
            by_window[window] = by_window.get(window, 0) + token
            if (keys := getattr(layer, "keys", None)) is not None:
                # A layer is copied as it grows, and again for each query head that shares it.
                working = max(working, token * (1 + query_heads // keys.shape[1]))
        by_window[None] += working
        # A recurrent step has about three temporary copies of its layer's state.
        return cls(sum(states) + 3 * max(states), by_window)

    def at(self, length: int) -> int:
        sizes = (size * min(length, window or length) for window, size in self.by_window.items())
        return self.fixed + sum(sizes)


def _attention_layers(cache: Cache) -> list[Any]:
    return [each for each in cache.layers if isinstance(each, DynamicLayer) and each.is_initialized]


def _tensors_of(layer: object) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(layer).items():
        for each in value.values() if isinstance(value, dict) else (value,):
            if isinstance(each, Tensor):
                yield name, each
