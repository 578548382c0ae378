"""Each role's memory beside its device's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rollstream.planning.gpus import GpuAssignment, Process, assign_gpus, can_take_turns, own_index
from rollstream.planning.memory.advice import advise
from rollstream.planning.memory.machine import Machine
from rollstream.planning.memory.need import (
    DEVICE_CONTEXT,
    GB,
    Demand,
    Need,
    Terms,
    divide,
    gigabytes,
    peak,
)
from rollstream.planning.memory.roles import DeviceSpec, RoleMemory
from rollstream.roles import engine_of, holds_a_model, local_roles, process_counts
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES

_WORTH_NAMING = 0.05 * GB
_SHARE_STEPS = 1000
_ELSEWHERE = " of the nodes"


@dataclass(frozen=True)
class PlannedProcess:
    """One process of a role."""

    device: DeviceSpec
    need: Need
    is_here: bool
    share: float
    """The part of its device that it is held to."""

    @property
    def size(self) -> float:
        return self.need.on_host if self.device.on_cpu else self.need.on_device

    @property
    def load(self) -> float:
        """Its need as a part of what it may use of a GPU. A share does not cover the context."""
        memory = self.device.memory or math.inf
        return (self.size - DEVICE_CONTEXT * (self.share < 1)) / (self.share * memory)


class MemoryPlan:
    def __init__(
        self,
        recipe: Recipe,
        length: int,
        machine: Machine,
        assignments: Mapping[Process, GpuAssignment],
        cached: int = 1,
    ) -> None:
        """`length` is the longest rollout's. `assignments` are of this machine's GPUs.

        On a GPU, an engine is to have room for the keys and values of `cached` rollouts.
        """
        self.recipe, self._machine, self._assignments = recipe, machine, assignments
        self._stated = recipe.as_stated.gpus.shares
        self.needs = RoleMemory(recipe, length, cached)
        self._counts = {r: n for r, n in process_counts(recipe).items() if holds_a_model(r, recipe)}
        self.planned = {role: self._plan(role) for role in self._counts}
        self.on_gpus = {role: each for role, each in self.planned.items() if not each.device.on_cpu}
        self.roles_by_gpu = self._roles_by_gpu()
        """For each GPU whose size is known, the roles of its processes."""

    def loads(self) -> dict[str, float]:
        """For each role and each GPU, the part of its memory that is needed. Up to 1 fits."""
        roles = {role: each.load for role, each in self.on_gpus.items()}
        return roles | {
            f"GPU {gpu}": self._peak(gpu) / self._room(gpu) for gpu in self.roles_by_gpu
        }

    def fair_shares(self) -> dict[str, float]:
        """A share for each role that shares a GPU and states none. Its processes all get it."""
        shares: dict[str, float] = {}
        for gpu, roles in self.roles_by_gpu.items():
            memory = self._memory(gpu)
            if len(roles) == 1 and self._room(gpu) == memory:
                continue
            for role, part in zip(roles, divide(self._demands(gpu), self._room(gpu)), strict=True):
                # An engine of the user's may size itself for the whole GPU, and fail under a cap.
                if self._stated[role] is None and ":" not in (engine_of(role, self.recipe) or ""):
                    steps = max(math.floor(part / memory * _SHARE_STEPS), 1)
                    shares[role] = min(steps / _SHARE_STEPS, shares.get(role, 1))
        return shares

    def lines(self) -> Iterator[str]:
        if self.recipe.gpus.memory_gb and not any(e.is_here for e in self.planned.values()):
            yield "on GPUs of the size in gpus.memory_gb, and not on this machine"
        for role, each in self.planned.items():
            need, memory = each.need, each.device.memory
            if each.device.on_cpu:
                where = f"on the CPU ({_listed(need.host)})"
            else:
                where = f"of a GPU's {gigabytes(memory)}" if memory else "on a GPU"
                where += f" ({_listed(need.device)}), and {gigabytes(need.on_host)} on its host"
            name = f"{self._counts[role]} x {role}" if self._counts[role] > 1 else role
            yield f"{name}: {gigabytes(each.size)} {where}"
        for gpu, roles in self.roles_by_gpu.items():
            if len(roles) > 1:
                used, room = self._peak(gpu), self._room(gpu)
                spare = f", which leaves {1 - used / room:.0%}" if used <= room else ""
                turns = sum(each.waiting is not None for each in self._demands(gpu)) > 1
                yield (
                    f"on GPU {gpu}: {gigabytes(used)} of {self._describe_room(gpu)} for "
                    f"{', '.join(roles)}{', taking turns' if turns else ''}{spare}"
                )
        if total := sum(self._by_role_on_this_host().values()):
            yield f"on this host: {gigabytes(total)} of {gigabytes(self._machine.memory)}"
        if any(not each.device.memory for each in self.on_gpus.values()):
            yield "set gpus.memory_gb to learn whether that fits the nodes' GPUs"

    def misfits(self) -> Iterator[str]:
        """What does not fit its GPU, each with advice."""
        named = set()
        for role, each in self.on_gpus.items():
            memory, stated = each.device.memory or math.inf, self._stated[role]
            if each.size > memory or (stated and each.load > 1):
                named.add(role)
                yield self._too_large(role, f"gpus.{role} leaves it", min(stated or 1, 1))
        for gpu, roles in self.roles_by_gpu.items():
            if self._peak(gpu) > self._room(gpu) and named.isdisjoint(roles):
                named.update(roles)
                yield self._crowded_gpu(gpu)
        for role, each in self.on_gpus.items():
            neighbours = {r for roles in self.roles_by_gpu.values() if role in roles for r in roles}
            if each.load > 1 and named.isdisjoint(neighbours):
                yield self._too_large(role, "the shares of the others leave it", each.share)

    def warnings(self) -> Iterator[str]:
        sizes, memory = self._by_role_on_this_host(), self._machine.memory
        if (total := sum(sizes.values())) > memory:
            role = max(sizes, key=sizes.__getitem__)
            text = f"the roles need about {gigabytes(total)} of this host's {gigabytes(memory)}"
            if self.planned[role].device.on_cpu:
                yield f"{text}; for the {role}: {self._advice(role, memory - total + sizes[role])}"
            else:
                yield f"{text}, of which the {role} takes {gigabytes(sizes[role])}"

    def _plan(self, role: str) -> PlannedProcess:
        recipe, machine = self.recipe, self._machine
        share, stated = recipe.gpus.shares[role], recipe.gpus.memory_gb
        is_remote = role not in local_roles(recipe)
        # A stated size on a machine without a GPU plans for another machine.
        is_elsewhere = stated and not machine.gpu_memory and recipe.scheduler.type == "local"
        is_here = not (is_remote or is_elsewhere)
        if share == 0 or recipe.model.device == "cpu" or (is_here and not machine.gpu_memory):
            is_here = is_here or (recipe.model.device == "cpu" and not is_remote)
            device = DeviceSpec(on_cpu=True, memory=machine.memory if is_here else None)
        else:
            memory = machine.gpu_memory if is_here else stated and stated * GB
            assignment = self._assignments.get((role, 0))
            device = DeviceSpec(
                False, memory, len(assignment.gpus) if assignment else max(int(share or 1), 1)
            )
        return PlannedProcess(device, self.needs.need(role, device), is_here, min(share or 1, 1))

    def _roles_by_gpu(self) -> dict[str, list[str]]:
        sized = {role: each for role, each in self.on_gpus.items() if each.device.memory}
        away = self._assign_elsewhere([role for role, each in sized.items() if not each.is_here])
        roles_by_gpu: dict[str, list[str]] = defaultdict(list)
        for role, each in sized.items():
            for index in range(self._counts[role]):
                if assignment := (self._assignments if each.is_here else away).get((role, index)):
                    gpus = assignment.gpus
                else:  # where nothing is placed, each process takes the first GPU that it may
                    named = own_index(self.recipe)
                    gpus = (str(index * (role == "trainer") if named is None else named),)
                is_remote = role not in local_roles(self.recipe)
                for gpu in gpus:
                    roles_by_gpu[gpu + _ELSEWHERE * is_remote].append(role)
        return dict(roles_by_gpu)

    def _assign_elsewhere(self, roles: list[str]) -> dict[Process, GpuAssignment]:
        """Assigns the GPUs that `gpus.count` describes, or as many as the processes can use."""
        recipe, scheduler = self.recipe, self.recipe.scheduler.type
        wanted = sum(self._counts[role] * self.planned[role].device.gpus for role in roles)
        count = (recipe.gpus.count if scheduler == "local" else None) or wanted
        gpus = list(map(str, range(count)))
        if scheduler != "slurm":
            return assign_gpus(recipe, gpus, roles)
        unused = iter(gpus)  # Slurm gives whole GPUs
        return {
            (role, index): GpuAssignment(
                tuple(next(unused) for _ in range(self.planned[role].device.gpus)), 1
            )
            for role in roles
            for index in range(self._counts[role])
        }

    def _demands(self, gpu: str) -> list[Demand]:
        recipe, roles, memory = self.recipe, self.roles_by_gpu[gpu], self._memory(gpu)
        turns = recipe.gpus.take_turns and "trainer" in roles

        def demand(role: str) -> Demand:
            need, stated = self.planned[role].need, self._stated[role]
            own = need.on_device - DEVICE_CONTEXT
            waiting = own - need.given_back if turns and can_take_turns(role, recipe) else None
            return Demand(role, own, waiting, stated and min(stated, 1) * memory)

        return list(map(demand, roles))

    def _peak(self, gpu: str) -> float:
        return peak(self._demands(gpu))

    def _memory(self, gpu: str) -> float:
        return self.planned[self.roles_by_gpu[gpu][0]].device.memory or math.inf

    def _room(self, gpu: str) -> float:
        is_here = self.planned[self.roles_by_gpu[gpu][0]].is_here
        return max(self._memory(gpu) - self._machine.gpu_taken.get(gpu, 0) * is_here, 1)

    def _describe_room(self, gpu: str) -> str:
        taken = self._memory(gpu) - self._room(gpu)
        others = f" (other programs hold {gigabytes(taken)} more)" if taken else ""
        return gigabytes(self._room(gpu)) + others

    def _too_large(self, role: str, limit: str, share: float) -> str:
        each = self.planned[role]
        name = self.recipe.servers.title if role in SERVER_ENGINES else f"the {role}"
        room, context = share * (each.device.memory or 0), DEVICE_CONTEXT * (share < 1)
        return (
            f"{name} needs about {gigabytes(each.size - context)}, but "
            f"{limit if share < 1 else 'a GPU has'} {gigabytes(room)}: "
            f"{self._advice(role, room + context)}"
        )

    def _crowded_gpu(self, gpu: str) -> str:
        roles, used = self.roles_by_gpu[gpu], self._peak(gpu)
        role = max(roles, key=lambda each: (each not in SERVER_ENGINES, self.planned[each].size))
        needs = "need about {} together" if len(roles) > 1 else "needs about {}"
        return (
            f"{', '.join(roles)} {needs.format(gigabytes(used))} on GPU {gpu}, which has "
            f"{self._describe_room(gpu)}; for the {role}: "
            f"{self._advice(role, self._room(gpu) - used + self.planned[role].size)}"
        )

    def _advice(self, role: str, room: float) -> str:
        others = sum(size for r, size in self._by_role_on_this_host().items() if r != role)
        each = self.planned[role]
        host_room = max(self._machine.memory - others, 1) if each.is_here else None
        return advise(self.needs, role, each.device, room, host_room)

    def _by_role_on_this_host(self) -> dict[str, float]:
        counts = self._counts | {"trainer": self.recipe.train.ranks // self.recipe.train.nodes}
        return {
            r: counts[r] * each.need.on_host for r, each in self.planned.items() if each.is_here
        }


def _listed(terms: Terms) -> str:
    largest_first = sorted(terms.items(), key=lambda term: -term[1])
    return ", ".join(f"{name} {n / GB:,.1f}" for name, n in largest_first if n >= _WORTH_NAMING)
