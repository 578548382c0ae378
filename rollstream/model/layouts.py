"""Three ways to show a prefix tree to a stock model."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.algorithms.arrays import to_device
from rollstream.model.architecture import mixes_by_attention_alone, vision_of
from rollstream.model.sparse_attention import (
    allow_sparse_attention,
    as_mask,
    attention_for,
)
from rollstream.model.tree import PrefixTree

Form = Literal["sparse", "dense", "padded"]


class Layout(NamedTuple):
    inputs: dict[str, torch.Tensor]
    places: NDArray[np.int64]
    """Where each node's output lies, once batch and sequence are flattened into one axis."""
    nodes: NDArray[np.int64]
    """The node at each of those places. Padding has node 0."""


def forms_for(model: PreTrainedModel) -> list[Form]:
    """Those worth trying, from fastest to plainest."""
    # Many vision-language models work out positions or masks from whole rows of tokens.
    if vision_of(model) or not mixes_by_attention_alone(model):
        return ["padded"]
    return ["sparse", "dense", "padded"] if allow_sparse_attention(model) else ["dense", "padded"]


def plainest(forms: Iterable[Form]) -> Form:
    return max(forms, key=get_args(Form).index)


def lay_out(
    tree: PrefixTree, form: Form, window: int | None, device: torch.device, dtype: torch.dtype
) -> Layout:
    if _is_padded(tree, form, window):
        return padded_paths(tree, device)
    if form == "sparse":
        return one_row(tree, device, as_mask(attention_for(tree, device, dtype)))
    return one_row(tree, device, dense_mask(tree, device, dtype))


def padded_size(tree: PrefixTree, form: Form, window: int | None) -> int:
    """How many places `lay_out` makes."""
    if _is_padded(tree, form, window):
        return len(_leaves(tree)) * (int(tree.positions.max()) + 1)
    return len(tree)


def one_row(tree: PrefixTree, device: torch.device, mask: torch.Tensor) -> Layout:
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


def padded_paths(tree: PrefixTree, device: torch.device) -> Layout:
    """A row for each path from root to leaf. No token sees the padding, which comes after it."""
    nodes, leaves = np.arange(len(tree)), _leaves(tree)
    width = int(tree.positions.max()) + 1
    rows, tokens = np.zeros((2, len(leaves), width), np.int64)
    for row, own, leaf in zip(rows, tokens, leaves, strict=True):
        path = nodes[(nodes <= leaf) & (leaf < tree.subtree_ends)]
        row[: len(path)], own[: len(path)] = path, tree.tokens[path]
    inputs = {"input_ids": to_device(tokens, device)}
    return Layout(inputs, np.searchsorted(leaves, nodes) * width + tree.positions, rows.ravel())


def _is_padded(tree: PrefixTree, form: Form, window: int | None) -> bool:
    # A 4D mask replaces the model's own, and with it any window.
    return form == "padded" or (window is not None and int(tree.positions.max()) >= window)


def _leaves(tree: PrefixTree) -> NDArray[np.int64]:
    return np.flatnonzero(tree.subtree_ends == np.arange(len(tree)) + 1)
