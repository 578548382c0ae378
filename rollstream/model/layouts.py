"""Four ways to show a prefix tree to a stock model."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.algorithms.arrays import to_device
from rollstream.images.vision import Vision
from rollstream.model.architecture import mixes_by_attention_alone, vision_of
from rollstream.model.recomputed_attention import RecomputedAttention
from rollstream.model.sparse_attention import as_mask, attention_for, replace_attention, stock_name
from rollstream.model.tree import PrefixTree

Form = Literal["sparse", "recomputed", "dense", "padded"]

LEAST_PLACES = 8192
"""Padded rows go through the model together up to this many places, or their tree's size."""


class Window(NamedTuple):
    length: int
    is_named: bool
    """Whether each layer names its window to its attention, so that a tree's can keep to it."""


class Layout(NamedTuple):
    inputs: dict[str, torch.Tensor]
    places: NDArray[np.int64]
    """Where each node's output lies, once batch and sequence are flattened into one axis.

    It is negative for a node that is left to other rows.
    """
    nodes: NDArray[np.int64]
    """The node at each of those places. Padding has node 0."""


def forms_for(model: PreTrainedModel) -> list[Form]:
    """The forms that are worth trying for this model, from fastest to plainest."""
    # Many vision-language models work out positions or masks from whole rows of tokens.
    if vision_of(model) or not mixes_by_attention_alone(model):
        return ["padded"]
    if not replace_attention(model):
        return ["dense", "padded"]
    # The sparse kernels know neither caps on the scores nor sinks, which need eager attention.
    return list(get_args(Form)[stock_name(model) == "eager" :])


def plainest(forms: Iterable[Form]) -> Form:
    return max(forms, key=get_args(Form).index)


def lay_out(
    tree: PrefixTree, form: Form, window: Window | None, device: torch.device, dtype: torch.dtype
) -> Layout:
    if is_padded(tree, form, window):
        return padded_paths(tree, device, _leaves(tree))
    if form == "dense":
        return _one_row(tree, device, dense_mask(tree, device, dtype))
    sparse = form == "sparse"
    attention = attention_for(tree, device, dtype) if sparse else RecomputedAttention(tree)
    return _one_row(tree, device, as_mask(attention, _exceeds(tree, window)))


def is_padded(tree: PrefixTree, form: Form, window: Window | None) -> bool:
    return form == "padded" or (_exceeds(tree, window) and not keeps_to(form, window))


def keeps_to(form: Form, window: Window | None) -> bool:
    """Whether that form respects the window. A 4D mask replaces the model's own, and its window."""
    return window is None or (window.is_named and form in ("sparse", "recomputed"))


def padded_size(tree: PrefixTree, form: Form, window: Window | None) -> int:
    """How many places `lay_out` makes."""
    if is_padded(tree, form, window):
        return len(_leaves(tree)) * (int(tree.positions.max()) + 1)
    return len(tree)


def leaves_in_groups(tree: PrefixTree) -> list[NDArray[np.int64]]:
    """Groups the leaves for `padded_paths`: all at once would take branches times depth places."""
    leaves, most = _leaves(tree), max(len(tree), LEAST_PLACES)
    left, groups = leaves[np.argsort(-tree.positions[leaves], kind="stable")], []
    while len(left):
        count = most // (int(tree.positions[left[0]]) + 1)
        groups.append(np.sort(left[:count]))
        left = left[count:]
    return groups


def _one_row(tree: PrefixTree, device: torch.device, mask: torch.Tensor) -> Layout:
    """Every node once, with a mask that shows it only its ancestors."""
    inputs = {
        "input_ids": to_device(tree.tokens, device, torch.long)[None],
        "position_ids": to_device(tree.positions, device)[None],
        "attention_mask": mask,
    }
    return Layout(inputs, np.arange(len(tree)), np.arange(len(tree)))


def dense_mask(tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    nodes = torch.arange(len(tree), device=device)
    queries = nodes[:, None]
    visible = (nodes <= queries) & (queries < to_device(tree.subtree_ends, device))
    # Additive, because eager attention would add a boolean mask as 0 and 1.
    mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
    return mask.masked_fill_(visible, 0)[None, None]


def padded_paths(tree: PrefixTree, device: torch.device, leaves: NDArray[np.int64]) -> Layout:
    """A row for the path to each of these leaves. No token sees the padding, which comes after it.

    A node is read off the row of its first leaf.
    """
    nodes, every = np.arange(len(tree)), _leaves(tree)
    width = int(tree.positions[leaves].max()) + 1
    rows, tokens = np.zeros((2, len(leaves), width), np.int64)
    for row, own, leaf in zip(rows, tokens, leaves, strict=True):
        path = nodes[(nodes <= leaf) & (leaf < tree.subtree_ends)]
        row[: len(path)], own[: len(path)] = path, tree.tokens[path]
    inputs = {"input_ids": to_device(tokens, device)}
    firsts = every[np.searchsorted(every, nodes)]
    places = np.searchsorted(leaves, firsts) * width + tree.positions
    return Layout(inputs, np.where(np.isin(firsts, leaves), places, -1), rows.ravel())


def _exceeds(tree: PrefixTree, window: Window | None) -> bool:
    return window is not None and int(tree.positions.max()) >= window.length


def _leaves(tree: PrefixTree) -> NDArray[np.int64]:
    return np.flatnonzero(tree.subtree_ends == np.arange(len(tree)) + 1)


def with_pixels(model: PreTrainedModel, vision: Vision, tree: PrefixTree, layout: Layout) -> Layout:
    tokens = layout.inputs["input_ids"]
    nodes, places = layout.nodes.reshape(tokens.shape), layout.places
    begins = np.isin(nodes, list(tree.images)) & (tree.positions[nodes] == np.arange(len(nodes[0])))
    rows = [
        [vision.store.get(tree.images[node]) for node in row[own]]
        for row, own in zip(nodes, begins, strict=True)
    ]
    if not any(rows):
        # A rank that left out the vision tower would leave the others waiting for its weights.
        image, own = vision.blank
        old, width = tokens.shape[1], max(tokens.shape[1], len(own))
        tokens = torch.nn.functional.pad(tokens, (0, width - old, 0, 1))
        tokens[-1, : len(own)] = torch.from_numpy(own)
        nodes = np.pad(nodes, [(0, 1), (0, width - old)])
        rows, places = [[image]], places // old * width + places % old
    inputs: dict[str, Any] = {"input_ids": tokens} | vision.inputs(model, tokens, rows)
    return Layout(inputs, places, nodes.ravel())
