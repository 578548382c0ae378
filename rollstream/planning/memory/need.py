"""Bytes, by what they are for and by where they lie, and dividing a GPU's among its processes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

GB = 1e9
PROCESS = 0.8 * GB
"""Python with torch, transformers and DeepSpeed imported, before any model."""
DEVICE_CONTEXT = 1 * GB
"""What the driver and the libraries take on a device for each process. It is an allowance."""

Terms = dict[str, float]
# The masker has no use for more than its need, and some slack.
_MASKERS_FACTOR, _MASKERS_SLACK = 1.2, 1 * GB
_WAITING_FACTOR = 1.1
"""For the gaps in what a waiting process holds."""
_LEAST_PART = 1 * GB
"""Libraries' workspaces and the tuning of kernels take their memory however small the model is."""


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


@dataclass(frozen=True)
class Demand:
    """What one process asks of a GPU: in bytes, and without its context, which no share covers."""

    role: str
    need: float
    waiting: float | None = None
    """What it holds while another has the turn, if it takes turns."""
    stated: float | None = None
    """What the recipe reserves for it."""


def peak(demands: Sequence[Demand]) -> float:
    """The most that the processes hold together, with their contexts."""
    held = [each.need if each.waiting is None else each.waiting for each in demands]
    at_work = max(each.need - own for each, own in zip(demands, held, strict=True))
    return sum(held) + at_work + DEVICE_CONTEXT * len(demands)


def divide(demands: Sequence[Demand], memory: float) -> list[float]:
    """What each may use: what is stated, or else a part of the rest in proportion to its need."""
    reserved = [replace(each, need=max(each.need, each.stated or 0)) for each in demands]
    least = min(_LEAST_PART, (memory - peak(reserved)) / len(demands))
    demands = [replace(each, need=max(each.need, least)) for each in demands]
    room = memory - DEVICE_CONTEXT * len(demands)
    given = {number: each.stated for number, each in enumerate(demands) if each.stated is not None}
    in_turns = {number: each for number, each in enumerate(demands) if each.waiting is not None}
    waiting = {number: each.waiting or 0 for number, each in in_turns.items()}
    always = [number for number in range(len(demands)) if number not in in_turns]

    def factor() -> float:
        """By which the needs that are still open can grow."""
        fixed = sum(given[number] for number in always if number in given)
        wanted = sum(demands[number].need for number in always if number not in given)
        factors = [(room - fixed) / wanted] if wanted else []
        for number, each in in_turns.items():
            others = sum(waiting.values()) - waiting[number]
            if number not in given:
                factors.append((room - fixed) / (wanted + others + each.need))
            elif wanted:
                factors.append((room - fixed - given[number]) / (wanted + others))
        return max(min(factors, default=1), 0)

    for number in always:
        if demands[number].role == "masker" and number not in given:
            need = demands[number].need
            given[number] = min(factor() * need, _MASKERS_FACTOR * need + _MASKERS_SLACK)
    growth = factor()
    given = {number: growth * demands[number].need for number in always} | given
    left = room - sum(given[number] for number in always)
    for number in in_turns:
        others = min(growth, _WAITING_FACTOR) * (sum(waiting.values()) - waiting[number])
        given.setdefault(number, max(left - others, 0))
    return [given[number] for number in range(len(demands))]
