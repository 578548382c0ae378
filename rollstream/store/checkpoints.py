"""Checkpoints: each parameter's weight and optimizer state, in a form that any layout can load.

Each rank writes what it holds, as safetensors in parts of a bounded size. A tensor is named
`PARAMETER/KIND`, and a block of one `PARAMETER/KIND@ROW,COLUMN`, by where it begins. Format 1 has
only whole tensors. DeepSpeed's own checkpoints are pickles tied to one layout, and torch's
distributed checkpoint pickles its metadata.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError

from rollstream.schemas.base import Count, Part
from rollstream.schemas.errors import RollstreamError, RunFailed, WeightsUnreadable
from rollstream.schemas.records import Checkpoint, TrainerState
from rollstream.store.layout import SINGLE_FILE, reading
from rollstream.store.peers import Peers, on_each, on_first, require_room_for_all
from rollstream.store.run_files import RunFiles, Sizes
from rollstream.store.tensors import TensorFile, checksum, in_batches, write_shard

_MANIFEST = "checkpoint.json"
_TRAINER_STATE = "samples.json"
_PART_BYTES = 2**29


class CheckpointUnreadable(RunFailed):
    """A checkpoint's files are missing or damaged, or are another model's."""


class Block(NamedTuple):
    """Names a block of a parameter's weight, or of one of its moments."""

    parameter: str
    kind: str
    start: tuple[int, ...] = ()
    """Empty if it is the whole."""

    def __str__(self) -> str:
        return f"{self.parameter}/{self.kind}@{','.join(map(str, self.start))}".removesuffix("@")

    @classmethod
    def parse(cls, name: str) -> "Block":
        parameter, _, rest = name.rpartition("/")
        kind, _, start = rest.partition("@")
        return cls(parameter, kind, tuple(map(int, start.split(","))) if start else ())


class LossScale(Part):
    """The dynamic loss scale of a model that is trained in float16."""

    value: PositiveFloat
    updates: int = 0
    """Since it last changed."""


class CheckpointShare(NamedTuple):
    """What one rank saves."""

    blocks: Mapping[Block, torch.Tensor]
    steps: Mapping[str, int]
    """By parameter."""
    loss_scales: dict[str, LossScale]


class _Shard(Part):
    checksum: str
    steps: dict[str, int]
    """By parameter."""
    rank: Count = 0
    """That wrote it."""


class CheckpointManifest(Part):
    format: Literal[1, 2] = 2
    ranks: PositiveInt = 1
    parts: list[_Shard]
    loss_scales: dict[str, LossScale] = {}
    """By model."""

    @property
    def steps(self) -> dict[str, int]:
        return {name: steps for part in self.parts for name, steps in part.steps.items()}

    def to_read(self, ranks: int) -> list[list[int]]:
        """By rank, the numbers of its parts. Under the same layout, it needs only those itself."""
        numbers: list[list[int]] = [[] for _ in range(ranks)]
        for number, part in enumerate(self.parts):
            numbers[(part.rank if ranks == self.ranks else number) % ranks].append(number)
        return numbers


def write_checkpoint(
    files: RunFiles, uri: str, share: CheckpointShare, state: TrainerState | None, peers: Peers
) -> list[Sizes]:
    """Writes this rank's share to the draft of `uri`, and returns every rank's files.

    `state` is what the checkpoint was trained on, for when the log has lost that record.
    """
    folder = files.draft(uri)
    batches = in_batches({str(block): each for block, each in share.blocks.items()}, _PART_BYTES)
    size = sum(each.nbytes for each in share.blocks.values())
    require_room_for_all(peers, folder, size, is_shared=not files.in_store)
    first = sum(peers.gather(len(batches))[: peers.rank])
    own = [f"part-{first + number}/{SINGLE_FILE}" for number in range(len(batches))]

    def write_part(name: str, batch: Mapping[str, torch.Tensor]) -> _Shard:
        tensors = {key: tensor.cpu().contiguous() for key, tensor in batch.items()}
        with _writing(folder):
            (folder / name).parent.mkdir(parents=True)
            write_shard(folder / name, tensors)
        steps = {each.parameter: share.steps[each.parameter] for each in map(Block.parse, batch)}
        return _Shard(checksum=checksum(tensors), steps=steps, rank=peers.rank)

    written = on_each(peers, lambda: list(map(write_part, own, batches)))

    def finish() -> Sizes:
        parts = [part for each in written for part in each]
        manifest = CheckpointManifest(ranks=peers.size, parts=parts, loss_scales=share.loss_scales)
        with _writing(folder):
            for name, content in ((_TRAINER_STATE, state), (_MANIFEST, manifest)):
                if content and peers.rank == 0:
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_text(content.model_dump_json(), "utf-8")
                    own.append(name)
            return {name: (folder / name).stat().st_size for name in own}

    return on_each(peers, finish)


def read_manifest(
    files: RunFiles, checkpoint: Checkpoint, parameters: Collection[str], peers: Peers
) -> CheckpointManifest:
    def read() -> CheckpointManifest:
        try:
            manifest = CheckpointManifest.model_validate_json(files.read(checkpoint, _MANIFEST))
        except OSError as error:
            raise unreadable(checkpoint, error) from error
        except ValidationError as error:
            raise unreadable(checkpoint, f"{_MANIFEST} is damaged") from error
        if manifest.steps.keys() != set(parameters):
            raise unreadable(checkpoint, "it is another model's")
        return manifest

    return on_first(peers, read)


def read_part(
    files: RunFiles, checkpoint: Checkpoint, manifest: CheckpointManifest, number: int
) -> dict[Block, torch.Tensor]:
    """Fetches a part, reads it into memory and verifies it there."""
    expected = manifest.parts[number].checksum
    with files.fetching_part(checkpoint, f"part-{number}") as folder:
        try:
            with reading(folder, paths := [folder / SINGLE_FILE]):
                tensors = dict(TensorFile(paths))
        except WeightsUnreadable as error:
            raise unreadable(checkpoint, error) from error
    if checksum(tensors, expected) != expected:
        raise unreadable(checkpoint, f"part-{number} does not match its checksum")
    return {Block.parse(name): tensor for name, tensor in tensors.items()}


def read_trainer_state(files: RunFiles, checkpoint: Checkpoint) -> TrainerState | None:
    try:
        return TrainerState.model_validate_json(files.read(checkpoint, _TRAINER_STATE))
    except (FileNotFoundError, ValidationError):
        return None


def unreadable(checkpoint: Checkpoint, cause: object) -> CheckpointUnreadable:
    return CheckpointUnreadable(f"cannot read the checkpoint in {checkpoint.uri}: {cause}")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RollstreamError(f"cannot write a checkpoint to {folder}: {error}") from error
