"""A version's tensors on disk: safetensors, verified by a checksum of their content."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import RollstreamError, WeightsGone, WeightsUnreadable
from rollstream.store.disk import require_room

_FILE = "model.safetensors"


class TensorFile(Mapping[str, torch.Tensor]):
    """Reads a tensor each time it is asked for, so that no second model is ever in memory.

    The file stays open, and so stays readable after its version is deleted.
    """

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt", backend="pread")
        names = self._file.keys()
        self.shapes = {name: torch.Size(self._file.get_slice(name).get_shape()) for name in names}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        tensor: torch.Tensor = self._file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Covers names, types, shapes and bytes, and so does not depend on the file layout."""
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return f"xxh3-128:{digest.hexdigest()}"


def write_tensors(folder: Path, tensors: Mapping[str, torch.Tensor]) -> str:
    """Writes the tensors into a new folder and returns their checksum."""
    require_room(folder, sum(tensor.nbytes for tensor in tensors.values()))
    try:
        folder.mkdir(parents=True)
        save_file(dict(tensors), folder / _FILE, {"format": "pt", "rollstream": str(FORMAT)})
        inherit_permissions(folder / _FILE)
    except (OSError, SafetensorError) as error:
        raise RollstreamError(f"cannot write weights to {folder}: {error}") from error
    return checksum(tensors)


def inherit_permissions(file: Path) -> None:
    """safetensors ignores the umask, and makes files that only their owner can read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def read_tensors(uri: str, expected_checksum: str) -> TensorFile:
    path = Path(uri, _FILE)
    try:
        tensors = TensorFile(path)
        intact = checksum(tensors) == expected_checksum
    except (OSError, RuntimeError, SafetensorError) as error:
        if not path.exists():
            raise WeightsGone(f"the weights at {path} are missing") from error
        raise WeightsUnreadable(f"the weights at {path} are unreadable: {error}") from error
    if not intact:
        raise WeightsUnreadable(f"the weights at {path} do not match their published checksum")
    return tensors
