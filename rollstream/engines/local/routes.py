"""Recording which experts each token goes to, so that the trainer can use the same ones."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.model.architecture import route_shape, routers_in

Routes = NDArray[np.int16]
"""A row for each token that was fed: the experts of every layer, or -1."""


class RouteRecorder:
    def __init__(self, model: PreTrainedModel) -> None:
        self._routers, self._shape = routers_in(model), route_shape(model)
        self.width = self._shape[0] * self._shape[1]
        self._chosen: dict[int, torch.Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, router in self._routers.items():
                hooks.enter_context(router.register_forward_hook(partial(self._note, layer)))
            yield

    def of_last_pass(self) -> Routes:
        # Sorted, so that equal routes are equal bytes.
        chosen = torch.stack(list(self._chosen.values()), 1).sort().values.cpu().numpy()
        routes = np.full((len(chosen), *self._shape), -1, np.int16)
        routes[:, list(self._chosen)] = chosen
        return routes.reshape(len(routes), -1)

    def _note(
        self, layer: int, _: object, inputs: object, output: tuple[torch.Tensor, ...]
    ) -> None:
        self._chosen[layer] = output[2]


def recording_routes(recorder: RouteRecorder | None) -> AbstractContextManager[None]:
    return recorder.recording() if recorder else nullcontext()
