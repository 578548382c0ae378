"""Which processes a run has on one machine, and their environments."""

import os
import sys
from dataclasses import dataclass

from rollstream.log.embedded import LOOPBACK, free_ports
from rollstream.producers.gateway.keys import ADMIN_KEY_VARIABLE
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
    has_workers = recipe.data.train and not (recipe.agent and recipe.agent.remote)
    counts = {
        "dispatcher": int(recipe.data.train is not None),
        "rollout": recipe.rollout.workers if has_workers else 0,
        "gateway": int(recipe.gateway is not None),
        "grouper": 1,
        "masker": 1,
        "trainer": recipe.train.ranks,
        "evaluator": int(recipe.data.eval is not None),
    }
    return {role: count for role, count in counts.items() if count}


def place(role: str, recipe: Recipe) -> list[Placement]:
    count = process_counts(recipe)[role]
    # The masker has the least to do. Beside busy roles, more threads only wait for each other.
    shares = 2 if role == "masker" and recipe.staleness.run_ahead else count
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // shares))} if shares > 1 else {}
    env = _DEFAULTS | threads | dict(os.environ)
    env.pop(ADMIN_KEY_VARIABLE, None)  # `up` has stored the one that holds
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
