"""Archives cut into parts that can travel one at a time.

A part is its own SHA-256 sum on a line, a label in JSON on the next, and a piece of a tar file.
"""

import hashlib
import io
import json
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bundle import BundleError

PIECE_BYTES = 58_000_000


@dataclass(frozen=True)
class Part:
    path: Path
    archive: str
    number: int
    count: int
    digest: str
    """Of the whole archive."""

    @classmethod
    def read(cls, path: Path) -> "Part":
        with path.open("rb") as file:
            stated, start = file.readline(100).strip(), file.tell()
            if hashlib.file_digest(file, "sha256").hexdigest().encode() != stated:
                raise BundleError(f"{path} is damaged or cut short: copy it again")
            file.seek(start)
            return cls(path, **json.loads(file.readline()))

    def piece(self) -> bytes:
        return self.path.read_bytes().split(b"\n", 2)[2]


def write_parts(
    folder: Path, archive: str, files: Mapping[str, Path], piece_bytes: int = PIECE_BYTES
) -> list[Path]:
    """`files` are by their names in the archive. The same files always give the same parts."""
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w") as tar:
        for name, path in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                tar.addfile(entry, file)
    data = whole.getvalue()
    starts, digest = range(0, len(data), piece_bytes), hashlib.sha256(data).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob(_name(archive, "*")):
        earlier.unlink()
    paths = []
    for number, start in enumerate(starts, 1):
        label = {"archive": archive, "number": number, "count": len(starts), "digest": digest}
        body = json.dumps(label).encode() + b"\n" + data[start : start + piece_bytes]
        paths.append(folder / _name(archive, number))
        paths[-1].write_bytes(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)
    return paths


def put_aside(arrivals: Path, kept: Path) -> None:
    """Copies every sound part, and then raises for the others, which replace nothing."""
    kept.mkdir(parents=True, exist_ok=True)
    faults = []
    for path in sorted(arrivals.glob("*.part")):
        try:
            part = Part.read(path)
        except BundleError as error:
            faults.append(str(error))
        else:
            copy = Path(shutil.copyfile(path, kept / "arriving"))
            copy.replace(kept / _name(part.archive, part.number))
    if faults:
        raise BundleError("\n".join(faults))


def archives_in(folder: Path) -> list[str]:
    return sorted({path.stem.rpartition("-")[0] for path in folder.glob("*.part")})


def whole_archive(folder: Path, archive: str) -> list[Part]:
    """Its parts in order. Raises if one is missing, damaged or from another bundle."""
    found = {part.number: part for part in map(Part.read, folder.glob(_name(archive, "*")))}
    if not found:
        raise BundleError(f"{_name(archive, 1)} has not arrived: `make gpu-bundle` writes it")
    first = found[min(found)]
    numbers = range(1, first.count + 1)
    if missing := [_name(archive, number) for number in numbers if number not in found]:
        raise BundleError(f"{archive} has {first.count} parts, and lacks {', '.join(missing)}")
    if others := [found[n].path.name for n in numbers if found[n].digest != first.digest]:
        raise BundleError(
            f"{first.path.name} and {', '.join(others)} are from different runs of "
            "`make gpu-bundle`: copy those of the last run again"
        )
    return [found[number] for number in numbers]


def unpack(parts: list[Part], folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(b"".join(part.piece() for part in parts))) as tar:
        tar.extractall(folder, filter="data")


def _name(archive: str, number: int | str) -> str:
    return f"{archive}-{number}.part"
