"""The interface of a backend, and the arithmetic of float32 master weights that both share."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from rollstream.schemas.recipe.training import TrainSettings
from rollstream.trainer.batch import Batch
from rollstream.trainer.pieces import Pieces

T = TypeVar("T")
PUBLISHED, WEIGHT = "published", "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")

Work = Callable[[Callable[..., Any], Batch], tuple[Tensor, T]]
"""Calls the model once on a part. Returns that part's loss, and what is to be reported."""
_CHUNK = 2**22


class Backend(Protocol):
    """Holds a model's shards and its optimizer. All ranks call every method, in one order.

    Parameters go by their names in the whole model.
    """

    may_change: threading.Event
    """While it is clear, another thread is reading the weights or the moments."""
    share: int
    """Which share of a batch this rank works on."""
    loss_factor: float
    """What a loss is multiplied by before its backward pass, the loss scale included."""
    repeats_another: bool
    """Whether another rank has the same tokens in the same layers."""
    collectives: Literal["none", "backward", "throughout"]
    """Where in a pass this rank may wait for another on the device."""

    def self_check(self, trains: bool) -> str | None: ...

    def scale_loss(self, scale: float) -> None:
        """Scales the next passes' losses. The update divides their gradient by it again."""

    def run(self, parts: Sequence[Batch], work: Work[T], trains: bool) -> list[T]:
        """Runs each part's forward and backward pass. One rank of each share returns the results.

        The gradient is the sum over all parts of all shares.
        """

    def abandon(self) -> None:
        """Drops the gradient, after passes of which the last may have broken off anywhere."""

    def update(self) -> float:
        """Applies the gradient unless its norm is not finite. Returns the norm before clipping."""

    def discard(self) -> float:
        """Like `update`, but leaves the weights and AdamW's moments as they are."""

    def weight(self, name: str) -> Tensor | None:
        """The whole weight on rank 0's CPU, in the compute type.

        It is a copy only if it must be.
        """

    def pieces(self, name: str, kind: str) -> Pieces:
        """Views of what this rank holds of a parameter. It needs no other rank.

        The `kind` is one of `MOMENTS`; `WEIGHT`, for the master weight if there is one; or
        `PUBLISHED`, for numbers that round to the weight in the compute type.
        """

    def follow_masters(self) -> None:
        """Updates the weights that the model computes with, after `WEIGHT` pieces were written."""

    def steps(self, name: str) -> int:
        """AdamW's count of a parameter's updates. It needs no other rank."""

    def set_steps(self, name: str, steps: int) -> None: ...

    def clear_moments(self) -> None: ...

    def configure(self, settings: TrainSettings) -> None:
        """Takes new settings for the update. The layout stays."""


def reconciled(master: Tensor, published: Tensor) -> Tensor:
    """The float32 numbers nearest to `master` that round to `published`, bit for bit.

    Updates too small to change a 16-bit weight add up in its master's low bits, which this keeps. A
    master that is beyond even the next 16-bit number says nothing, and is given up.
    """
    result = published.to(master.device, torch.float32, copy=True).contiguous()
    if published.dtype.itemsize == 2 and result.numel():
        chunks = (each.detach().reshape(-1).split(_CHUNK) for each in (result, master, published))
        for target, own, wanted in zip(*chunks, strict=True):
            target.copy_(_nearest(own, wanted.to(own.device)))
    return result


def _nearest(master: Tensor, published: Tensor) -> Tensor:
    def rounds_right(values: Tensor) -> Tensor:
        return values.to(published.dtype).view(torch.int16) == published.view(torch.int16)

    exact = published.float()
    direction = torch.where(master > exact, torch.inf, -torch.inf).to(published.dtype)
    spacing = published.nextafter(direction).float() - exact
    halfway = exact + spacing / 2
    edge = torch.where(rounds_right(halfway), halfway, halfway.nextafter(exact))
    is_near = (master - exact).abs() <= 1.5 * spacing.abs()
    moved = torch.where(is_near & rounds_right(edge), edge, exact)
    return torch.where(rounds_right(master), master, moved)
