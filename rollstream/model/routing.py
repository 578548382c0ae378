"""Watching and steering the routers of a mixture of experts, while it reads a prefix tree."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.model.architecture import route_shape, routers_in


class Load(NamedTuple):
    """One layer's sums over the positions that predict a trained token."""

    chosen: NDArray[np.float64]
    """For each expert, how often."""
    probability: NDArray[np.float64]
    replayed: NDArray[np.float64]
    """How many had a recorded route, and at how many of them the router now prefers another."""


Sums = dict[int, list[Tensor]]
"""One pass's `Load` by layer, on the device."""


class Routes:
    """One pass's routes. They travel as an argument, as a layer may run again in another pass."""

    def __init__(self, weights: Tensor, recorded: Tensor | None, slopes: Tensor | None) -> None:
        self.weights = weights
        self.recorded = recorded
        self.slopes = slopes
        self.sums: Sums = {}


def loads_of(passes: Sequence[Sums]) -> dict[int, Load]:
    """Each layer's load over all the passes. It waits for the device once."""
    if not passes or not (layers := list(passes[0])):
        return {}
    sums = torch.stack([torch.cat(each[layer]) for each in passes for layer in layers])
    table = sums.cpu().double().numpy().reshape(len(passes), len(layers), -1).sum(0)
    experts = len(passes[0][layers[0]][0])
    rows = zip(layers, table, strict=True)
    return {layer: Load(*np.split(row, [experts, 2 * experts])) for layer, row in rows}


class Routing:
    def __init__(self, model: PreTrainedModel) -> None:
        self.shape = route_shape(model)
        self.replays = False
        self._watched: list[Sums] | None = None
        self._slopes: Tensor | None = None
        self._current: Routes | None = None
        for number, router in routers_in(model).items():
            layer = model.base_model.get_submodule(f"layers.{number}")
            layer.forward = partial(self._with_routes, layer.forward)
            router.register_forward_hook(partial(self._steer, number))

    @contextmanager
    def watching(self, slopes: Tensor | None = None) -> Iterator[list[Sums]]:
        """Collects each pass's sums.

        `slopes` are a further loss's, in each expert's probability.
        """
        self._watched, self._slopes = [], slopes
        try:
            yield self._watched
        finally:
            self._watched = self._slopes = None

    def forget(self) -> None:
        """Drops the sums of the passes so far, which will be run again."""
        if self._watched:
            self._watched.clear()

    def begin(self, weights: Tensor, recorded: Tensor | None, again: bool) -> Routes | None:
        """Starts a pass, given how many trained tokens each place predicts, and its route or -1.

        A pass that is computed `again`, for its gradient, has been counted already.
        """
        if self._watched is None and recorded is None:
            return None
        routes = Routes(weights, recorded, self._slopes)
        if self._watched is not None and not again:
            self._watched.append(routes.sums)
        return routes

    def _with_routes(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._current = kwargs.pop("routes", None)
        try:
            return forward(*args, **kwargs)
        finally:
            self._current = None

    def _steer(
        self, layer: int, router: torch.nn.Module, _: object, output: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (routes := self._current) is None:
            return output
        logits, scores, chosen = output
        probabilities, weights = logits.softmax(-1, dtype=torch.float32), routes.weights
        replayed = weights.new_zeros(2)
        if routes.recorded is not None:
            recorded = routes.recorded[:, layer].long().sort().values
            known = (recorded[:, 0] >= 0) & (recorded[:, -1] < logits.shape[-1])
            known &= (recorded.diff() > 0).all(-1)
            differs = known & (recorded != chosen.sort().values).any(-1)
            replayed = torch.stack([known, differs]).float() @ weights
            # The choice is the sampler's, and its weights are still the router's, which so learns.
            chosen = torch.where(differs[:, None], recorded, chosen)
            own = probabilities.gather(1, chosen)
            if getattr(router, "norm_topk_prob", True):
                own = logits.gather(1, chosen).softmax(-1, dtype=torch.float32)
            scores = own.to(scores.dtype)
        counts = weights.new_zeros(logits.shape[-1])
        counts.index_add_(0, chosen.flatten(), weights.repeat_interleave(chosen.shape[-1]))
        mass = weights @ probabilities
        routes.sums[layer] = [counts, mass.detach(), replayed]
        if routes.slopes is not None:
            scores = _AddAuxiliaryGradient.apply(scores, mass, routes.slopes[layer])
        return logits, scores, chosen


class _AddAuxiliaryGradient(torch.autograd.Function):
    """Adds a loss on the way back, so that it reaches a pipeline's earlier stages too."""

    @staticmethod
    def forward(ctx: Any, passing: Tensor, pulled: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return passing.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.slope, None
