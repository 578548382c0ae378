"""Starting a role's processes: here, or through a local command that stands in for a remote one."""

import importlib.util
import math
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rollstream.engines.servers.keys import api_key_variable, store_api_key
from rollstream.log.addresses import ADDRESS_VARIABLE
from rollstream.log.login import find_password
from rollstream.log.ports import LOOPBACK
from rollstream.log.run_log import LAUNCH_VARIABLE
from rollstream.model.accelerator import COLLECTIVE_PREFIXES, kind_for
from rollstream.planning.gpus import describe, local_assignments
from rollstream.planning.placement import place, role_command
from rollstream.processes.children import Child, Children
from rollstream.processes.environment import ADMIN_KEY_VARIABLE, CHECKED_VARIABLE, DEFAULT_ENV
from rollstream.processes.fork_server import ForkServer
from rollstream.producers.gateway.keys import admin_key
from rollstream.roles import (
    ROLES,
    SAVE_SECONDS,
    engine_of,
    holds_a_model,
    local_roles,
    process_counts,
)
from rollstream.runtime.handover import GRACE_SECONDS, Handover
from rollstream.runtime.server_install import server_python
from rollstream.schemas.errors import InputError, to_install
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES
from rollstream.store.run_folder import RunFolder

_FORWARDED = (
    "ROLLSTREAM_",
    "SGLANG_",
    "VLLM_",
    "AWS_",
    "FSSPEC_",
    "HF_",
    "PYTHONPATH",
    *COLLECTIVE_PREFIXES,
)


@dataclass(frozen=True)
class Resources:
    """What the scheduler is asked for. The tasks start together."""

    tasks: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        each = f"{self.cpus} CPU(s)" + (f" and {self.gpus:g} GPU(s)" if self.gpus else "")
        return each if self.tasks == 1 else f"{self.tasks} times {each}"


