"""What the scheduler needs from the running requests."""

from typing import Protocol

from torch import Tensor

from rollstream.engines.local.request import Request

HEADROOM = 16
"""A request joins only if that leaves room for this many more tokens of each running one."""

Logits = tuple[Tensor, list[tuple[Request, int]]]
"""Rows of next-token logits, and each request that has one with the number of its row."""


class DecodeBatch(Protocol):
    """A step is: requests leave, requests join, `forward`, and those with logits gain a token."""

    requests: list[Request]
    """Oldest first."""
    budget: int
    """How many tokens' keys and values it may hold. A lone request is never held to it."""

    @property
    def tokens(self) -> int:
        """How many it has taken memory for, or has tried to."""

    def leave(self, request: Request) -> None: ...

    def overflows(self) -> bool:
        """Whether the running requests' next tokens are more than the budget holds."""

    def join(self, request: Request) -> bool:
        """False if it must wait, for memory or for room in a pass."""

    def forward(self) -> Logits: ...

    def clear(self) -> None:
        """Drops every request, and all that was computed from the weights."""

    def free(self) -> None:
        """Clears, and lets go of all memory."""
