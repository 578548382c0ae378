"""Checkpoints: each parameter's weight and optimizer state, whole, so any layout can load them.

They are safetensors in parts of a bounded size. DeepSpeed's own are pickles tied to one layout.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import PositiveFloat, ValidationError

from rollstream.schemas.base import Part
from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.records import TrainerState
from rollstream.store.tensors import read_tensors, write_tensors

_MANIFEST = "checkpoint.json"
_TRAINER_STATE = "samples.json"
_PART_BYTES = 2**29


class ParameterState(NamedTuple):
    tensors: dict[str, torch.Tensor]
    steps: int


class LossScale(Part):
    """The dynamic loss scale of a model that is trained in float16."""

    value: PositiveFloat
    updates: int = 0
    """Since it last changed."""


class _Shard(Part):
    checksum: str
    steps: dict[str, int]
    """By parameter. Its tensors are named `PARAMETER/KIND`."""


class _Manifest(Part):
    format: Literal[1] = 1
    parts: list[_Shard]
    loss_scales: dict[str, LossScale] = {}
    """By model."""


def write_checkpoint(
    folder: Path, states: Iterable[tuple[str, ParameterState]], loss_scales: Mapping[str, LossScale]
) -> None:
    parts: list[_Shard] = []
    for batch in _in_parts(states):
        tensors = {
            f"{name}/{kind}": tensor
            for name, state in batch.items()
            for kind, tensor in state.tensors.items()
        }
        checksum = write_tensors(folder / f"part-{len(parts)}", tensors)
        parts.append(_Shard(checksum=checksum, steps={n: s.steps for n, s in batch.items()}))
    _write_json(folder / _MANIFEST, _Manifest(parts=parts, loss_scales=dict(loss_scales)))


def read_checkpoint(folder: Path, names: Collection[str]) -> Iterator[tuple[str, ParameterState]]:
    with _opened(folder) as manifest:
        if {name for part in manifest.parts for name in part.steps} != set(names):
            raise RollstreamError("it is another model's")
        for number, part in enumerate(manifest.parts):
            stored = read_tensors(str(folder / f"part-{number}"), part.checksum)
            for name, steps in part.steps.items():
                keys = [key for key in stored if key.startswith(f"{name}/")]
                yield name, ParameterState({k.rpartition("/")[2]: stored[k] for k in keys}, steps)


def read_loss_scales(folder: Path) -> dict[str, LossScale]:
    with _opened(folder) as manifest:
        return manifest.loss_scales


def write_trainer_state(folder: Path, state: TrainerState) -> None:
    """Saves what the checkpoint was trained on, for when the log has lost that record."""
    _write_json(folder / _TRAINER_STATE, state)


def read_trainer_state(folder: Path) -> TrainerState | None:
    try:
        return TrainerState.model_validate_json((folder / _TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _write_json(file: Path, content: Part) -> None:
    try:
        file.write_text(content.model_dump_json(), "utf-8")
    except OSError as error:
        raise RollstreamError(f"cannot write a checkpoint to {file.parent}: {error}") from error


@contextmanager
def _opened(folder: Path) -> Iterator[_Manifest]:
    try:
        yield _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    except (OSError, RollstreamError, ValidationError) as error:
        cause = f"{_MANIFEST} is damaged" if isinstance(error, ValidationError) else error
        raise RunFailed(f"cannot read the checkpoint in {folder}: {cause}") from error


def _in_parts(states: Iterable[tuple[str, ParameterState]]) -> Iterator[dict[str, ParameterState]]:
    batch: dict[str, ParameterState] = {}
    size = 0
    for name, state in states:
        tensors = {kind: tensor.cpu().contiguous() for kind, tensor in state.tensors.items()}
        batch[name] = ParameterState(tensors, state.steps)
        size += sum(tensor.nbytes for tensor in tensors.values())
        if size >= _PART_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
