"""Three ways to show a prefix tree to a stock model."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.model.architecture import mixes_by_attention_alone, probe_seeds
from rollstream.model.sparse_attention import (
    allow_sparse_attention,
    as_mask,
    attention_for,
    has_backward_pass,
)
from rollstream.model.tree import PrefixTree

Form = Literal["sparse", "dense", "padded"]


class Layout(NamedTuple):
    inputs: dict[str, torch.Tensor]
    places: NDArray[np.int64]
    """Where each node's output lies, once batch and sequence are flattened into one axis."""


def forms_for(model: PreTrainedModel) -> list[Form]:
    """Those worth trying, from fastest to plainest."""
    if not mixes_by_attention_alone(model):
        return ["padded"]
    return ["sparse", "dense", "padded"] if allow_sparse_attention(model) else ["dense", "padded"]


def first_right(
    forms: list[Form], model: PreTrainedModel, passes: Callable[[Form, int], bool], trains: bool
) -> Form | None:
    """`passes` takes a form and a probe's seed."""
    for form in forms:
        right = any(passes(form, seed) for seed in probe_seeds(model.dtype))
        if right and not (trains and form == "sparse" and not has_backward_pass(model)):
            return form
    return None


def lay_out(
    tree: PrefixTree, form: Form, window: int | None, device: torch.device, dtype: torch.dtype
) -> Layout:
    # A 4D mask replaces the model's own, and with it any window.
    if form == "padded" or (window is not None and tree.positions.max() >= window):
        return padded_paths(tree, device)
    if form == "sparse":
        return one_row(tree, device, as_mask(attention_for(tree, device, dtype)))
    return one_row(tree, device, dense_mask(tree, device, dtype))


def one_row(tree: PrefixTree, device: torch.device, mask: torch.Tensor) -> Layout:
    """Every node once, with a mask that shows it only its ancestors."""
    inputs = {
        "input_ids": torch.tensor(tree.tokens, dtype=torch.long, device=device)[None],
        "position_ids": torch.tensor(tree.positions, device=device)[None],
        "attention_mask": mask,
    }
    return Layout(inputs, np.arange(len(tree)))


def dense_mask(tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    nodes = torch.arange(len(tree), device=device)
    queries = nodes[:, None]
    visible = (nodes <= queries) & (queries < torch.tensor(tree.subtree_ends, device=device))
    # Additive, because eager attention would add a boolean mask as 0 and 1.
    mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
    return mask.masked_fill_(visible, 0)[None, None]


def padded_paths(tree: PrefixTree, device: torch.device) -> Layout:
    """A row for each path from root to leaf. No token sees the padding, which comes after it."""
    nodes = np.arange(len(tree))
    leaves = np.flatnonzero(tree.subtree_ends == nodes + 1)
    width = int(tree.positions.max()) + 1
    rows = np.zeros((len(leaves), width), np.int64)
    for row, leaf in zip(rows, leaves, strict=True):
        path = tree.tokens[(nodes <= leaf) & (leaf < tree.subtree_ends)]
        row[: len(path)] = path
    inputs = {"input_ids": torch.tensor(rows, device=device)}
    return Layout(inputs, np.searchsorted(leaves, nodes) * width + tree.positions)
