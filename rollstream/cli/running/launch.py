"""Which processes a run has on one machine, and their environments."""

import os
import secrets
import sys
from dataclasses import dataclass

from rollstream.log.ports import LOOPBACK
from rollstream.producers.gateway.admin_key import ADMIN_KEY_VARIABLE
from rollstream.schemas.addresses import RENDEZVOUS_VARIABLE
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

SERVING_ROLES = ("gateway", "sglang")
"""In an online run these outlast a failure of training."""

# glibc keeps freed memory, which spares every pass its page faults.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
DEFAULT_ENV = ALLOCATOR_SETTINGS | {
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
        return role_command(self.role, *arguments)


def role_command(role: str, *arguments: str) -> list[str]:
    # -P keeps the working folder's files from shadowing the modules that we import.
    return [sys.executable, "-P", "-m", "rollstream", "run", role, *arguments]


def outlasts_failure(role: str, recipe: Recipe) -> bool:
    """People's agents depend on an online run, so it serves on when training has failed."""
    return role in SERVING_ROLES and recipe.online


def process_counts(recipe: Recipe) -> dict[str, int]:
    has_workers = recipe.data.has_tasks and not (recipe.agent and recipe.agent.remote)
    samples = has_workers or recipe.gateway is not None
    servers = 1 if recipe.sglang.urls else recipe.sglang.servers  # one follows all that run
    counts = {
        "dispatcher": int(recipe.data.has_tasks),
        "rollout": recipe.rollout.workers if has_workers else 0,
        "gateway": int(recipe.gateway is not None),
        "sglang": servers if samples and recipe.rollout.engine == "sglang" else 0,
        "grouper": 1,
        "masker": 1,
        "trainer": recipe.train.ranks,
        "evaluator": int(recipe.data.has_eval),
    }
    return {role: count for role, count in counts.items() if count}


def inherited_env() -> dict[str, str]:
    env = DEFAULT_ENV | dict(os.environ)
    env.pop(ADMIN_KEY_VARIABLE, None)  # `up` has stored the one that holds
    return env


def place(role: str, recipe: Recipe) -> list[Placement]:
    count = process_counts(recipe)[role]
    # The masker has the least to do. Beside busy roles, more threads only wait for each other.
    shares = 2 if role == "masker" and recipe.staleness.run_ahead else count
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // shares))} if shares > 1 else {}
    env = threads | inherited_env()
    if role != "trainer" or count == 1:
        return [Placement(role, index, env) for index in range(count)]
    # A file, since torch's TCP store lets any user of the machine in.
    rendezvous = recipe.run.folder / "ranks" / secrets.token_hex(8)
    env |= {"WORLD_SIZE": str(count), "MASTER_ADDR": LOOPBACK, RENDEZVOUS_VARIABLE: str(rendezvous)}
    return [
        Placement(role, rank, env | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]


def place_node(recipe: Recipe) -> list[Placement]:
    """This host's share of the ranks, for `rollstream run trainer`."""
    nodes, ranks = recipe.train.nodes, recipe.train.ranks
    if nodes == 1:
        return place("trainer", recipe)
    node = os.environ.get("NODE_RANK", os.environ.get("SLURM_PROCID", ""))
    if node not in map(str, range(nodes)):
        raise InputError(
            f"train.nodes is {nodes}: set NODE_RANK to this host's number, from 0 to {nodes - 1}"
        )
    own = ranks // nodes
    env = DEFAULT_ENV | {"OMP_NUM_THREADS": str(max(1, _cores() // own))} | dict(os.environ)
    env["WORLD_SIZE"] = str(ranks)
    return [
        Placement("trainer", rank, env | {"RANK": str(rank), "LOCAL_RANK": str(local)})
        for local, rank in enumerate(range(int(node) * own, (int(node) + 1) * own))
    ]


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
