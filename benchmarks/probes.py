"""Whether the start-up probes bear a GPU's rounding on a real model, and still catch a wrong mask.

A GPU picks its kernel, and so the order of a sum, by the shapes. Here each trial cuts every linear
layer's float32 sum at a place of its own for each shape, and then rounds to the model's type.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.arguments import add_model, at_least
from rollstream.engines.local.graphs import Recording
from rollstream.engines.local.plan import Tiles
from rollstream.engines.local.self_check import fault_of
from rollstream.model import tree_model
from rollstream.model.layouts import Form, Layout, lay_out
from rollstream.model.loading import load_model
from rollstream.model.products import product
from rollstream.model.scorer import Scorer
from rollstream.model.tree import PrefixTree
from rollstream.text.model_files import fetch_model

CONTEXT = 2048


class Rounding:
    def __init__(self, model: PreTrainedModel) -> None:
        self.trial = 0
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.forward = partial(self._linear, layer.weight.detach().float(), layer.bias)

    def _linear(self, weight: Tensor, bias: Tensor | None, given: Tensor) -> Tensor:
        rows = given.flatten(0, -2).float()
        cut = np.random.default_rng([self.trial, *rows.shape]).integers(1, rows.shape[1])
        early = torch.arange(rows.shape[1]) < cut
        sums = product(torch.cat([rows * early, rows * ~early]), weight).chunk(2)
        total = sums[0] + sums[1] + (0 if bias is None else bias)
        return total.to(given.dtype).unflatten(0, given.shape[:-1])


def siblings_see_each_other() -> AbstractContextManager[Any]:
    def wrongly(tree: PrefixTree, form: Form, *rest: Any) -> Layout:
        as_a_line = replace(tree, subtree_ends=np.full(len(tree), len(tree)))
        return lay_out(tree if form == "padded" else as_a_line, form, *rest)

    return patch.object(tree_model, "lay_out", wrongly)


def a_token_misses_its_own_key() -> AbstractContextManager[Any]:
    def wrongly(*given: Any, rightly: Callable[..., Tiles] = Tiles.of) -> Tiles:
        tiles = rightly(*given)
        return tiles._replace(offsets=tiles.offsets - 1)

    return patch.object(Tiles, "of", wrongly)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--trials", type=at_least(1), default=100)
    parser.add_argument("--wrong", type=at_least(1), default=10, help="trials with a wrong mask")
    options = parser.parse_args()
    model = load_model(
        fetch_model(options.model), torch.device("cpu"), getattr(torch, options.dtype)
    )
    rounding = Rounding(model)

    def count_faults(probe: Callable[[], str | None], trials: int) -> int:
        faults = 0
        for trial in range(trials):
            rounding.trial = trial
            faults += probe() is not None
        return faults

    as_a_graph = Recording(lambda step: step)  # with a graph's padded shapes
    probes = {
        "prefix trees": (lambda: Scorer(model).self_check(trains=True), siblings_see_each_other),
        "the batched engine": (partial(fault_of, model, CONTEXT), a_token_misses_its_own_key),
        "its graphs": (partial(fault_of, model, CONTEXT, as_a_graph), a_token_misses_its_own_key),
    }
    is_met = True
    for name, (probe, wrong_mask) in probes.items():
        passed = options.trials - count_faults(probe, options.trials)
        with wrong_mask():
            caught = count_faults(probe, options.wrong)
        print(
            f"{name} in {options.dtype}: {passed} of {options.trials} trials pass, and a wrong "
            f"mask is caught in {caught} of {options.wrong}",
            flush=True,
        )
        is_met &= (passed, caught) == (options.trials, options.wrong)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
