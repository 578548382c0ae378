"""A version's folder as plain bytes: Hugging Face safetensors, in one file or in shards."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from safetensors import SafetensorError

from rollstream.schemas.errors import WeightsGone, WeightsUnreadable

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHUNK_BYTES = 2**23

TORCH_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "BOOL": "bool",
}


def shards_in(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / Path(name).name for name in sorted(set(names))]


@contextmanager
def reading(folder: Path, paths: Sequence[Path]) -> Iterator[None]:
    """Raises any failure to read these files of a version as WeightsUnreadable."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError, ValueError, LookupError, TypeError) as error:
        if missing := [path for path in paths if not path.exists()]:
            raise WeightsGone(f"the weights at {missing[0]} are missing") from error
        place = paths[0] if len(paths) == 1 else folder
        raise WeightsUnreadable(f"the weights at {place} are unreadable: {error}") from error


def read_header(file: IO[bytes]) -> dict[str, Any]:
    """Each tensor's type, shape and place. The file is left where its data begins."""
    header = dict(json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 10**8))))
    header.pop("__metadata__", None)
    return header


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of the file."""
    for _ in range(file.tell(), os.path.getsize(file.name), CHUNK_BYTES):
        yield file.read(CHUNK_BYTES)


def chunks_of(tensors: Iterable[memoryview]) -> Iterator[bytes]:
    """The `chunks` of a file with these tensors' bytes."""
    waiting, room = list[memoryview](), CHUNK_BYTES
    for rest in tensors:
        while len(rest) >= room:
            yield b"".join([*waiting, rest[:room]])
            rest, waiting, room = rest[room:], [], CHUNK_BYTES
        waiting.append(rest)
        room -= len(rest)
    if room < CHUNK_BYTES:
        yield b"".join(waiting)


class StoredTensor(NamedTuple):
    """Where a tensor's bytes lie in an open file. Several threads may read at once."""

    descriptor: int
    start: int
    size: int
    dtype: str
    """As torch prints it."""
    shape: list[int]

    def read_into(self, target: memoryview, skip: int = 0) -> None:
        """Fills `target` with its bytes, but for the first `skip`."""
        done = 0
        while done < len(target):
            if not (count := os.preadv(self.descriptor, [target[done:]], self.start + skip + done)):
                raise ValueError("the file is cut short")
            done += count


def tensors_in(files: Iterable[IO[bytes]]) -> dict[str, StoredTensor]:
    """The tensors of safetensors files that were just opened, and must stay so."""
    tensors = {}
    for file in files:
        for name, entry in read_header(file).items():
            (start, end), kind = entry["data_offsets"], entry["dtype"]
            dtype = f"torch.{TORCH_NAMES.get(kind, kind)}"
            place = file.fileno(), file.tell() + start, end - start
            tensors[name] = StoredTensor(*place, dtype, entry["shape"])
    return tensors


@contextmanager
def opened_tensors(paths: Iterable[Path]) -> Iterator[dict[str, StoredTensor]]:
    with ExitStack() as stack:
        yield tensors_in([stack.enter_context(path.open("rb")) for path in paths])
