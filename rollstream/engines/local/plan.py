"""A forward pass's inputs: each distinct prefix once, in one flat line, uploaded in one copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local.kv_cache import PageList


class Piece(NamedTuple):
    """Tokens of one request that are fed together."""

    tokens: NDArray[np.int32]
    context: PageList
    """The pages of all that comes before them, and then their own."""

    @property
    def start(self) -> int:
        return len(self.context) - len(self.tokens)

    @property
    def pages(self) -> PageList:
        return self.context[self.start :]


class ForwardPlan:
    """The pieces of one pass. A piece may read pages that an earlier one writes."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.places: dict[int, int] = {}
        """By page, where its token lies in the line."""
        self.size = 0

    def feed(self, piece: Piece) -> None:
        self.pieces.append(piece)
        first, self.size = self.size, self.size + len(piece.tokens)
        self.places.update(zip(piece.pages.tolist(), range(first, self.size), strict=True))


def line_of(pieces: list[Piece]) -> NDArray[np.int64]:
    """Three rows: the tokens, their positions and their pages."""
    tokens = np.concatenate([piece.tokens for piece in pieces])
    positions = np.concatenate([np.arange(piece.start, len(piece.context)) for piece in pieces])
    return np.stack([tokens, positions, np.concatenate([piece.pages for piece in pieces])])


def upload_together(arrays: Sequence[NDArray[np.int64]], device: torch.device) -> list[Tensor]:
    return unpack(to_device(pack(arrays), device), [each.shape for each in arrays])


def pack(arrays: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.concatenate([each.ravel() for each in arrays], dtype=np.int64)


def unpack(packed: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = packed.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
