"""Adding a tree's images to its padded rows."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from rollstream.images.vision import Vision
from rollstream.model.layouts import Layout
from rollstream.model.tree import PrefixTree


def with_pixels(model: PreTrainedModel, vision: Vision, tree: PrefixTree, layout: Layout) -> Layout:
    tokens = layout.inputs["input_ids"]
    nodes, places = layout.nodes.reshape(tokens.shape), layout.places
    begins = np.isin(nodes, list(tree.images)) & (tree.positions[nodes] == np.arange(len(nodes[0])))
    rows = [
        [vision.shelf.get(tree.images[node]) for node in row[own]]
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
