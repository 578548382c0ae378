"""The pages' keys and values, on the model's device."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollstream.model.architecture import head_shape
from rollstream.model.device import give_back


class Pool:
    """Each layer's keys and its values are tensors apart, so growing copies one at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        _, self.heads, self.width = head_shape(model)
        self.device, self.dtype = model.device, model.dtype
        self._count = 2 * model.config.get_text_config().num_hidden_layers
        self._states: list[Tensor] = []
        """Axes: page, head, feature."""

    @property
    def numbers_per_token(self) -> int:
        return int(self._count * self.heads * self.width)

    def layer(self, number: int) -> tuple[Tensor, Tensor]:
        return self._states[2 * number], self._states[2 * number + 1]

    def grow(self, size: int) -> None:
        """To so many pages, and the spare one."""
        shape = (size + 1, self.heads, self.width)
        for index in range(self._count):
            # Zeros, because a mask does not hide a NaN in the spare page.
            grown = torch.zeros(shape, dtype=self.dtype, device=self.device)
            if index == len(self._states):
                self._states.append(grown)
            else:
                grown[: len(self._states[index])] = self._states[index]
                self._states[index] = grown
                give_back(self.device)  # nothing larger fits where the old one was

    def wipe_spare(self) -> None:
        """Broken weights may have left NaNs there. Other pages are written before they are read."""
        for states in self._states:
            states[0].zero_()

    def free(self) -> None:
        self._states = []
