"""Each role's memory beside its device's, for `check`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rollstream.cli.hosts.gpus import Process, Seat, holds_a_model
from rollstream.cli.memory.advice import advise
from rollstream.cli.memory.need import GB, Need, Terms, gigabytes
from rollstream.cli.memory.roles import Roles, Site
from rollstream.cli.running.launch import process_counts
from rollstream.model.device import memory_of, pick_device
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

_WORTH_NAMING = 0.05 * GB


@dataclass(frozen=True)
class Machine:
    """The one that `check` runs on."""

    memory: float
    gpu_memory: float | None = None
    """Of its first accelerator, if models would run on one."""

    @classmethod
    def here(cls, recipe: Recipe) -> "Machine":
        memory, gpu_memory = psutil.virtual_memory().total, None
        with suppress(InputError):  # a scheduler's nodes may have a device that this one lacks
            if (device := pick_device(recipe.model.device)).type != "cpu":
                gpu_memory = memory_of(device)
        return cls(memory, gpu_memory)


@dataclass(frozen=True)
class Planned:
    """One process of a role."""

    site: Site
    need: Need
    is_here: bool
    share: float
    """The part of its device that it is held to."""

    @property
    def size(self) -> float:
        return self.need.on_host if self.site.on_cpu else self.need.on_device


class MemoryPlan:
    def __init__(
        self, recipe: Recipe, length: int, machine: Machine, seats: Mapping[Process, Seat]
    ) -> None:
        """`length` is the longest rollout's. `seats` are the processes on this machine's GPUs."""
        self._recipe, self._machine, self._seats = recipe, machine, seats
        self._roles = Roles(recipe, length)
        self._counts = {r: n for r, n in process_counts(recipe).items() if holds_a_model(r, recipe)}
        self.planned = {role: self._plan(role) for role in self._counts}

    def lines(self) -> Iterator[str]:
        if self._recipe.gpus.memory_gb and not any(e.is_here for e in self.planned.values()):
            yield "on GPUs of the size in gpus.memory_gb, and not on this machine"
        for role, each in self.planned.items():
            need, memory = each.need, each.site.memory
            if each.site.on_cpu:
                where = f"on the CPU ({_listed(need.host)})"
            else:
                where = f"of a GPU's {gigabytes(memory)}" if memory else "on a GPU"
                where += f" ({_listed(need.device)}), and {gigabytes(need.on_host)} on its host"
            name = f"{self._counts[role]} x {role}" if self._counts[role] > 1 else role
            yield f"{name}: {gigabytes(each.size)} {where}"
        if total := self._on_this_host():
            yield f"on this host: {gigabytes(total)} of {gigabytes(self._machine.memory)}"
        if any(not (each.site.memory or each.site.on_cpu) for each in self.planned.values()):
            yield "set gpus.memory_gb to learn whether that fits the nodes' GPUs"

    def warnings(self) -> Iterator[str]:
        too_large = set()
        for role, each in self.planned.items():
            room = each.share * (each.site.memory or 0)
            if room and not each.site.on_cpu and each.size > room:
                too_large.add(role)
                name = "SGLang" if role == "sglang" else f"the {role}"
                limit = f"gpus.{role} leaves it" if each.share < 1 else "a GPU has"
                yield (
                    f"{name} needs about {gigabytes(each.size)}, but {limit} "
                    f"{gigabytes(room)}: {self._advice(role, room)}"
                )
        yield from self._crowded_gpus(too_large)
        if (total := self._on_this_host()) > self._machine.memory:
            yield self._crowded_host(total)

    def _plan(self, role: str) -> Planned:
        recipe, machine = self._recipe, self._machine
        share, stated = getattr(recipe.gpus, role), recipe.gpus.memory_gb
        is_remote = recipe.scheduler.type != "local" and role != "gateway"
        # A stated size on a machine without a GPU plans for another machine.
        is_here = not is_remote and bool(machine.gpu_memory or not stated)
        if share == 0 or recipe.model.device == "cpu" or (is_here and not machine.gpu_memory):
            is_here = is_here or (recipe.model.device == "cpu" and not is_remote)
            site = Site(on_cpu=True, memory=machine.memory if is_here else None)
        else:
            site = Site(False, machine.gpu_memory if is_here else stated and stated * GB)
        if role == "sglang" and (seat := self._seats.get((role, 0))):
            share = seat.share  # it is held even to one that is not stated
        return Planned(site, self._roles.need(role, site), is_here, min(share or 1, 1))

    def _crowded_gpus(self, too_large: set[str]) -> Iterator[str]:
        guests: dict[str, list[str]] = defaultdict(list)
        for role, each in self.planned.items():
            for index in range(self._counts[role] * (each.is_here and not each.site.on_cpu)):
                seat = self._seats.get((role, index))
                for gpu in seat.gpus if seat else [self._recipe.model.device]:
                    guests[gpu].append(role)
        memory = self._machine.gpu_memory or 0
        for gpu, roles in guests.items():
            # SGLang fills its share, however little it needs.
            sizes = [
                self.planned[r].share * memory if r == "sglang" else self.planned[r].size
                for r in roles
            ]
            if len(roles) > 1 and sum(sizes) > memory and not too_large & set(roles):
                size, role = max(
                    zip(sizes, roles, strict=True), key=lambda e: (e[1] != "sglang", e)
                )
                yield (
                    f"{', '.join(roles)} need about {gigabytes(sum(sizes))} together on GPU {gpu}, "
                    f"which has {gigabytes(memory)}; for the {role}: "
                    f"{self._advice(role, memory - sum(sizes) + size)}"
                )

    def _crowded_host(self, total: float) -> str:
        sizes = self._by_role_on_this_host()
        role, memory = max(sizes, key=sizes.__getitem__), self._machine.memory
        text = f"the roles need about {gigabytes(total)} of this host's {gigabytes(memory)}"
        if not self.planned[role].site.on_cpu:
            return f"{text}, of which the {role} takes {gigabytes(sizes[role])}"
        return f"{text}; for the {role}: {self._advice(role, memory - total + sizes[role])}"

    def _advice(self, role: str, room: float) -> str:
        others = sum(size for r, size in self._by_role_on_this_host().items() if r != role)
        each = self.planned[role]
        host_room = max(self._machine.memory - others, 1) if each.is_here else None
        return advise(self._roles, role, each.site, room, host_room)

    def _by_role_on_this_host(self) -> dict[str, float]:
        counts = self._counts | {"trainer": self._recipe.train.ranks // self._recipe.train.nodes}
        return {
            r: counts[r] * each.need.on_host for r, each in self.planned.items() if each.is_here
        }

    def _on_this_host(self) -> float:
        return sum(self._by_role_on_this_host().values())


def _listed(terms: Terms) -> str:
    largest_first = sorted(terms.items(), key=lambda term: -term[1])
    return ", ".join(f"{name} {n / GB:,.1f}" for name, n in largest_first if n >= _WORTH_NAMING)
