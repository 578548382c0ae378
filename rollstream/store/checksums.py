"""Checksums of tensors' names, types, shapes and bytes, whatever files they lie in.

A checksum is a digest of each tensor's digest, so ranks and threads can each hash their own
tensors. Runs of the first release name a serial one, of all the bytes in the order of the names.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from rollstream.store.layout import StoredTensor, opened_tensors, shards_in
from rollstream.store.threads import in_parallel

TREE, SERIAL = "xxh3-tree:", "xxh3-128:"
_HASHED_BYTES = 2**19
"""Read and hashed at a time. So few are still in the processor's cache after the read."""
_PARALLEL_FROM_BYTES = 2**24

Digests = dict[str, str]
"""By tensor."""
Content = tuple[str, str, Sequence[int], Iterable[memoryview]]
"""A tensor's name, its type as torch prints it, its shape and its bytes."""

_verified: deque[tuple[frozenset[tuple[int, ...]], str]] = deque(maxlen=4)


def digests_of(tensors: Iterable[Content]) -> Digests:
    return {each[0]: _hashed([each]) for each in tensors}


def combined(*parts: Digests) -> str:
    """The checksum of the tensors with these digests."""
    lines = sorted(f"{name} {digest}\n" for part in parts for name, digest in part.items())
    return TREE + xxhash.xxh3_128_hexdigest("".join(lines).encode())


def checksum_of(tensors: Iterable[Content], like: str = TREE) -> str:
    """Of tensors that come in the order of their names, by the scheme of the checksum `like`."""
    return SERIAL + _hashed(tensors) if like.startswith(SERIAL) else combined(digests_of(tensors))


def stored_digests(tensors: Mapping[str, StoredTensor]) -> Digests:
    contents = _contents(tensors)
    if sum(each.size for each in tensors.values()) < _PARALLEL_FROM_BYTES:
        return digests_of(contents)
    hashed = in_parallel(lambda each: _hashed([each]), contents)
    return dict(zip(sorted(tensors), hashed, strict=True))


def stored_checksum(tensors: Mapping[str, StoredTensor], like: str = TREE) -> str:
    """The same checksum as `tensors.checksum`, without torch and in bounded memory."""
    if like.startswith(SERIAL):
        return checksum_of(_contents(tensors), like)
    return combined(stored_digests(tensors))


def shard_digests(shard: Path) -> Digests:
    with opened_tensors([shard]) as tensors:
        return stored_digests(tensors)


def content_checksum(folder: Path, like: str = TREE) -> str:
    with opened_tensors(shards_in(folder)) as tensors:
        return stored_checksum(tensors, like)


def note_verified(shards: Iterable[Path], checksum: str) -> None:
    """Spares `has_checksum` the hashing of this process's private copy, until a file changes."""
    _verified.append((_identity(map(os.stat, shards)), checksum))


def has_checksum(tensors: Mapping[str, StoredTensor], checksum: str) -> bool:
    files = _identity(map(os.fstat, {each.descriptor for each in tensors.values()}))
    return (files, checksum) in list(_verified) or stored_checksum(tensors, checksum) == checksum


def _identity(files: Iterable[os.stat_result]) -> frozenset[tuple[int, ...]]:
    return frozenset((each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns) for each in files)


def _hashed(tensors: Iterable[Content]) -> str:
    digest = xxhash.xxh3_128()
    for name, dtype, shape, chunks in tensors:
        digest.update(f"{name} {dtype} {list(shape)}\n".encode())
        for chunk in chunks:
            digest.update(chunk)
    return digest.hexdigest()


def _contents(tensors: Mapping[str, StoredTensor]) -> list[Content]:
    return [(name, each.dtype, each.shape, _read(each)) for name, each in sorted(tensors.items())]


def _read(tensor: StoredTensor) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(_HASHED_BYTES, tensor.size)))
    for done in range(0, tensor.size, _HASHED_BYTES):
        tensor.read_into(chunk := buffer[: tensor.size - done], done)
        yield chunk
