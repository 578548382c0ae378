"""A version's folder as plain bytes: Hugging Face safetensors, in one file or in shards."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import xxhash

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHUNK_BYTES = 2**23

_TORCH_NAMES = {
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


def open_shards(folder: Path, mode: str = "rb") -> Iterator[tuple[IO[bytes], dict[str, Any]]]:
    """Each shard, open where its data begins, with each tensor's type, shape and place."""
    for shard in shards_in(folder):
        with shard.open(mode) as file:
            header = dict(json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 10**8))))
            header.pop("__metadata__", None)
            yield file, header


def chunks(file: IO[bytes], size: int | None = None) -> Iterator[bytes]:
    """The next `size` bytes, or else the rest of the file."""
    size = os.path.getsize(file.name) - file.tell() if size is None else size
    for done in range(0, size, CHUNK_BYTES):
        yield file.read(min(CHUNK_BYTES, size - done))


def content_checksum(folder: Path) -> str:
    """The same checksum as `tensors.checksum`, without torch and in bounded memory."""
    places: dict[str, tuple[str, int, Any]] = {}
    for file, header in open_shards(folder):
        places |= {name: (file.name, file.tell(), entry) for name, entry in header.items()}
    digest = xxhash.xxh3_128()
    for name, (shard, data_offset, entry) in sorted(places.items()):
        digest.update(f"{name} torch.{_TORCH_NAMES[entry['dtype']]} {entry['shape']}\n".encode())
        start, end = entry["data_offsets"]
        with open(shard, "rb") as file:
            file.seek(data_offset + start)
            for chunk in chunks(file, end - start):
                digest.update(chunk)
    return f"xxh3-128:{digest.hexdigest()}"
