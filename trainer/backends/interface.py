"""What holds a model's shares and its optimizer: DeepSpeed's ZeRO, or a PyTorch device mesh."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

from torch import Tensor

from rollstream.schemas.recipe.training import TrainSettings
from rollstream.store.checkpoints import ParameterState
from rollstream.trainer.batch import Batch

T = TypeVar("T")
MOMENTS = ("exp_avg", "exp_avg_sq")

Work = Callable[[Callable[..., Any], Batch], tuple[Tensor, T]]
"""Calls the model once on a part. Returns that part's loss, and what is to be reported."""


class Backend(Protocol):
    """Every method is collective. Parameters go by their names in the whole model."""

    may_change: threading.Event
    """While it is clear, another thread is reading the weights."""
    is_sharded: bool
    """Whether no rank has all the weights."""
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
        """For the next passes. The update divides their gradient by it again."""

    def run(self, parts: Sequence[Batch], work: Work[T], trains: bool) -> list[T]:
        """The gradient is the sum over all parts of all shares. One rank of each share reports."""

    def abandon(self) -> None:
        """Drops the gradient, after passes of which the last may have broken off anywhere."""

    def update(self) -> float:
        """Applies the gradient unless its norm is not finite. Returns the norm before clipping."""

    def discard(self) -> float:
        """Like `update`, but leaves the weights and AdamW's moments as they are."""

    def weight(self, name: str) -> Tensor | None:
        """On rank 0's CPU, in the compute type. It is a copy only if it has to be."""

    def assign(self, tensors: Mapping[str, Tensor], keep_low_bits: bool) -> None:
        """Overwrites the trained weights and their master copies, one at a time.

        With `keep_low_bits`, a master moves no further than it must to round to the new weight.
        """

    def state_of(self, name: str) -> ParameterState:
        """On rank 0, whole and in float32, whatever the layout."""

    def restore(self, name: str, state: ParameterState) -> None: ...

    def clear_moments(self) -> None: ...

    def configure(self, settings: TrainSettings) -> None:
        """Takes new settings for the update. The layout stays."""
