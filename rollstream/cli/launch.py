"""Which processes a run has on one machine, and their environments."""

import os
import sys
from dataclasses import dataclass

from rollstream.log.embedded import LOOPBACK, free_ports
from rollstream.schemas.recipe import Recipe

# glibc keeps freed memory, which spares every pass its page faults.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
_DEFAULTS = ALLOCATOR_SETTINGS | {
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Roles share the cores, so an idle thread must sleep and not spin.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Placement:
    role: str
    index: int
    env: dict[str, str]

    def command(self, *arguments: str) -> list[str]:
        # -P keeps the working folder's files from shadowing the modules that we import.
        return [sys.executable, "-P", "-m", "rollstream", "run", self.role, *arguments]


def process_counts(recipe: Recipe) -> dict[str, int]:
    producers = {"dispatcher": 1, "rollout": recipe.rollout.workers} if recipe.data.train else {}
    return producers | {"grouper": 1, "masker": 1, "trainer": recipe.train.ranks}


def place(role: str, recipe: Recipe) -> list[Placement]:
    count = process_counts(recipe)[role]
    # The masker has the least to do. Beside busy roles, more threads only wait for each other.
    shares = 2 if role == "masker" and recipe.staleness.run_ahead else count
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // shares))} if shares > 1 else {}
    env = _DEFAULTS | threads | dict(os.environ)
    if role != "trainer" or count == 1:
        return [Placement(role, index, env) for index in range(count)]
    env |= {"WORLD_SIZE": str(count), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(*free_ports(1))}
    return [
        Placement(role, rank, env | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