class Launcher:
    """Starts a recipe's roles on this machine, on Ray or on Slurm."""

    def __init__(self, recipe: Recipe) -> None:
        """Raises InputError if some role could not be started."""
        self._recipe = recipe
        self._forks: ForkServer | None = None
        self._started: set[tuple[str, int | None]] = set()
        _require_scheduler(recipe)
        here = local_roles(recipe)
        remote = [role for role in process_counts(recipe) if role not in here]
        self.requests = {role: _request(role, recipe) for role in remote}
        self._gpus = local_assignments(recipe)
        servers, name = recipe.servers, recipe.servers.engine
        if any(engine_of(role, recipe) == name for role in here):
            server_python(recipe)
        allotted = (name, 0) in self._gpus or name in self.requests
        if allotted and servers.sets_layout and recipe.gpus.shares[name] is None:
            raise InputError(f"{name}.args spreads a server over GPUs: say how many in gpus.{name}")

    def fork_from(self, server: ForkServer | None) -> None:
        """Forks the roles from this server, or ends it if the recipe has no use for one."""
        on_cpu = self._recipe.model.device in ("auto", "cpu") and not self._gpus
        if on_cpu and not self.requests:
            self._forks = server
        elif server:
            server.close()

    def forks(self, role: str) -> bool:
        """A role that serves people's agents waits for torch only if it needs it."""
        if self._forks is None or role in SERVER_ENGINES:
            return False
        return holds_a_model(role, self._recipe) or not ROLES[role].serves

    async def wait_for_fork_server(self) -> None:
        if self._forks:
            await self._forks.wait_until_ready(self._recipe.run.hang_timeout)

    def placement(self) -> list[str]:
        scheduler = self._recipe.scheduler.type
        remote = [f"{role} on {scheduler}: {request}" for role, request in self.requests.items()]
        return describe(self._gpus) + remote

    def start(
        self, role: str, index: int | None, children: Children, folder: RunFolder, bootstrap: str
    ) -> list[Child]:
        """Starts one process of a role, or with no index all of the trainer's ranks."""
        if role in self.requests:
            launch = secrets.token_hex(4)
            handover = Handover(
                recipe=self._recipe.as_stated,
                choices=self._recipe.choices,
                bootstrap=bootstrap,
                password=find_password(bootstrap, folder.path),
                env=self._remote_env(role, launch),
                grace=SAVE_SECONDS if role == "trainer" else GRACE_SECONDS,
            )
            log = folder.logs / f"{role}-{index or 0}.log"
            command, env = self._stand_in(role), DEFAULT_ENV | dict(os.environ)
            return [
                children.start(role, command, log=log, env=env, feed=handover.line(), launch=launch)
            ]
        start: Callable[..., Child] = children.start
        if self._forks and self.forks(role):
            start = partial(children.fork, self._forks)
        checked = {} if (role, index) in self._started else {CHECKED_VARIABLE: "1"}
        self._started.add((role, index))
        return [
            start(
                role,
                role_command(role, str(folder.path), *self._overrides(role, each.index)),
                log=folder.logs / f"{role}-{each.index}.log",
                env=each.env | self._local_env(role, each.env, each.index) | checked,
            )
            for each in place(role, self._recipe)
            if index in (None, each.index)
        ]

    def _overrides(self, role: str, index: int) -> list[str]:
        """Tells an engine its share of a GPU, since it takes all that it is not told to leave."""
        recipe, given = self._recipe, self._gpus.get((role, index))
        takes_all = engine_of(role, recipe) in ("local", *SERVER_ENGINES)
        is_told = recipe.gpus.shares.get(role) is not None
        shares = given and 0 < given.share < 1 and takes_all and not is_told
        return [f"gpus.{role}={given.share}"] if given and shares else []

    def _local_env(self, role: str, given: dict[str, str], index: int) -> dict[str, str]:
        env = {ADDRESS_VARIABLE: given.get(ADDRESS_VARIABLE, self._recipe.kafka.host or LOOPBACK)}
        if (role, index) in self._gpus:
            # A rank finds its own among the trainer's by LOCAL_RANK.
            own = [
                s for p, s in self._gpus.items() if p == (role, index) or p[0] == role == "trainer"
            ]
            kind = kind_for(self._recipe.model.device)
            env |= kind.showing(gpu for each in own for gpu in each.gpus)
        return env

    def _remote_env(self, role: str, launch: str) -> dict[str, str]:
        recipe = self._recipe
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_FORWARDED) or name in (*recipe.scheduler.env, *recipe.run.pass_env)
        }
        env |= {ADMIN_KEY_VARIABLE: admin_key(recipe) if recipe.agent and role == "rollout" else ""}
        if recipe.rollout.on_servers and role in (*SERVER_ENGINES, "rollout", "masker"):
            env[api_key_variable(recipe.rollout.engine)] = store_api_key(recipe)
        threads = recipe.scheduler.cpus if holds_a_model(role, recipe) else 1
        return env | {
            LAUNCH_VARIABLE: launch,
            ADDRESS_VARIABLE: "",
            "OMP_NUM_THREADS": str(threads),
        }

    def _stand_in(self, role: str) -> list[str]:
        request, settings = self.requests[role], self._recipe.scheduler
        if settings.type == "ray":
            sizes = map(str, (request.tasks, request.cpus, request.gpus))
            program = [sys.executable, "-P", "-m", "rollstream.runtime.ray_tasks"]
            return [*program, settings.address, *sizes, role]
        flags = [
            f"--job-name={self._recipe.run.name}.{role}",
            f"--nodes=1-{request.tasks}",
            f"--ntasks={request.tasks}",
            f"--cpus-per-task={request.cpus}",
            *([f"--gpus-per-task={math.ceil(request.gpus)}"] if request.gpus else []),
            # Inside an allocation, a step would take all of its CPUs and GPUs.
            "--exact",
            *(["--gres=none"] if "SLURM_JOB_ID" in os.environ and not request.gpus else []),
            "--kill-on-bad-exit=1",
            "--export=ALL",
        ]
        return ["srun", *flags, *shlex.split(settings.args), *role_command(role, "-")]


def _request(role: str, recipe: Recipe) -> Resources:
    if not holds_a_model(role, recipe):
        return Resources(1, recipe.scheduler.cpus if role == "rollout" else 1, 0)
    share = getattr(recipe.gpus, role)
    gpus = float(recipe.model.device != "cpu") if share is None else share
    tasks = recipe.train.nodes if role == "trainer" else 1
    ranks = recipe.train.ranks // tasks if role == "trainer" else 1
    whole = ranks > 1 or tasks > 1 or recipe.scheduler.type == "slurm"
    return Resources(
        tasks, recipe.scheduler.cpus * ranks, math.ceil(gpus) * ranks if whole else gpus
    )


def _require_scheduler(recipe: Recipe) -> None:
    scheduler = recipe.scheduler.type
    if scheduler == "ray" and importlib.util.find_spec("ray") is None:
        raise InputError(f"scheduler.type=ray needs Ray: {to_install('ray')}")
    if scheduler == "slurm" and shutil.which("srun") is None:
        raise InputError("scheduler.type=slurm needs srun, which is not on this machine's PATH")
    if scheduler != "local" and not (recipe.kafka.bootstrap or recipe.kafka.host):
        raise InputError(
            f"roles on {scheduler} cannot reach a broker on loopback: name a cluster in "
            "kafka.bootstrap, or this machine's address in kafka.host"
        )
    for name in recipe.scheduler.env if scheduler != "local" else []:
        if name not in os.environ:
            raise InputError(f"scheduler.env names {name}, which is not set")
