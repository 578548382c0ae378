"""Bytes, by what they are for and by where they lie."""

from collections import defaultdict
from dataclasses import dataclass, field

GB = 1e9
PROCESS = 0.8 * GB
"""Python with torch, transformers and DeepSpeed imported, before any model."""
DEVICE_CONTEXT = 1 * GB
"""What the driver and the libraries take on a device for each process. It is an allowance."""

Terms = dict[str, float]


@dataclass(frozen=True)
class Need:
    """The memory of one process. On a CPU both parts lie in the same memory."""

    device: Terms = field(default_factory=dict)
    host: Terms = field(default_factory=dict)
    given_back: float = 0
    """How much of the device it gives back while it waits for its turn."""

    def __add__(self, other: "Need") -> "Need":
        device, host = _added(self.device, other.device), _added(self.host, other.host)
        return Need(device, host, self.given_back + other.given_back)

    @property
    def in_its_turn(self) -> "Need":
        """The same, held only while the process works."""
        return Need(self.device, self.host, self.on_device)

    @property
    def on_device(self) -> float:
        return sum(self.device.values())

    @property
    def on_host(self) -> float:
        return sum(self.host.values())

    def as_process(self, on_cpu: bool) -> "Need":
        """With a process's own cost, and on a CPU all of it under `host`."""
        if on_cpu:
            return Need(host=_added(self.device, self.host, {"process": PROCESS}))
        return self + Need({"context": DEVICE_CONTEXT}, {"process": PROCESS})


def gigabytes(size: float) -> str:
    return f"{size / GB:,.1f} GB"


def _added(*parts: Terms) -> Terms:
    total: Terms = defaultdict(float)
    for part in parts:
        for name, size in part.items():
            total[name] += size
    return dict(total)
