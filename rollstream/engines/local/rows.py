"""The keys and values of running sequences."""

import torch
from transformers import PreTrainedModel

from rollstream.model.architecture import head_shape

_LENGTH_STEP = 64


def round_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()


class Rows:
    """One dense row for each sequence, with no gaps, so that decoding attends over a view."""

    def __init__(self, model: PreTrainedModel, max_rows: int, max_length: int) -> None:
        _, heads, width = head_shape(model)
        shape = (model.config.get_text_config().num_hidden_layers, 2, 0, heads, 0, width)
        self.states = torch.zeros(shape, dtype=model.dtype, device=model.device)
        """Axes: layer, key or value, row, head, position, feature."""
        self._max_rows, self._max_length = max_rows, max_length

    @property
    def length(self) -> int:
        return self.states.shape[-2]

    @property
    def bytes_per_token(self) -> int:
        layers, kinds, _, heads, _, width = self.states.shape
        return layers * kinds * heads * width * self.states.itemsize

    def row(self, index: int) -> torch.Tensor:
        return self.states[:, :, index]

    def move(self, source: int, target: int, length: int) -> None:
        self.row(target)[..., :length, :] = self.row(source)[..., :length, :]

    def reserve(self, rows: int, length: int) -> None:
        """Grows on demand, since most runs use a small part of the model's context."""
        layers, _, old_rows, heads, old_length, width = self.states.shape
        if rows <= old_rows and length <= old_length:
            return
        rows = old_rows if rows <= old_rows else min(round_up(rows), self._max_rows)
        roomy = -(-(length + length // 4) // _LENGTH_STEP) * _LENGTH_STEP
        length = old_length if length <= old_length else min(roomy, self._max_length)
        # Zeros, because a mask does not hide a NaN in unused memory.
        grown = self.states.new_zeros(layers, 2, rows, heads, length, width)
        grown[:, :, :old_rows, :, :old_length] = self.states
        self.states = grown
