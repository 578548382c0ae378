"""Running a minibatch's passes on all ranks, and again in smaller ones if memory runs out.

Starting over drops the whole gradient, so no part is counted twice, wherever the pass broke off.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.model.tree import packed_size
from rollstream.model.tree_model import TreeModel
from rollstream.schemas.errors import (
    BadBatch,
    InputError,
    RollstreamError,
    RunFailed,
    out_of_memory,
)
from rollstream.trainer.backends.base import Backend, T, Work
from rollstream.trainer.batch import FILLER, Batch, MinibatchPlan
from rollstream.trainer.ranks import Ranks

R = TypeVar("R")

_MORE_ROOM = (
    "a larger gpus.trainer share, lora, train.offload, or more ranks at a higher ZeRO stage"
)


class _Shortage(NamedTuple):
    """The pass in which a rank's memory ran out."""

    tokens: int
    rollouts: int
    cause: str


class _RanOut(Exception):
    def __init__(self, shortages: list[_Shortage]) -> None:
        self.shortages = shortages


class Passes:
    def __init__(self, scorer: TreeModel, backend: Backend, ranks: Ranks, purpose: str) -> None:
        self._scorer, self._backend, self._ranks, self._purpose = scorer, backend, ranks, purpose
        self.limit: int | None = None
        """In packed tokens, once a larger pass has run out of memory."""
        self.had_to_recompute = False

    def run(
        self,
        minibatch: Batch,
        plan: MinibatchPlan,
        work: Work[T],
        read: Callable[[list[T]], list[R]],
        trains: bool,
    ) -> list[R]:
        """Returns this rank's results, which `read` brings to the host."""
        while True:
            own = plan.within(self.limit, minibatch.trajectories)
            # All ranks run equally many: under ZeRO, one that sat out would hang.
            own = own + [FILLER] * (max(self._ranks.gather(len(own))) - len(own))
            try:
                return self._attempt([minibatch[each] for each in own], work, read, trains)
            except _RanOut as error:
                shortages = error.shortages
            self.abandon()
            gc.collect()  # the broken pass's tensors hang on its traceback
            self._make_room(shortages, plan.unit, trains)

    def abandon(self) -> None:
        """Drops what is left of passes that broke off."""
        self._backend.abandon()
        if self._scorer.routing:
            self._scorer.routing.forget()

    def _attempt(
        self,
        parts: Sequence[Batch],
        work: Work[T],
        read: Callable[[list[T]], list[R]],
        trains: bool,
    ) -> list[R]:
        collectives = self._backend.collectives
        current, is_alone = parts[0], collectives != "throughout"

        def watched(model: Callable[..., Any], part: Batch) -> tuple[torch.Tensor, T]:
            nonlocal current, is_alone
            current, is_alone = part, collectives != "throughout"
            found = work(model, part)
            if trains and collectives == "backward":
                # No rank begins a backward pass that another cannot join.
                self._raise_any(None)
                is_alone = False
            return found

        try:
            results, shortage = read(self._backend.run(parts, watched, trains)), None
        except Exception as error:
            if (cause := out_of_memory(error)) is None:
                raise
            rollouts = current.trajectories
            results, shortage = [], _Shortage(packed_size(rollouts), len(rollouts), cause)
            if not is_alone:
                # No smaller pass helps one rollout, which a few restarts will find and drop.
                kind = RollstreamError if len(rollouts) == 1 else RunFailed
                raise kind(self._among_others(shortage)) from error
        self._raise_any(shortage)
        return results

    def _raise_any(self, shortage: _Shortage | None) -> None:
        """Raises on all ranks if one ran out of memory. It meets the others at their next call."""
        if shortages := [each for each in self._ranks.gather(shortage) if each]:
            raise _RanOut(shortages)

    def _make_room(self, shortages: list[_Shortage], unit: int, trains: bool) -> None:
        if whole := [each for each in shortages if each.rollouts <= unit]:
            if not (trains and _plain_layers(self._scorer.model)):
                raise BadBatch(self._too_long(whole[0]), "out_of_memory")
            recompute_layers(self._scorer.model)
            self.had_to_recompute = True
        if sizes := [each.tokens for each in shortages if each.rollouts > unit]:
            self.limit = min(sizes) // 2

    def _among_others(self, shortage: _Shortage) -> str:
        return (
            f"rank {self._ranks.rank} ran out of memory in a pass of {shortage.tokens:,} tokens "
            f"through the {self._purpose} model, and cannot try again while the ranks exchange "
            "weights or gradients: resume with a lower train.micro_batch_tokens, or with "
            f"train.gradient_checkpointing=true ({shortage.cause})"
        )

    def _too_long(self, shortage: _Shortage) -> str:
        what = "one pair" if shortage.rollouts > 1 else "one rollout"
        return (
            f"{what} of {shortage.tokens:,} tokens does not fit in memory with the {self._purpose} "
            "model, even alone in a pass: shorten the rollouts (rollout.max_new_tokens), or give "
            f"the trainer room with {_MORE_ROOM} ({shortage.cause})"
        )


def shortage_metrics(of_models: Sequence[Passes]) -> dict[str, float]:
    """Metrics of how passes had to change. Empty unless memory has run out."""
    limits = [each.limit for each in of_models if each.limit is not None]
    metrics = {"pass_limit": float(min(limits))} if limits else {}
    return metrics | ({"recomputes": 1.0} if any(e.had_to_recompute for e in of_models) else {})


def shortage_notices(metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """What those metrics mean to the user, by their names."""
    if (limit := metrics.get("pass_limit")) is not None:
        text = (
            f"a pass ran out of memory, so passes now take at most {limit:,.0f} tokens. The "
            "gradient is the same. To start at that size, set train.micro_batch_tokens"
        )
        yield "pass_limit", text
    if "recomputes" in metrics:
        text = (
            "one rollout alone ran out of memory, so layers are now computed again in the backward "
            "pass. The gradient is the same. To start so, set train.gradient_checkpointing=true"
        )
        yield "recomputes", text


@contextmanager
def room_for(what: str) -> Iterator[None]:
    """Explains a lack of memory in work that no smaller pass would help."""
    try:
        yield
    except Exception as error:
        if (cause := out_of_memory(error)) is None:
            raise
        message = f"no memory is left for {what}: give the trainer room with {_MORE_ROOM} ({cause})"
        raise RunFailed(message) from error


def recompute_layers(model: torch.nn.Module) -> None:
    """Makes the backward pass compute each layer again, to save memory.

    transformers' own switch acts only in training mode, which would bring dropout with it.
    """
    if not (layers := _plain_layers(model)):
        raise InputError(f"{type(model).__name__} cannot take train.gradient_checkpointing")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _plain_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    layers = (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer))
    return [each for each in layers if getattr(each.forward, "func", None) is not _recomputed]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)
