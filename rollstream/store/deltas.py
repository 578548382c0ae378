"""Lossless deltas between two versions of one layout. They see bits, and never numbers.

After the stamp comes one block for each chunk of each shard's data: its length, and a zstandard
frame with the gaps between the 16-bit words that differ, and their differences.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from rollstream.store.layout import chunks, open_shards

_STAMP = b"rollstream delta 1\n"
_GAP, _WORD = np.dtype("<u4"), np.dtype("<u2")
# Above this share of the full size, a delta saves too little to be worth a longer chain.
_WORTHWHILE = 0.5
_JUDGED_AFTER_BYTES = 2**26
_END_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


def write_delta(base: Path, new: Path, target: Path, worthwhile: float = _WORTHWHILE) -> bool:
    """Writes the delta. False, with no file, if the layouts differ or it would be too large."""
    if _headers(base) != _headers(new):
        return False
    compressor, seen = zstandard.ZstdCompressor(level=1), 0
    with target.open("wb") as file:
        file.write(_STAMP)
        for before, after in zip(_data(base), _data(new), strict=True):
            old, words = _words(before), _words(after)
            changed = np.flatnonzero(old != words)
            gaps = np.diff(changed, prepend=0).astype(_GAP)
            planes = [*_planes(gaps), *_planes(words[changed] - old[changed])]
            # Each plane has statistics of its own, and so gets a block of its own.
            packer = compressor.compressobj(size=sum(map(len, planes)))
            blocks = (packer.compress(each) + packer.flush(_END_BLOCK) for each in planes)
            frame = b"".join(blocks) + packer.flush()
            file.write(len(frame).to_bytes(4, "little") + frame)
            seen += len(after)
            if seen >= _JUDGED_AFTER_BYTES and file.tell() > worthwhile * seen:
                break
        small = file.tell() <= worthwhile * max(seen, 1)
    if not small:
        target.unlink()
    return small


def apply_delta(delta: Path, folder: Path) -> None:
    """Patches the folder in place. Some misfits raise ValueError; the checksum shows the rest."""
    with delta.open("rb") as blocks:
        if blocks.read(len(_STAMP)) != _STAMP:
            raise ValueError("it is no delta of format 1")
        for file, _ in open_shards(folder, "rb+"):
            for chunk in chunks(file):
                frame = blocks.read(int.from_bytes(blocks.read(4), "little"))
                file.seek(-len(chunk), 1)
                file.write(_patched(chunk, frame))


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


def _headers(folder: Path) -> dict[str, dict[str, Any]]:
    return {Path(file.name).name: header for file, header in open_shards(folder)}


def _data(folder: Path) -> Iterator[bytes]:
    return (chunk for file, _ in open_shards(folder) for chunk in chunks(file))
