"""How evenly an update's tokens are spread over the experts, and the loss that evens them out.

The loss is Switch Transformer's, for each layer: the number of experts times the sum, over the
experts, of the share of tokens that chose one times its mean probability.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from rollstream.algorithms.arrays import to_device
from rollstream.model.routing import Load, Sums, loads_of
from rollstream.model.tree_model import TreeModel
from rollstream.trainer.backends.base import Backend
from rollstream.trainer.ranks import Ranks


class LoadBalance:
    def __init__(self, scorer: TreeModel, backend: Backend, ranks: Ranks) -> None:
        self._routing, self._backend, self._ranks = scorer.routing, backend, ranks
        self.metrics: dict[str, float] = {}

    @contextmanager
    def watching(self, weight: float, look_ahead: Callable[[], object]) -> Iterator[None]:
        """Measures the experts' load in an update's passes, and adds the loss with that weight."""
        if (routing := self._routing) is None:
            yield
            return
        slopes = None
        if weight:
            # Shares of one pass would make the gradient depend on how the batch was cut.
            with routing.watching() as passes:
                look_ahead()
            layers, (chosen, probability, _) = self._whole(passes)
            tokens, experts = probability[0].sum(), chosen.shape[1]
            table = np.zeros((routing.shape[0], experts), np.float32)
            table[layers] = weight * experts * chosen / (tokens**2 * len(layers))
            slopes = to_device(table * self._backend.loss_factor, self._ranks.device)
        with routing.watching(slopes) as passes:
            yield
        self.metrics = _metrics(self._whole(passes)[1], routing.replays)

    def _whole(self, passes: list[Sums]) -> tuple[list[int], Load]:
        """The layers that have experts, and a row for each with the sums of all ranks."""
        own = {} if self._backend.repeats_another else loads_of(passes)
        total = _add_up(self._ranks.gather(own))
        layers = sorted(total)
        return layers, Load(*map(np.stack, zip(*(total[n] for n in layers), strict=True)))


def _add_up(parts: list[dict[int, Load]]) -> dict[int, Load]:
    total: dict[int, Load] = {}
    for part in parts:
        for layer, load in part.items():
            total[layer] = Load(*map(np.add, total[layer], load)) if layer in total else load
    return total


def _metrics(load: Load, replays: bool) -> dict[str, float]:
    chosen, probability, replayed = load
    tokens, experts = probability[0].sum(), chosen.shape[1]
    metrics = {
        "aux_loss": experts * (chosen * probability).sum(1).mean() / tokens**2,
        "expert_load_max": (chosen.max(1) / chosen.mean(1)).max(),
        "idle_expert_share": (chosen == 0).mean(),
    }
    if replays:
        known, rerouted = replayed.mean(0) / tokens
        metrics |= {"replayed_share": known, "rerouted_share": rerouted}
    return {name: float(np.nan_to_num(value)) for name, value in metrics.items()}
