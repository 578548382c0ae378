"""A version's tensors on disk: safetensors, verified by a checksum of their content."""

import json
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import RollstreamError, WeightsUnreadable
from rollstream.store.checksums import TREE, Content, Digests, checksum_of, digests_of, has_checksum
from rollstream.store.disk import require_room
from rollstream.store.layout import INDEX, SINGLE_FILE, TORCH_NAMES, reading, shards_in, tensors_in

_METADATA = {"format": "pt", "rollstream": str(FORMAT)}
_KINDS = {getattr(torch, name): kind for kind, name in TORCH_NAMES.items()}


class LazyTensors(Mapping[str, torch.Tensor]):
    """Tensors whose shapes are known, and each of which is made when it is asked for."""

    def __init__(
        self, shapes: Mapping[str, torch.Size], read: Callable[[str], torch.Tensor]
    ) -> None:
        self.shapes, self._read = shapes, read

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class TensorFile(LazyTensors):
    """Reads a tensor each time it is asked for, so that no second model is ever in memory.

    The files stay open, and so stay readable after their version is deleted.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        with ExitStack() as stack:
            opened = [stack.enter_context(path.open("rb")) for path in paths]
            files = [safe_open(path, "pt", backend="pread") for path in paths]  # which checks them
            self.stored = tensors_in(opened)
            weakref.finalize(self, stack.pop_all().close)
        file_of = {name: file for file in files for name in list(file.keys())}
        shapes = {n: torch.Size(file.get_slice(n).get_shape()) for n, file in file_of.items()}
        super().__init__(shapes, lambda name: file_of[name].get_tensor(name))

    def copy_to(self, name: str, target: torch.Tensor) -> None:
        """Like `target.copy_(self[name])`, with no tensor in between if the two are alike."""
        stored = self.stored[name]
        is_alike = (str(target.dtype), list(target.shape)) == (stored.dtype, stored.shape)
        if is_alike and target.is_cpu and target.is_contiguous():
            stored.read_into(bytes_of(target))
        else:
            target.copy_(self[name])


def checksum(tensors: Mapping[str, torch.Tensor], like: str = TREE) -> str:
    """A digest of names, types, shapes and bytes, by the scheme of the checksum `like`."""
    return checksum_of_stream(((name, tensors[name]) for name in sorted(tensors)), like)


def checksum_of_stream(tensors: Iterable[tuple[str, torch.Tensor]], like: str = TREE) -> str:
    """The `checksum` of tensors that come in the order of their names."""
    return checksum_of(map(_content, tensors), like)


def digests(tensors: Mapping[str, torch.Tensor]) -> Digests:
    return digests_of(map(_content, tensors.items()))


def write_tensors(
    folder: Path, tensors: Mapping[str, torch.Tensor], shard_bytes: float = math.inf
) -> str:
    """Writes the tensors into a new folder and returns their checksum."""
    with _new_folder(folder, tensors, shard_bytes) as shards:
        for file, shard in shards.items():
            write_shard(folder / file, shard)
    return checksum(tensors)


def write_shard(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    save_file(tensors, file, _METADATA)
    inherit_permissions(file)


def write_index(folder: Path, shards: Mapping[str, Iterable[str]], size: int) -> None:
    """Says which file has each tensor, if there are several."""
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index))


def write_stream(
    folder: Path,
    plan: Mapping[str, torch.Tensor],
    tensors: Iterator[tuple[str, torch.Tensor]],
    shard_bytes: float,
) -> str:
    """Like `write_tensors`, one tensor at a time. `plan` has their meta tensors, by name."""

    def written(shards: dict[str, dict[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shard in shards.items():
            with (folder / name).open("wb") as file:
                file.write(_header(shard))
                for planned, each in zip(shard.items(), tensors, strict=False):
                    # The checksum is of the tensors, and would pass a file with a wrong header.
                    if (found := _label(*each)) != _label(*planned):
                        raise RollstreamError(f"cannot write {found} as {_label(*planned)}")
                    file.write(bytes_of(each[1]))
                    yield each

    with _new_folder(folder, plan, shard_bytes) as shards:
        return checksum_of_stream(written(shards))


@contextmanager
def _new_folder(
    folder: Path, tensors: Mapping[str, torch.Tensor], shard_bytes: float
) -> Iterator[dict[str, dict[str, torch.Tensor]]]:
    require_room(folder, size := sum(tensor.nbytes for tensor in tensors.values()))
    batches = in_batches(tensors, shard_bytes) or [{}]
    shards = dict(zip(shard_names(len(batches)), batches, strict=True))
    with writing(folder):
        folder.mkdir(parents=True)
        yield shards
        write_index(folder, shards, size)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RollstreamError(f"cannot write weights to {folder}: {error}") from error


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """A safetensors header. The library's own writer wants all of a file's tensors in memory."""
    header: dict[str, object] = {"__metadata__": _METADATA}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        kind = _KINDS[tensor.dtype]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _label(name: str, tensor: torch.Tensor) -> str:
    return f"{name} {tensor.dtype} {list(tensor.shape)}"


def _content(named: tuple[str, torch.Tensor]) -> Content:
    name, tensor = named
    return name, str(tensor.dtype), tensor.shape, [bytes_of(tensor)]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def in_batches(tensors: Mapping[str, torch.Tensor], limit: float) -> list[dict[str, torch.Tensor]]:
    """Splits tensors into files of `limit` bytes. A larger one has a file to itself."""
    batches: list[dict[str, torch.Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        if not batches or size + tensor.nbytes > limit:
            batches.append({})
            size = 0
        batches[-1][name] = tensor
        size += tensor.nbytes
    return batches


def shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE_FILE]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def inherit_permissions(file: Path) -> None:
    """Gives a file its folder's permissions: safetensors lets only the owner read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def read_tensors(uri: str, expected_checksum: str) -> TensorFile:
    with reading(folder := Path(uri), [folder / INDEX]):
        paths = shards_in(folder)
    with reading(folder, paths):
        tensors = TensorFile(paths)
        intact = has_checksum(tensors.stored, expected_checksum)
    if not intact:
        place = paths[0] if len(paths) == 1 else folder
        raise WeightsUnreadable(f"the weights at {place} do not match their published checksum")
    return tensors
