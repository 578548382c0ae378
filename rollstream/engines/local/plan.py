"""What one forward pass feeds to the model: each distinct prefix once, in one flat line."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.local.pages import PageList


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
    """A piece may read pages that an earlier piece of the same plan writes."""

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
