"""The trainer's processes: how they find each other, and the little that they say."""

import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, HashStore, Store, TCPStore

from rollstream.model.accelerator import talk_over
from rollstream.model.device import pick_device
from rollstream.schemas.addresses import RENDEZVOUS_VARIABLE, is_loopback
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.store.disk import make_private

T = TypeVar("T")

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# The next batch may be days away. A rank that dies closes its sockets, which ends the wait.
_IDLE_TIMEOUT = timedelta(days=365)


def own_device(setting: str) -> torch.device:
    """This rank's device, under that `model.device`."""
    return pick_device(setting, _local_rank())


def _local_rank() -> int:
    return int(os.getenv("LOCAL_RANK", "0"))


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. All of them make the same calls in the same order."""

    rank: int
    size: int
    device: torch.device
    _messages: dist.ProcessGroup
    """A group on the CPU, so that a waiting rank neither spins nor trips a device's watchdog."""
    _background: dist.ProcessGroup
    """Another, for the thread that stores files while the ranks train."""

    @classmethod
    def join(cls, device_setting: str) -> Self:
        """Joins the ranks that the environment names. Call it before DeepSpeed is imported."""
        rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        device = own_device(device_setting)

        # Until it is told a number, MKL may use fewer threads, and so add in another order.
        torch.set_num_threads(torch.get_num_threads())
        # DeepSpeed takes its kind of device from the first, on import, and the index from the last.
        os.environ["DS_ACCELERATOR"] = device.type
        os.environ["LOCAL_RANK"] = str(_local_rank() if device.index is None else device.index)
        import deepspeed

        # With no op listed, DeepSpeed neither probes compilers nor builds its shared-memory op.
        deepspeed.ops.__compatible_ops__ = {}
        accelerator = deepspeed.get_accelerator()
        assert accelerator.device_name() == device.type, "DeepSpeed was imported too early"
        # It refuses float16 where that is slow, as on most CPUs. torch computes it anywhere.
        accelerator.is_fp16_supported = lambda: True
        accelerator.set_device(device.index or 0)
        backend = accelerator.communication_backend_name()
        store = _rendezvous(rank, size, device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        messages = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        assert isinstance(messages, dist.ProcessGroup)
        background = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT) if size > 1 else messages
        assert isinstance(background, dist.ProcessGroup)
        return cls(rank, size, device, messages, background)

    def in_background(self) -> Self:
        """The same ranks for one other thread, whose calls have an order of their own."""
        return replace(self, _messages=self._background)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            with _peers_alive():
                dist.broadcast_object_list(box, src=0, group=self._messages)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with _peers_alive():
                dist.all_gather_object(values, value, group=self._messages)
        return values

    def exchange(
        self,
        sends: Mapping[int, Sequence[torch.Tensor]],
        receives: Mapping[int, Sequence[torch.Tensor]],
    ) -> None:
        """Sends and fills contiguous CPU tensors, by rank. Both ends list them in one order."""
        with _peers_alive():
            started = [
                start(tensor.view(-1).view(torch.uint8), rank, self._messages, tag)
                for start, tensors in ((dist.irecv, receives), (dist.isend, sends))
                for rank, own in tensors.items()
                for tag, tensor in enumerate(own)
            ]
            for work in filter(None, started):
                work.wait()

    def wait_for_all(self) -> None:
        """A barrier for after anything slow: in a device's collective the others would time out."""
        if self.size > 1:
            with _peers_alive():
                dist.all_reduce(torch.zeros(1), group=self._messages)

    def leave(self) -> None:
        dist.destroy_process_group()


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RollstreamError(f"another trainer rank has stopped: {error}") from error


def _rendezvous(rank: int, size: int, device: torch.device) -> Store:
    """Opens the store through which the ranks exchange their addresses."""
    host = os.getenv("MASTER_ADDR", "localhost")
    host = "127.0.0.1" if host == "localhost" else host
    file = os.getenv(RENDEZVOUS_VARIABLE)
    local = size == 1 or bool(file) or is_loopback(host)
    if local:
        talk_over("lo0" if sys.platform == "darwin" else "lo", device.type)
    if size == 1:
        return HashStore()
    if file:
        return _file_store(Path(file), rank, size)

    if "MASTER_PORT" not in os.environ:
        raise InputError(f"WORLD_SIZE is {size}, so MASTER_PORT must name the port of rank 0")
    port = int(os.environ["MASTER_PORT"])
    try:
        # Left to itself, torch listens on every interface, whatever the host.
        listener = _listen(host, port) if local and rank == 0 else None
        return TCPStore(
            host, port, size, rank == 0, timeout=_RENDEZVOUS_TIMEOUT, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise RollstreamError(f"the ranks cannot meet at {host}:{port}: {error}") from error


def _file_store(file: Path, rank: int, size: int) -> Store:
    """A store that needs no port, and that no other user can open, in a folder of such files."""
    try:
        make_private(file.parent)
        for earlier in set(file.parent.iterdir()) - {file} if rank == 0 else ():
            earlier.unlink(missing_ok=True)
        store = FileStore(str(file), size)
    except (OSError, dist.DistError) as error:
        raise RollstreamError(f"the ranks cannot meet at {file}: {error}") from error
    store.set_timeout(_RENDEZVOUS_TIMEOUT)
    return store


def _listen(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family).detach()
