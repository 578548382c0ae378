"""Lossless deltas between two versions of one layout. They see bits, and never numbers.

After the stamp comes one block for each chunk of a shard's data: its length, and a zstandard
frame with the gaps between the 16-bit words that differ, and their differences. Each shard has a
delta of its own. The first release wrote one for all of a version's shards, in turn.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from rollstream.store.layout import chunks, chunks_of, read_header

_STAMP = b"rollstream delta 1\n"
_GAP, _WORD = np.dtype("<u4"), np.dtype("<u2")
# Above this share of the full size, a delta saves too little to be worth a longer chain.
_WORTHWHILE = 0.5
_JUDGED_AFTER_BYTES = 2**26
_END_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


def delta_of(shard: Path) -> Path:
    return shard.with_suffix(".delta")


def write_deltas(
    base: Path,
    new: Path,
    shards: Mapping[str, Mapping[str, memoryview]],
    worthwhile: float = _WORTHWHILE,
) -> bool:
    """Writes a delta beside each of these shards in `new`, whose tensors' bytes are given.

    False, with no file, if the layouts differ or the deltas would be too large.
    """
    compressor, seen, size = zstandard.ZstdCompressor(level=1), 0, 0

    def write(name: str) -> bool:
        nonlocal seen, size
        with (base / name).open("rb") as old, (new / name).open("rb") as written:
            if (header := read_header(old)) != read_header(written):
                return False
            in_order = sorted(header, key=lambda tensor: header[tensor]["data_offsets"])
            data = chunks_of(shards[name][tensor] for tensor in in_order)
            with delta_of(new / name).open("wb") as file:
                size += file.write(_STAMP)
                for before, after in zip(chunks(old), data, strict=True):
                    size += file.write(_block(compressor, before, after))
                    seen += len(after)
                    if seen >= _JUDGED_AFTER_BYTES and size > worthwhile * seen:
                        return False
        return True

    has_base = all((base / name).exists() for name in shards)
    if has_base and all(map(write, shards)) and size <= worthwhile * max(seen, 1):
        return True
    for name in shards:
        delta_of(new / name).unlink(missing_ok=True)
    return False


def apply_delta(delta: Path, shards: Sequence[Path]) -> None:
    """Patches the shards in place. Some misfits raise ValueError; the checksum shows the rest."""
    with delta.open("rb") as blocks:
        if blocks.read(len(_STAMP)) != _STAMP:
            raise ValueError("it is no delta of format 1")
        for shard in shards:
            with shard.open("rb+") as file:
                read_header(file)
                for chunk in chunks(file):
                    frame = blocks.read(int.from_bytes(blocks.read(4), "little"))
                    file.seek(-len(chunk), 1)
                    file.write(_patched(chunk, frame))


def _block(compressor: zstandard.ZstdCompressor, before: bytes, after: bytes) -> bytes:
    old, words = _words(before), _words(after)
    changed = np.flatnonzero(old != words)
    gaps = np.diff(changed, prepend=0).astype(_GAP)
    planes = [*_planes(gaps), *_planes(words[changed] - old[changed])]
    # Each plane has statistics of its own, and so gets a block of its own.
    packer = compressor.compressobj(size=sum(map(len, planes)))
    blocks = (packer.compress(each) + packer.flush(_END_BLOCK) for each in planes)
    frame = b"".join(blocks) + packer.flush()
    return len(frame).to_bytes(4, "little") + frame


def _patched(chunk: bytes, frame: bytes) -> memoryview:
    words = _words(chunk).copy()
    try:
        planes = np.frombuffer(zstandard.decompress(frame), np.uint8)
        planes = planes.reshape(_GAP.itemsize + _WORD.itemsize, -1)
        gaps, differences = (part.T.copy() for part in np.split(planes, [_GAP.itemsize]))
        words[np.cumsum(gaps.ravel().view(_GAP))] += differences.ravel().view(_WORD)
    except (zstandard.ZstdError, IndexError) as error:
        raise ValueError(str(error)) from error
    return words.view(np.uint8)[: len(chunk)].data


def _words(chunk: bytes) -> NDArray[np.uint16]:
    return np.frombuffer(chunk + b"\0" * (len(chunk) % 2), _WORD)


def _planes(numbers: NDArray[Any]) -> list[bytes]:
    """All the first bytes, then all the second bytes, and so on."""
    return [plane.tobytes() for plane in numbers.view(np.uint8).reshape(-1, numbers.itemsize).T]
